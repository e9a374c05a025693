"""Finding, loading and splitting the calibration speech."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from phoneprune_edge.calibration import data
from phoneprune_edge.calibration.data import (
    CalibrationClips,
    find_calibration_clips,
    load_speech,
    split_speech,
)
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.results.validation import CALIBRATION_SPEAKERS, UNSEEN_SPEAKERS
from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES
from phoneprune_runtime.audio.reading import read_audio


@pytest.mark.parametrize(
    ("supported", "requested"),
    [(["en", "ko", "ja"], ["en"]), (["en", "ko", "ja"], ["EN-us"]), (["en"], [])],
)
def test_english_alone_uses_the_built_in_speech(monkeypatch, clip, supported, requested):
    monkeypatch.setattr(data, "load_synthetic_clips", lambda: [clip])
    baseline = SimpleNamespace(source=SimpleNamespace(supported_languages=supported))
    expected = CalibrationClips([clip], is_synthetic=True)
    assert find_calibration_clips(baseline, [], requested) == expected


@pytest.mark.parametrize(
    ("has_english_audio", "requested", "subject"),
    [
        (False, [], "this multilingual model"),
        (False, ["en", "ko"], "language 'en', 'ko'"),
        (True, ["en", "ko"], "language 'ko'"),
    ],
)
def test_a_language_without_audio_is_rejected(
    tiny_checkpoint, corpus, tmp_path, has_english_audio, requested, subject
):
    baseline = BaselineModel(SourceModel(str(tiny_checkpoint)), tmp_path)
    paths = [corpus] if has_english_audio else []
    with pytest.raises(InputError, match=f"audio for {subject}:.*--calibration.*--preset dense"):
        find_calibration_clips(baseline, paths, requested)


def test_silence_does_not_count_toward_the_minimum_duration(corpus, tmp_path):
    soundfile.write(tmp_path / "silence.flac", np.zeros(10 * WINDOW_SAMPLES), SAMPLE_RATE)
    paths = [corpus / "0.flac", corpus / "1.flac", tmp_path / "silence.flac"]
    message = rf"at least 3 minutes of en speech.*got 0\.4 \(in {re.escape(str(corpus))}\)"
    with pytest.raises(InputError, match=message):
        load_speech([Clip(path, "en") for path in paths])


@pytest.mark.parametrize(
    ("clip_count", "origin"),
    [(4, UNSEEN_SPEAKERS), (3, CALIBRATION_SPEAKERS)],  # each speaker has two clips
)
def test_validation_clips_are_excluded_from_calibration(corpus, clip_count, origin):
    clips = read_corpora([corpus])
    speech, sets = split_speech(CalibrationClips(clips, is_synthetic=False), clips[:clip_count])
    assert {utterance.clip for utterance in speech["en"]} == set(clips[clip_count:])
    assert (len(sets["en"].samples), sets["en"].origin) == (clip_count, origin)


def test_validation_may_not_include_all_calibration_clips(corpus):
    clips = read_corpora([corpus])
    with pytest.raises(InputError, match="includes all the en calibration"):
        split_speech(CalibrationClips(clips, is_synthetic=False), clips)


def test_a_single_long_recording_is_split_by_utterance(corpus, tmp_path):
    recording = np.concatenate([read_audio(clip.audio) for clip in read_corpora([corpus])])
    soundfile.write(tmp_path / "talk.flac", recording, SAMPLE_RATE)
    calibration = CalibrationClips([Clip(tmp_path / "talk.flac", "en")], is_synthetic=False)
    speech, sets = split_speech(calibration, validation_clips=[])
    held_out_length = sum(len(sample.audio) for sample in sets["en"].samples)
    calibration_length = sum(len(utterance.samples) for utterance in speech["en"])
    assert held_out_length + calibration_length == len(recording)
    assert 0 < held_out_length < 0.2 * len(recording)
    assert sets["en"].origin == CALIBRATION_SPEAKERS
