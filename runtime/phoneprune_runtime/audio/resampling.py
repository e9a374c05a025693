"""Convert samples of any type, rate and channel count to 16 kHz mono float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.downmix import Downmixer
from phoneprune_runtime.audio.pcm import (
    convert_to_float,
    require_full_scale,
    require_pcm_format,
    require_sample_dtype,
)

_NO_SAMPLES = np.empty(0, np.float32)


@dataclass(frozen=True)
class _InputFormat:
    channel_count: int
    sample_rate: int
    layout: str | None


class Resampler:
    """Downmix and resample one stream, whose format may change, as in concatenated recordings."""

    def __init__(self) -> None:
        self._format: _InputFormat | None = None
        self._downmixer: Downmixer | None = None
        self._av_resampler: Any = None  # None at SAMPLE_RATE, which needs no PyAV

    def convert_array(self, array: NDArray[Any], sample_rate: int) -> Samples:
        """Validate and convert a caller's `[samples]` or `[samples, channels]`."""
        channel_count = array.shape[1] if array.ndim > 1 else 1
        require_pcm_format(sample_rate, channel_count)
        require_sample_dtype(array.dtype)
        channels = convert_to_float(np.atleast_2d(array.T))
        require_full_scale(channels, "the audio array")
        return self.convert_channels(channels, int(sample_rate))

    def convert_channels(
        self, channels: Samples, sample_rate: int, layout: str | None = None
    ) -> Samples:
        """Convert `[channels, samples]`. `layout` is FFmpeg's name for the channel layout."""
        if not channels.size:
            return _NO_SAMPLES
        input_format = _InputFormat(len(channels), sample_rate, layout)
        if self._downmixer and self._format == input_format:
            return self._resample(self._downmixer.mix(channels))
        flushed_samples = self.flush()
        self._format = input_format
        self._downmixer = Downmixer(len(channels), sample_rate, layout)
        if sample_rate != SAMPLE_RATE:
            import av

            self._av_resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, threads=1)
        samples = self._resample(self._downmixer.mix(channels))
        return np.concatenate([flushed_samples, samples]) if len(flushed_samples) else samples

    def flush(self) -> Samples:
        """Return the buffered samples. The next input starts a new stream."""
        samples = self._resample(self._downmixer.flush()) if self._downmixer else _NO_SAMPLES
        if self._av_resampler:
            delayed_samples = _concatenate_frames(self._av_resampler.resample(None))
            samples = np.concatenate([samples, delayed_samples])
        self._format = self._downmixer = self._av_resampler = None
        return samples

    def _resample(self, mono: Samples) -> Samples:
        if not (self._format and self._av_resampler and len(mono)):
            return mono
        import av

        frame = av.AudioFrame.from_ndarray(mono[None], "flt", "mono")
        frame.sample_rate = self._format.sample_rate
        return _concatenate_frames(self._av_resampler.resample(frame))


def _concatenate_frames(frames: list[Any]) -> Samples:
    return np.concatenate([_NO_SAMPLES, *(frame.to_ndarray()[0] for frame in frames)])
