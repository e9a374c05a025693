"""Viterbi search in the monophone HMM."""

from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_edge.phonetics.g2p import Pronunciation
from phoneprune_edge.phonetics.hmm import (
    PAUSE_PENALTY,
    SINGLE_FRAME_PENALTY,
    build_state_sequence,
    run_viterbi,
)

NODES = build_state_sequence([Pronunciation("a", ("AA",)), Pronunciation("b", ("B",))])
INTERWORD_PAUSE_INDEX = 4


def enumerate_paths(frame_count):
    min_durations = np.array([0 if node.is_pause else 1 for node in NODES])
    extra_frame_count = frame_count - min_durations.sum()
    for node_indices in combinations_with_replacement(range(len(NODES)), extra_frame_count):
        durations = min_durations + np.bincount(node_indices, minlength=len(NODES))
        yield [0, *np.cumsum(durations)]


def score_path(path, cumulative_scores):
    emission_score = sum(
        scores[end] - scores[start]
        for scores, (start, end) in zip(cumulative_scores, pairwise(path), strict=True)
    )
    durations = np.diff(path)
    pause_penalty = PAUSE_PENALTY if durations[INTERWORD_PAUSE_INDEX] else 0
    return emission_score - SINGLE_FRAME_PENALTY * np.sum(durations == 1) - pause_penalty


@given(seed=st.integers(0, 1000), frame_count=st.integers(7, 9))
def test_viterbi_matches_exhaustive_search(seed, frame_count):
    scores = 20 * np.random.default_rng(seed).standard_normal((len(NODES), frame_count))
    cumulative_scores = np.pad(scores.cumsum(1), ((0, 0), (1, 0)))
    expected = max(score_path(path, cumulative_scores) for path in enumerate_paths(frame_count))
    path = run_viterbi(NODES, cumulative_scores)
    assert score_path(path, cumulative_scores) == pytest.approx(expected)
