"""Simulate the transmission of speech: telephone lines and lossy codecs."""

from io import BytesIO

import numpy as np
import soundfile
import soxr

from phoneprune_edge.speech.augmentation import generate_noise
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_TELEPHONE_SAMPLE_RATE = 8000
# libsndfile's container and codec names: G.711 for landlines, and GSM for mobile networks.
_TELEPHONE_CODECS = (("WAV", "ULAW"), ("WAV", "ALAW"), ("WAV", "GSM610"))
_MEDIA_CODECS = (("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III"))
_COMPRESSION_LEVEL_RANGE = (0.9, 0.99)  # 1 is a codec's lowest bit rate


def simulate_telephone(samples: Samples, rng: np.random.Generator) -> Samples:
    """Apply a telephone's pass band, line noise and codec. The sample count does not change."""
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    low_cutoff_hz = rng.uniform(80, 350)
    high_pass = frequencies_hz**2 / (frequencies_hz**2 + low_cutoff_hz**2)
    filtered = np.fft.irfft(np.fft.rfft(samples) * high_pass, len(samples))
    snr_db = rng.uniform(20, 55)
    noisy = filtered + generate_noise(len(samples), samples.std() * 10 ** (-snr_db / 20), rng)
    narrow = soxr.resample(_scale_to_random_peak(noisy, rng), SAMPLE_RATE, _TELEPHONE_SAMPLE_RATE)
    container, codec = _TELEPHONE_CODECS[rng.integers(len(_TELEPHONE_CODECS))]
    decoded = _encode_and_decode(narrow, _TELEPHONE_SAMPLE_RATE, container, codec)
    return _fit_length(soxr.resample(decoded, _TELEPHONE_SAMPLE_RATE, SAMPLE_RATE), len(samples))


def simulate_codec(samples: Samples, rng: np.random.Generator) -> Samples:
    """Apply Opus or MP3 at a low bit rate. The sample count does not change."""
    container, codec = _MEDIA_CODECS[rng.integers(len(_MEDIA_CODECS))]
    level = rng.uniform(*_COMPRESSION_LEVEL_RANGE)
    scaled = _scale_to_random_peak(samples, rng)
    decoded = _encode_and_decode(scaled, SAMPLE_RATE, container, codec, level)
    return _fit_length(decoded, len(samples))


def _scale_to_random_peak(samples: np.ndarray, rng: np.random.Generator) -> Samples:
    return (samples * rng.uniform(0.1, 0.8) / (np.abs(samples).max() + 1e-9)).astype(np.float32)


def _encode_and_decode(
    samples: Samples,
    sample_rate: int,
    container: str,
    codec: str,
    compression_level: float | None = None,
) -> Samples:
    file = BytesIO()
    soundfile.write(
        file, samples, sample_rate, codec, format=container, compression_level=compression_level
    )
    file.seek(0)
    return soundfile.read(file, dtype="float32")[0]


def _fit_length(samples: Samples, sample_count: int) -> Samples:
    """Undo a codec's padding to whole frames."""
    return np.pad(samples[:sample_count], (0, max(sample_count - len(samples), 0)))
