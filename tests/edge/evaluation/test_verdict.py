"""The verdict for one language, and for several."""

import pytest

from phoneprune_edge.evaluation.held_out import ValidationSample, ValidationSet
from phoneprune_edge.evaluation.verdict import Hypotheses, combine_verdicts, validate_language
from phoneprune_edge.results.validation import (
    CALIBRATION_SPEAKERS,
    SYNTHETIC_SPEECH,
    UNSEEN_SPEAKERS,
)

WORDS = [f"word{letter}" for letter in "abcdefghijklmnopqrst"]


def validate_error_counts(source_errors, built_errors, is_transcribed=True, origin=UNSEEN_SPEAKERS):
    """Validate clips of `WORDS`, from each of which the two models delete that many words."""
    source = [" ".join(WORDS[count:]) for count in source_errors]
    built = [" ".join(WORDS[count:]) for count in built_errors]
    transcript = " ".join(WORDS) if is_transcribed else None
    samples = [ValidationSample("", audio=None, transcript=transcript)] * len(source)
    hypotheses = Hypotheses(source=source, dense=source, built=built)
    return validate_language("de", ValidationSet(samples, origin), hypotheses, max_loss=0.05)


@pytest.mark.parametrize(
    ("source_errors", "built_errors", "expected"),
    [
        ([2] * 100, [2] * 98 + [1, 3], "passed"),
        ([2] * 100, [2, 3] * 50, "failed"),
        ([2] * 40, [1, 3] * 20, "inconclusive"),  # equal totals, but the interval is too wide
        ([9] * 5, [9] * 5, "inconclusive"),  # too few clips
        ([0] * 39 + [1], [0] * 39 + [1], "inconclusive"),  # too few errors
        ([0] * 40, [9] * 40, "failed"),
    ],
)
def test_the_verdict_follows_the_confidence_interval(source_errors, built_errors, expected):
    assert validate_error_counts(source_errors, built_errors).verdict == expected


@pytest.mark.parametrize("origin", [CALIBRATION_SPEAKERS, SYNTHETIC_SPEECH])
def test_only_unseen_speakers_can_pass_a_model(origin):
    result = validate_error_counts([2] * 100, [2] * 100, origin=origin)
    assert result.verdict == "inconclusive" and origin in result.reason


def test_without_transcripts_an_identical_model_is_inconclusive():
    result = validate_error_counts([2] * 40, [2] * 40, is_transcribed=False)
    assert (result.metric, result.source, result.verdict) == ("disagreement", None, "inconclusive")


def test_without_transcripts_a_large_disagreement_fails():
    result = validate_error_counts([2] * 40, [12] * 40, is_transcribed=False)
    assert result.verdict == "failed" and result.built.value == pytest.approx(10 / 18)


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["passed", "failed", "inconclusive"], "failed"),
        (["passed", "inconclusive"], "inconclusive"),
        (["passed", "passed"], "passed"),
        ([], "inconclusive"),
    ],
)
def test_the_combined_verdict_is_the_worst(verdicts, expected):
    assert combine_verdicts(verdicts) == expected
