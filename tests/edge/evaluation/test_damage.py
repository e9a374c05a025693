"""Gross damage fails on any number of clips, and an undamaged model does not fail by chance."""

from dataclasses import replace

import numpy as np
import pytest

from phoneprune_edge.evaluation.damage import ClipTexts, find_gross_damage
from phoneprune_edge.evaluation.held_out import ValidationSample, ValidationSet
from phoneprune_edge.evaluation.verdict import Hypotheses, validate_language
from phoneprune_edge.results.validation import (
    CALIBRATION_SPEAKERS,
    SYNTHETIC_SPEECH,
    UNSEEN_SPEAKERS,
)

UNITS = {
    "de": [f"w{index} " for index in range(2000)],
    "ko": [chr(ord("가") + index) for index in range(2000)],
}
CLIP_LENGTHS = {"de": 24, "ko": 40}
BURST_LENGTHS = {"de": 2, "ko": 3}
TRANSCRIBED = pytest.mark.parametrize("is_transcribed", [True, False])
LANGUAGES = pytest.mark.parametrize("language", list(UNITS))


def make_text(language, length, error_count=0):
    """Return `length` distinct units, of which the first `error_count` are substituted."""
    units = UNITS[language]
    return "".join(units[1000 : 1000 + error_count] + units[error_count:length])


def make_clip(language, length, built_errors, source_errors=0, is_transcribed=True):
    """Without a transcript, `source_errors` is the control's disagreement with the source."""
    exact, baseline, built = (
        make_text(language, length, count) for count in (0, source_errors, built_errors)
    )
    if is_transcribed:
        return ClipTexts(exact, baseline, baseline, built)
    return ClipTexts(None, exact, baseline, built)


def validate_clips(clips, language, origin=UNSEEN_SPEAKERS):
    samples = [ValidationSample("", audio=None, transcript=clip.transcript) for clip in clips]
    hypotheses = Hypotheses(
        source=[clip.source for clip in clips],
        dense=[clip.built for clip in clips],
        built=[clip.built for clip in clips],
        control=[clip.control for clip in clips],
    )
    return validate_language(language, ValidationSet(samples, origin), hypotheses, max_loss=0.05)


