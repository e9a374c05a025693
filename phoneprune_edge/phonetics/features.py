"""Acoustic features for forced alignment: MFCCs with deltas, from 25 ms windows every 10 ms."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

FloatArray = NDArray[np.float64]

HOP_SAMPLES = SAMPLE_RATE // 100
_WINDOW_SAMPLES = 400
_MEL_BAND_COUNT = 32
_CEPSTRUM_SIZE = 13
_MIN_FRAME_COUNT = 3
_LOW_BANDS = slice(1, 10)  # below 1 kHz
_HIGH_BANDS = slice(23, None)  # above 3.5 kHz
_DYNAMIC_RANGE = 16  # in natural log power: 70 dB


@dataclass(frozen=True)
class Features:
    mfcc: NDArray[np.float32]  # (frames, 39): cepstra, deltas and delta-deltas
    # (frames, 2): log energy of the low and high bands, scaled to 0 in pauses and 1 at the peaks
    band_energies: FloatArray


def compute_mfcc(samples: Samples) -> Features:
    """Return the features of `samples`. Frame `n` is centered on the `n`-th 10 ms interval."""
    mel_power = _compute_mel_power(samples)
    mel_power = _fill_digital_silence(mel_power) + mel_power.max() * np.exp(-_DYNAMIC_RANGE)
    band_energies = _compute_band_energies(mel_power)
    cepstra = np.einsum("fb,bc->fc", np.log(mel_power), _build_dct_matrix())
    # Cepstral mean normalization over speech frames only, so that the fraction of silence
    # does not shift the mean.
    is_speech = band_energies[:, 0] >= min(0.5, band_energies[:, 0].max())
    cepstra -= cepstra[is_speech].mean(0)
    cepstra[:, 0] = band_energies.mean(1)  # normalized energy replaces c0
    deltas = _compute_deltas(cepstra)
    mfcc = np.hstack([cepstra, deltas, _compute_deltas(deltas)]).astype(np.float32)
    return Features(mfcc, band_energies)


def _compute_mel_power(samples: Samples) -> NDArray[np.float32]:
    preemphasized = np.diff(samples, prepend=samples[:1])
    left_padding = (_WINDOW_SAMPLES - HOP_SAMPLES) // 2
    spectrum = torch.stft(
        torch.from_numpy(np.pad(preemphasized, (left_padding, _WINDOW_SAMPLES))),
        n_fft=_WINDOW_SAMPLES,
        hop_length=HOP_SAMPLES,
        window=torch.hann_window(_WINDOW_SAMPLES),
        center=False,
        return_complex=True,
    )
    frame_count = max(len(samples) // HOP_SAMPLES, _MIN_FRAME_COUNT)
    return (spectrum[:, :frame_count].abs().square().T @ _build_mel_filters()).numpy() + 1e-20


def _fill_digital_silence(mel_power: NDArray[np.float32]) -> NDArray[np.float32]:
    """Raise gated frames to the noise floor, which next to digital silence resembles speech."""
    frame_power = mel_power.sum(1)
    is_audible = frame_power > frame_power.max() * np.exp(-_DYNAMIC_RANGE)
    is_background = frame_power <= np.percentile(frame_power[is_audible], 10)
    noise_floor = mel_power[is_audible & is_background].mean(0)
    is_gated = frame_power < noise_floor.sum()
    return np.where(is_gated[:, None], np.maximum(mel_power, noise_floor), mel_power)


def _compute_band_energies(mel_power: NDArray[np.floating]) -> FloatArray:
    band_power = [mel_power[:, _LOW_BANDS].sum(1), mel_power[:, _HIGH_BANDS].sum(1)]
    log_energies = np.log(np.stack(band_power, axis=1))
    floor, peak = np.percentile(log_energies, [3, 97], axis=0)
    return (log_energies - floor) / np.maximum(peak - floor, 1)


def _build_dct_matrix() -> FloatArray:
    """Return the unnormalized DCT-II from mel bands to cepstra."""
    phases = np.outer(np.arange(_MEL_BAND_COUNT) + 0.5, np.arange(_CEPSTRUM_SIZE))
    return np.cos(phases * np.pi / _MEL_BAND_COUNT)


@cache
def _build_mel_filters() -> torch.Tensor:
    filters = mel_filter_bank(
        num_frequency_bins=_WINDOW_SAMPLES // 2 + 1,
        num_mel_filters=_MEL_BAND_COUNT,
        min_frequency=60,
        max_frequency=7600,
        sampling_rate=SAMPLE_RATE,
    )
    return torch.from_numpy(filters).float()


def _compute_deltas(frames: FloatArray) -> FloatArray:
    """Return unnormalized regression deltas over two frames on each side."""
    padded = np.pad(frames, ((2, 2), (0, 0)), mode="edge")
    return padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])
