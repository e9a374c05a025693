"""Data augmentation for calibration audio: reverberation, equalization, noise and gain."""

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_EQUALIZER_BAND_COUNT = 8


def generate_noise(sample_count: int, rms: float, rng: np.random.Generator) -> Samples:
    """Return noise with a random spectral slope between white and brown."""
    spectrum = np.fft.rfft(rng.standard_normal(sample_count))
    frequencies_hz = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE)
    noise = np.fft.irfft(spectrum * (frequencies_hz + 50) ** -rng.uniform(0, 1), sample_count)
    return (noise * rms / noise.std()).astype(np.float32)


def augment_audio(samples: Samples, rng: np.random.Generator) -> Samples:
    """Apply a random room impulse response, microphone response, additive noise and gain."""
    fft_size = 1 << (len(samples) + SAMPLE_RATE).bit_length()
    room_response = np.fft.rfft(_generate_room_impulse_response(rng), fft_size)
    microphone_response = _generate_microphone_response(fft_size // 2 + 1, rng)
    spectrum = np.fft.rfft(samples, fft_size) * room_response * microphone_response
    augmented = np.fft.irfft(spectrum)[: len(samples)]
    snr_db = rng.uniform(15, 50)
    augmented += generate_noise(len(augmented), augmented.std() * 10 ** (-snr_db / 20), rng)
    peak = rng.uniform(0.1, 0.95)
    return (augmented * peak / np.abs(augmented).max()).astype(np.float32)


def _generate_room_impulse_response(rng: np.random.Generator) -> NDArray[np.float64]:
    """Return 0.5 s: a direct path, followed by exponentially decaying noise."""
    seconds = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    reflections = rng.standard_normal(len(seconds))
    rt60_seconds = rng.uniform(0.1, 0.5)
    response = reflections * 10 ** (-3 * seconds / rt60_seconds)
    response *= rng.uniform(0, 0.6) / np.linalg.norm(response)
    response[0] = 1
    return response


def _generate_microphone_response(bin_count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return a gain per FFT bin, interpolated between bands on a square-root frequency scale."""
    band_gains_db = rng.normal(0, 4, _EQUALIZER_BAND_COUNT)
    band_positions = np.linspace(0, 1, _EQUALIZER_BAND_COUNT)
    gains_db = np.interp(np.linspace(0, 1, bin_count) ** 0.5, band_positions, band_gains_db)
    return 10 ** (gains_db / 20)
