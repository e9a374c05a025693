"""The paired comparison of two models."""

import numpy as np
import pytest

from phoneprune_edge.evaluation.comparison import (
    PairedComparison,
    compare_hypotheses,
    compute_mean_error_ratio,
)
from phoneprune_edge.evaluation.error_rates import ErrorCounts
from phoneprune_edge.results.record import ConfidenceInterval


def make_comparison(model_factor, baseline_factor):
    """Each model's errors are a multiple of one count, which differs between clips."""
    edits, lengths = np.arange(1, 40), np.full(39, 99)
    return PairedComparison(
        model=ErrorCounts(model_factor * edits, lengths),
        baseline=ErrorCounts(baseline_factor * edits, lengths),
    )


def test_both_models_are_scored_against_the_references():
    comparison = compare_hypotheses(
        references=["a b c d", "e f g h"],
        model_hypotheses=["a x x d", "e f g"],
        baseline_hypotheses=["A, b c d.", "e f g x"],
        language="de",
    )
    assert comparison.model.edits.tolist() == [2, 1]
    assert comparison.baseline.edits.tolist() == [0, 1]
    assert (comparison.model_rate.value, comparison.baseline_rate.value) == (3 / 8, 1 / 8)
    assert comparison.error_ratio.value == 3


@pytest.mark.parametrize("references", [[], ["", "..."]])
def test_references_without_words_give_no_comparison(references):
    hypotheses = ["a"] * len(references)
    assert compare_hypotheses(references, hypotheses, hypotheses, "de") is None


def test_the_error_ratio_resamples_both_models_on_the_same_clips():
    assert make_comparison(2, 1).error_ratio == ConfidenceInterval(value=2, low=2, high=2)


def test_there_is_no_error_ratio_if_the_baseline_makes_no_error():
    assert make_comparison(1, 0).error_ratio is None


def test_the_mean_error_ratio_weights_test_sets_equally():
    ratio = compute_mean_error_ratio([make_comparison(2, 1), make_comparison(2, 2)])
    assert ratio == ConfidenceInterval(value=1.5, low=1.5, high=1.5)
