"""The conditions that calibration examples cover, and their weights."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from phoneprune_edge.calibration.examples import (
    Condition,
    PseudoLabelledClip,
    build_examples,
    cut_short_clips,
    select_conversational_clips,
)
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES


def select_examples(examples, condition):
    return [example for example in examples if condition in example.conditions]


def build_without_foreign_speech(clips, checkpoint, seed=0):
    """Decoding and augmenting the bundled foreign clips would take most of the time."""
    with mock.patch("phoneprune_edge.calibration.examples.load_foreign_speech", list):
        return build_examples(clips, checkpoint, NO_PADDING_COMPRESSION, seed)


@pytest.fixture(scope="module")
def examples(checkpoint, samples):
    clips = {
        "en": [PseudoLabelledClip(samples, [65, 66])] * 42,
        "ko": [PseudoLabelledClip(samples, [67])] * 2,
    }
    return build_without_foreign_speech(clips, checkpoint)


def test_examples_cover_every_decoding_mode_and_non_speech(examples, checkpoint):
    special_tokens = checkpoint.special_tokens
    assert {example.padding_compression is None for example in examples} == {True, False}
    first_tokens = {example.tokens[0] for example in examples}
    assert first_tokens == {special_tokens.start, special_tokens.previous}
    has_timestamps = {max(example.tokens) >= special_tokens.first_timestamp for example in examples}
    assert has_timestamps == {True, False}
    assert any(not example.samples.any() for example in examples)
    for condition in (Condition.NOISE, Condition.TELEPHONE, Condition.LOSSY_CODEC):
        assert select_examples(examples, condition)
    max_length = max(len(example.samples) for example in examples)
    assert 0.7 * WINDOW_SAMPLES < max_length <= WINDOW_SAMPLES


def sum_token_weights(examples):
    totals = Counter()
    for example in examples:
        totals[example.language] += example.weight * (len(example.tokens) - example.prompt_length)
    return totals


def test_languages_with_equal_loss_have_equal_total_token_weight(examples):
    totals = sum_token_weights(examples)
    assert totals["en"] > 0 and totals["en"] == pytest.approx(totals["ko"])


@pytest.mark.parametrize(
    ("english_loss", "korean_loss", "expected_ratio"), [(0.2, 0.4, 2), (0.5, 0.25, 0.5), (0, 9, 4)]
)
def test_a_languages_weight_is_inverse_to_its_clipped_loss(
    checkpoint, samples, english_loss, korean_loss, expected_ratio
):
    clips = {
        "en": [PseudoLabelledClip(samples[:8000], [65, 66], sum_logprob=-2 * english_loss)] * 3,
        "ko": [PseudoLabelledClip(samples[:8000], [67], sum_logprob=-korean_loss)],
    }
    examples = build_without_foreign_speech(clips, checkpoint)
    totals = sum_token_weights(examples)
    assert totals["en"] / totals["ko"] == pytest.approx(expected_ratio)
    token_count = sum(len(example.tokens) - example.prompt_length for example in examples)
    assert totals.total() == pytest.approx(token_count)


def test_each_seed_degrades_other_clips(checkpoint, samples):
    clips = {"en": [PseudoLabelledClip(samples[:8000], [65 + index]) for index in range(4)]}

    def get_telephone_token(seed):
        examples = build_without_foreign_speech(clips, checkpoint, seed)
        (example,) = select_examples(examples, Condition.TELEPHONE)
        return next(token for token in example.tokens[example.prompt_length :] if token < 256)

    assert sorted(map(get_telephone_token, range(4))) == [65, 66, 67, 68]


@pytest.mark.parametrize("seconds", [0, 1, 60, 120])
def test_conversational_clips_add_up_to_a_quarter_of_the_english_speech(seconds):
    english_clips = [np.zeros(SAMPLE_RATE, np.float32)] * seconds
    selected = select_conversational_clips(english_clips)
    assert seconds / 4 - 8 < sum(map(len, selected)) / SAMPLE_RATE <= seconds / 4
    assert len({clip.tobytes() for clip in selected}) == len(selected)
    np.testing.assert_equal(select_conversational_clips(english_clips), selected)


@pytest.mark.parametrize("language", ["en", "ko"])
def test_only_english_calibration_gets_conversational_clips(statistics, language):
    utterances = statistics.speech["en"][:3]
    transcript = SimpleNamespace(tokens=[65], segments=[])
    uncached = replace(
        statistics,
        speech={language: utterances * 3},
        baseline=mock.Mock(
            **{"create_transcriber.return_value.transcribe.return_value": transcript}
        ),
        cache=SimpleNamespace(get_or_compute_json=lambda _, compute: compute()),
    )
    audio = [utterance.samples for utterance in uncached.speech[language]]
    conversational = select_conversational_clips(audio)
    assert conversational
    expected = audio + cut_short_clips(audio) + (conversational if language == "en" else [])
    clips = uncached.compute_pseudo_labels()[language]
    assert [len(clip.samples) for clip in clips] == list(map(len, expected))


def test_some_windows_have_a_change_of_level(checkpoint):
    tone = np.sin(np.arange(2 * SAMPLE_RATE, dtype=np.float32)) / 10
    clips = {"en": [PseudoLabelledClip(tone, [65])] * 100}
    examples = build_without_foreign_speech(clips, checkpoint)
    changes = select_examples(examples, Condition.SPEAKER_CHANGES)
    ratios = [example.samples[-8000:].std() / example.samples[:8000].std() for example in changes]
    assert len(changes) == 10 and min(ratios) < 0.5 and max(ratios) > 2
    assert all(example.tokens[example.prompt_length :].count(65) == 2 for example in changes)


@pytest.mark.parametrize(
    ("languages", "drops_a_language"),
    [(["en"], True), (["en", "ko"], True), (["en", "ko", "ja"], False)],
)
def test_language_detection_is_calibrated_on_dropped_languages(
    checkpoint, samples, languages, drops_a_language
):
    clips = {language: [PseudoLabelledClip(samples, [65])] for language in languages}
    examples = build_examples(clips, checkpoint, NO_PADDING_COMPRESSION)
    foreign_examples = select_examples(examples, Condition.OTHER_LANGUAGES)
    expected = {(checkpoint.special_tokens.start,)} if drops_a_language else set()
    assert {tuple(example.tokens) for example in foreign_examples} == expected
