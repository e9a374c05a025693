"""Error measures for tests on real speech."""

import numpy as np

from benchmarks.word_times import compute_timestamp_errors
from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.phonetics.alignment import read_alignment


def compute_error_rate(clips, hypotheses):
    counts = count_errors([clip.text for clip in clips], hypotheses, clips[0].language)
    return counts.edits.sum() / counts.lengths.sum()


def compute_absolute_timestamp_errors(transcriber, clips):
    """Return the seconds between each word's start and end and those of the reference alignment."""
    errors = []
    for clip in clips:
        words = transcriber.transcribe(clip.audio, "en").words
        errors += compute_timestamp_errors(words, read_alignment(clip.alignment))
    assert len(errors) > 20 * len(clips)
    return np.abs(errors)
