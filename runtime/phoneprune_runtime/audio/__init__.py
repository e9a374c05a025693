"""Audio input: decoding, resampling, voice activity detection and segmentation into windows."""

from phoneprune_runtime.audio.reading import read_audio

__all__ = ["read_audio"]
