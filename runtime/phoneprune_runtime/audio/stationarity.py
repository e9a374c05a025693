"""Detect stationary noise by the range of its short-time energy."""

import numpy as np

from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_FRAME_SAMPLES = SAMPLE_RATE // 10
_MAX_ENERGY_RATIO = 2  # 3 dB


def is_stationary(samples: Samples) -> bool:
    """Return whether the energy of all 100 ms frames is within 3 dB.

    This holds for hiss and hum, and never for speech. Audio shorter than a frame is stationary.
    """
    frame_count = len(samples) // _FRAME_SAMPLES
    if not frame_count:
        return True
    frames = samples[: frame_count * _FRAME_SAMPLES].reshape(frame_count, _FRAME_SAMPLES)
    # The first difference is a high-pass filter. It removes rumble, whose energy fluctuates.
    energies = np.square(np.diff(frames, axis=1)).sum(axis=1)
    return bool(energies.max() <= _MAX_ENERGY_RATIO * energies.min())