def simulate_clip(rng, language, source_rate, built_rate, is_transcribed):
    """Errors come in bursts, independently for the two models: noisier than real pairs are."""
    burst_length = BURST_LENGTHS[language]
    burst_count = int(rng.integers(2, 2 * CLIP_LENGTHS[language] // burst_length))
    source_errors, built_errors = burst_length * rng.binomial(
        burst_count, [source_rate, built_rate]
    )
    length = burst_count * burst_length
    return make_clip(language, length, built_errors, source_errors, is_transcribed)


def simulate_failure_rate(language, clip_count, rates, is_transcribed):
    rng = np.random.default_rng(clip_count)
    samples = (
        [simulate_clip(rng, language, *rates, is_transcribed) for _ in range(clip_count)]
        for _ in range(max(300 // clip_count, 20))
    )
    return np.mean([find_gross_damage(clips, language, 0.05) is not None for clips in samples])


@LANGUAGES
@TRANSCRIBED
@pytest.mark.parametrize("clip_count", [1, 2, 4, 5, 8, 40])
@pytest.mark.parametrize("damage", ["substitutions", "empty", "loop"])
def test_gross_damage_fails_on_any_clip_count(language, is_transcribed, clip_count, damage):
    length = CLIP_LENGTHS[language]
    error_rate = 0.6 if clip_count < 8 else 0.43
    clip = make_clip(language, length, round(error_rate * length), 0, is_transcribed)
    built = {"substitutions": clip.built, "empty": "", "loop": make_text(language, 3) * 30}[damage]
    assert find_gross_damage([replace(clip, built=built)] * clip_count, language, 0.05)


@TRANSCRIBED
@pytest.mark.parametrize("origin", [UNSEEN_SPEAKERS, CALIBRATION_SPEAKERS, SYNTHETIC_SPEECH])
def test_gross_damage_fails_validation_on_any_origin(is_transcribed, origin):
    result = validate_clips([make_clip("de", 30, 15, 0, is_transcribed)], "de", origin)
    assert result.verdict == "failed" and "50% of 30 words" in result.reason


@TRANSCRIBED
@pytest.mark.parametrize(("length", "source_errors"), [(1, 0), (3, 1), (20, 19)])
@pytest.mark.parametrize(("built", "symptom"), [("", "empty"), ("la " * 90, "overlong")])
def test_degenerate_output_fails_on_short_clips_and_with_a_poor_source(
    is_transcribed, length, source_errors, built, symptom
):
    clip = replace(make_clip("de", length, 0, source_errors, is_transcribed), built=built)
    assert find_gross_damage([clip], "de", 1) == f"{symptom} output on 1 of 1 clips"


@pytest.mark.parametrize(("language", "length"), [("de", 6), ("ko", 12)])
def test_an_unrelated_text_fails_on_one_short_clip(language, length):
    assert find_gross_damage([make_clip(language, length, length, 1)], language, 0.05)


@LANGUAGES
@TRANSCRIBED
@pytest.mark.parametrize(("empty_count", "clip_count"), [(1, 2), (2, 8), (3, 20), (6, 100)])
def test_damage_in_part_of_the_clips_fails(language, is_transcribed, empty_count, clip_count):
    length = 2 * CLIP_LENGTHS[language]
    undamaged = make_clip(language, length, 1, 1, is_transcribed)
    clips = [replace(undamaged, built="")] * empty_count + [undamaged] * (clip_count - empty_count)
    assert find_gross_damage(clips, language, 0.05)


def test_a_long_damaged_recording_is_not_an_outlier():
    assert find_gross_damage([make_clip("de", 900, 500), *[make_clip("de", 20, 0)] * 9], "de", 0.05)


def test_a_loop_in_the_source_does_not_hide_damage():
    clip = make_clip("de", 20, 12, 1)
    looping = replace(clip, source=clip.source * 30)
    assert validate_clips([looping] * 6 + [clip] * 14, "de").verdict == "failed"


@LANGUAGES
@TRANSCRIBED
@pytest.mark.parametrize("clip_count", [5, 8, 10, 20, 40])
def test_one_looping_clip_among_many_does_not_fail(language, is_transcribed, clip_count):
    undamaged = make_clip(language, 10, 1, 1, is_transcribed)
    longest = make_clip(language, 80, 0, 0, is_transcribed)
    clips = [replace(longest, built=longest.built * 9), *[undamaged] * (clip_count - 1)]
    assert validate_clips(clips, language).verdict == "inconclusive"


@TRANSCRIBED
@pytest.mark.parametrize(
    ("length", "error_counts"),
    [(1, [1]), (2, [2]), (3, [2]), (4, [1, 2]), (5, [2, 2, 2]), (6, [1, 2, 1, 2, 0, 1, 0, 0])],
)
def test_a_few_changed_words_in_short_clips_do_not_fail(is_transcribed, length, error_counts):
    clips = [make_clip("de", length, count, 0, is_transcribed) for count in error_counts]
    assert find_gross_damage(clips, "de", 0.05) is None


def test_a_few_worse_clips_in_a_small_sample_do_not_fail_the_ratio():
    clips = [make_clip("de", 30, 5, 3)] * 5 + [make_clip("de", 30, 3, 3)] * 7
    result = validate_clips(clips, "de")
    assert result.over_source.low > 1.05 and result.verdict == "inconclusive"


def test_consistent_errors_fail_even_if_the_source_makes_none():
    assert validate_clips([make_clip("de", 20, 1)] * 40, "de").verdict == "failed"


def test_omitting_a_hallucination_of_the_source_is_not_damage():
    assert find_gross_damage([ClipTexts(None, "vielen dank", "", "")] * 3, "de", 0.05) is None


def test_errors_within_max_loss_are_not_damage():
    clips = [make_clip("de", 40, 19, 10)] * 30
    assert find_gross_damage(clips, "de", 0.05) and find_gross_damage(clips, "de", 1) is None


@pytest.mark.parametrize(
    ("language", "rates", "is_transcribed"),
    [
        ("de", (0.04, 0.05), True),
        ("de", (0.5, 0.52), True),  # a poor source model
        ("de", (0.25, 0.3), False),  # the same, without transcripts
        ("ko", (0.2, 0.22), True),
        ("ko", (0.05, 0.15), False),
    ],
)
def test_simulated_undamaged_models_rarely_fail(language, rates, is_transcribed):
    assert simulate_failure_rate(language, 3, rates, is_transcribed) <= 0.02
    assert simulate_failure_rate(language, 20, rates, is_transcribed) == 0


@TRANSCRIBED
@pytest.mark.parametrize(("language", "rates"), [("de", (0.016, 0.43)), ("ko", (0.1, 0.65))])
def test_simulated_damaged_models_fail(language, rates, is_transcribed):
    assert simulate_failure_rate(language, 8, rates, is_transcribed) == 1
