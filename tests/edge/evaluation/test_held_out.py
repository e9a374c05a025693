"""Holding out speakers for validation, and degrading a part of their speech."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_edge.evaluation.held_out import (
    hold_out_speakers,
    hold_out_utterances,
    load_validation_sets,
)
from phoneprune_edge.speech.bundled_data import read_conversational_clips
from phoneprune_edge.speech.clips import Clip, group_by_language
from phoneprune_edge.speech.degradation import degrade_selected_clip
from phoneprune_edge.speech.utterances import Utterance


class StubPath(str):
    """The path of a file of one byte."""

    def stat(self):
        return SimpleNamespace(st_size=1)


@given(st.lists(st.tuples(st.sampled_from(["en", "ko"]), st.integers(0, 6)), max_size=200))
def test_whole_speakers_are_held_out_up_to_a_third_of_the_speech(labels):
    clips = [
        Clip(StubPath(index), language, speaker=str(speaker))
        for index, (language, speaker) in enumerate(labels)
    ]
    held_out_by_language = group_by_language(hold_out_speakers(clips))
    for language, language_clips in group_by_language(clips).items():
        held_out = held_out_by_language.get(language, [])
        assert len(held_out) <= len(language_clips) / 3
        assert held_out or len({clip.speaker for clip in language_clips}) < 4
        remaining_speakers = {clip.speaker for clip in language_clips if clip not in held_out}
        assert remaining_speakers.isdisjoint(clip.speaker for clip in held_out)


def test_a_reproducible_quarter_of_held_out_speech_is_degraded_but_no_explicit_speech():
    clips = read_conversational_clips()[:24]
    explicit, held_out, repeated = (
        load_validation_sets(clips, is_explicit)["en"].samples
        for is_explicit in (True, False, False)
    )
    assert not any(sample.degradation for sample in explicit)
    degradations = [sample.degradation for sample in held_out if sample.degradation]
    assert (len(degradations), len(set(degradations))) == (6, 3)
    for original, sample, repeated_sample in zip(explicit, held_out, repeated, strict=True):
        assert (sample.transcript, len(sample.audio)) == (original.transcript, len(original.audio))
        assert np.array_equal(sample.audio, original.audio) == (sample.degradation is None)
        np.testing.assert_array_equal(sample.audio, repeated_sample.audio)
        assert (sample.degradation or "") in sample.name


def test_held_out_utterances_are_degraded_without_changing_calibration_speech(clip, samples):
    utterances = [Utterance(clip, samples[:16000].copy()) for _ in range(80)]
    _, held_out = hold_out_utterances(utterances)
    assert sum(sample.degradation is not None for sample in held_out) == 2
    assert all(np.array_equal(utterance.samples, samples[:16000]) for utterance in utterances)


@pytest.mark.parametrize("audio", [[], [0.5], [0] * 16000, [0.5] * 4000, [1e-9] + [0] * 4000])
def test_degenerate_audio_stays_finite(audio):
    for index in range(12):
        degraded, _ = degrade_selected_clip(np.array(audio, np.float32), index)
        assert (len(degraded), degraded.dtype) == (len(audio), np.float32)
        assert np.isfinite(degraded).all()
