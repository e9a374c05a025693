"""Word timestamps: align tokens by their cross-attention, then snap word boundaries to pauses.

Frames are 20 ms encoder frames. The constants were tuned on two of four LibriSpeech speakers with
forced alignments.
"""

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.audio.constants import SAMPLE_RATE, SAMPLES_PER_ENCODER_FRAME
from phoneprune_runtime.audio.phrases import PAUSE_THRESHOLD, find_runs
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES

FloatArray = NDArray[np.floating]

_MIN_PAUSE_FRAMES = 4
_MAX_SNAP_FRAMES = 10  # a pause that is further from every word boundary is inside a word
_SILENCE_LEVEL_FRACTION = 0.3  # of the window's dynamic range in dB, from its lowest level
_MAX_DYNAMIC_RANGE_DB = 60  # digital silence would make the range arbitrarily wide


def compute_word_times(
    window: Window, attention: FloatArray, word_boundaries: FloatArray, offset_seconds: float
) -> FloatArray:
    """Return each word's start and end in seconds from the window's start, as [words, 2].

    `attention` is [tokens, frames], and `word_boundaries` are fractional token indices.
    `offset_seconds` is added to the times that the attention gives.
    """
    frame_count = len(window.samples) // SAMPLES_PER_ENCODER_FRAME
    offset_frames = offset_seconds * SAMPLE_RATE / SAMPLES_PER_ENCODER_FRAME
    token_frames = compute_token_boundaries(attention[:, :frame_count]) + offset_frames
    boundary_frames = np.interp(word_boundaries, np.arange(len(token_frames)), token_frames)
    spans = _snap_to_pauses(boundary_frames, _find_pauses(window, frame_count))
    spans = _make_monotonic(spans, len(window.samples) / SAMPLES_PER_ENCODER_FRAME)
    return spans * SAMPLES_PER_ENCODER_FRAME / SAMPLE_RATE


def compute_token_boundaries(attention: FloatArray) -> NDArray[np.int64]:
    """Return each token's first frame and then the frame count, for [tokens, frames] attention.

    This is dynamic time warping (DTW) in which each frame belongs to exactly one token: the tokens
    get consecutive, possibly empty runs of frames that maximize the total attention.
    """
    cumulative_attention = np.pad(attention.cumsum(axis=1), [(0, 0), (1, 0)])
    frame_count = attention.shape[1]
    # The best total of the tokens so far, if they end at each frame. The first starts at 0.
    best_totals = np.full(frame_count + 1, -np.inf)
    best_totals[0] = 0
    start_scores = []  # for each token, the score of starting it at each frame
    for cumulative in cumulative_attention:
        start_scores.append(best_totals - cumulative)
        best_totals = cumulative + np.maximum.accumulate(start_scores[-1])
    boundaries = [frame_count]
    for scores in reversed(start_scores):
        boundaries.append(int(scores[: boundaries[-1] + 1].argmax()))
    return np.array(boundaries[::-1])


def _find_pauses(window: Window, frame_count: int) -> list[slice]:
    """Return the runs of frames that are silent by their level or by the VAD."""
    if frame_count < _MIN_PAUSE_FRAMES:
        return []
    frames = window.samples[: frame_count * SAMPLES_PER_ENCODER_FRAME].reshape(frame_count, -1)
    levels_db = 20 * np.log10(frames.std(axis=1) + 1e-6)
    outlier_count = frame_count // 20  # gives the 5th and 95th percentiles
    low_db, high_db = np.sort(levels_db)[[outlier_count, -1 - outlier_count]]
    dynamic_range_db = min(high_db - low_db, _MAX_DYNAMIC_RANGE_DB)
    is_silent = levels_db < high_db - (1 - _SILENCE_LEVEL_FRACTION) * dynamic_range_db
    centers = np.arange(frame_count) * SAMPLES_PER_ENCODER_FRAME + SAMPLES_PER_ENCODER_FRAME // 2
    is_silent |= window.speech_probs[centers // VAD_FRAME_SAMPLES] < PAUSE_THRESHOLD
    return [run for run in find_runs(is_silent) if run.stop - run.start >= _MIN_PAUSE_FRAMES]


def _snap_to_pauses(boundaries: FloatArray, pauses: list[slice]) -> FloatArray:
    """Return [words, 2] frames, in which each pause separates the words at its nearest boundary."""
    starts = boundaries.copy()  # of the word after each boundary
    ends = np.full(len(boundaries), np.inf)  # of the word before it
    for pause in pauses:
        distances = np.maximum(pause.start - boundaries, boundaries - pause.stop).clip(min=0)
        # Of several boundaries within the pause, the one nearest to its end is taken.
        nearest = (distances + abs(boundaries - pause.stop) / 1000).argmin()
        if distances[nearest] <= _MAX_SNAP_FRAMES or nearest == 0:
            starts[nearest] = pause.stop
            ends[nearest] = min(ends[nearest], pause.start)
    ends = np.where(np.isinf(ends), boundaries, ends)
    return np.stack([starts[:-1], ends[1:]], axis=1)


def _make_monotonic(spans: FloatArray, window_frames: float) -> FloatArray:
    """Order the spans within the window, each at least one frame long if all of them fit."""
    min_length = min(1, window_frames / len(spans))
    earliest = min_length * ((np.arange(spans.size) + 1) // 2)
    slack = np.maximum.accumulate(spans.ravel() - earliest).clip(0, window_frames - earliest[-1])
    return (slack + earliest).reshape(-1, 2)
