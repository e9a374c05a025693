"""Split a window into phrases at its pauses. Frame indices count VAD frames."""

import math
from bisect import bisect

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES

PAUSE_THRESHOLD = 0.5  # a frame whose speech probability is lower belongs to a pause
_FRAME_SECONDS = VAD_FRAME_SAMPLES / SAMPLE_RATE


def find_runs(mask: NDArray[np.bool_]) -> list[slice]:
    """Return the runs of consecutive true values in `mask`, in order."""
    edges = np.flatnonzero(np.diff(np.pad(mask, 1)))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def accumulate_speech_seconds(window: Window) -> NDArray[np.float64]:
    """Return the seconds of speech before each frame, followed by the total of the window."""
    return np.append(0, (window.speech_probs >= PAUSE_THRESHOLD).cumsum()) * _FRAME_SECONDS


def find_phrase_boundaries(
    window: Window,
    min_pause_seconds: float,
    min_speech_seconds: float,
    max_phrases: float = math.inf,
) -> list[int]:
    """Return 0, the middle frame of each selected pause, and the window's frame count.

    Pauses of at least `min_pause_seconds` are selected longest first, provided that each phrase
    keeps `min_speech_seconds` of speech.
    """
    pauses = find_runs(window.speech_probs < PAUSE_THRESHOLD)
    cumulative_speech = accumulate_speech_seconds(window)
    boundaries = [0, window.frame_count]
    for pause in sorted(pauses, key=lambda pause: pause.stop - pause.start, reverse=True):
        pause_seconds = (pause.stop - pause.start) * _FRAME_SECONDS
        if pause_seconds < min_pause_seconds or len(boundaries) > max_phrases:
            break
        middle = (pause.start + pause.stop) // 2
        index = bisect(boundaries, middle)
        seconds_before = cumulative_speech[middle] - cumulative_speech[boundaries[index - 1]]
        seconds_after = cumulative_speech[boundaries[index]] - cumulative_speech[middle]
        if min(seconds_before, seconds_after) >= min_speech_seconds:
            boundaries.insert(index, middle)
    return boundaries
