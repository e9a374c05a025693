"""Language detection for each segment, and the rejection of unsupported languages."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phoneprune_runtime.writers import render
from tests.runtime.simulation import Speech, make_simulated_transcriber, synthesize_audio

ENGLISH = Speech("the kettle is on.", "en", margin=6)
KOREAN = Speech("mul kkeulh eoyo jigeum.", "ko", margin=6)
JAPANESE = Speech("oyugawaitaimasuyo.", "ja", margin=6)
ENGLISH_ONLY = {"languages": ["en"], "pruning": {"rejection_threshold": 0.0}}


def list_languages(transcript):
    return [segment.language for segment in transcript.segments]


def join_with_pauses(sentences, pause_seconds):
    parts = []
    for sentence in sentences:
        parts += [sentence, pause_seconds]
    return synthesize_audio(*parts)


def collect_final_updates(stream, samples):
    return [update for update in stream.feed(samples) + stream.finish() if update.final]


@pytest.mark.parametrize("pause_seconds", [0.3, 3])
def test_each_sentence_is_decoded_in_its_own_language(monkeypatch, pause_seconds):
    transcriber = make_simulated_transcriber(monkeypatch)
    sentences = [ENGLISH, KOREAN, ENGLISH, JAPANESE, KOREAN]
    transcript = transcriber.transcribe(join_with_pauses(sentences, pause_seconds))
    expected = [sentence.language for sentence in sentences]
    assert list_languages(transcript) == transcriber.decoded_languages == expected
    assert transcript.text == " ".join(sentence.text for sentence in sentences)
    assert transcript.language == "ko"
    first_segment = json.loads(render(transcript, "json"))["segments"][0]
    assert (first_segment["language"], first_segment["language_probability"]) == ("en", 0.995)


@pytest.mark.parametrize("pause_seconds", [0.5, 3])
@pytest.mark.parametrize(
    "outlier", [Speech("okay.", "ja", margin=7), Speech("an accented sentence.", "ko", margin=2)]
)
@pytest.mark.parametrize("index", [0, 1, 2])
def test_short_or_accented_speech_gets_the_surrounding_language(
    monkeypatch, outlier, index, pause_seconds
):
    sentences = [ENGLISH, ENGLISH]
    sentences.insert(index, outlier)
    samples = join_with_pauses(sentences, pause_seconds)
    transcript = make_simulated_transcriber(monkeypatch).transcribe(samples, batch_size=1)
    assert list_languages(transcript) == ["en"] * 3


SPEECH = st.builds(
    Speech,
    text=st.sampled_from(["no.", "a short one.", "a much longer sentence."]),
    language=st.sampled_from(["en", "ko", "ja"]),
    margin=st.integers(0, 7),
)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.tuples(SPEECH, st.sampled_from([0.5, 3])), min_size=1, max_size=9))
def test_languages_do_not_depend_on_the_batch_size(monkeypatch, sentences_with_pauses):
    samples = synthesize_audio(*(part for pair in sentences_with_pauses for part in pair))
    transcriber = make_simulated_transcriber(monkeypatch)
    expected = transcriber.transcribe(samples, batch_size=1).segments
    assert expected
    for batch_size in (3, 16):
        assert transcriber.transcribe(samples, batch_size=batch_size).segments == expected


def test_detection_is_restricted_to_the_candidates(monkeypatch):
    transcriber = make_simulated_transcriber(monkeypatch)
    samples = join_with_pauses([ENGLISH, KOREAN, JAPANESE], 3)
    assert list_languages(transcriber.transcribe(samples, ["en", "Korean"])) == ["en", "ko", "ko"]
    segments = transcriber.transcribe(samples, ["en"]).segments
    assert {(segment.language, segment.language_probability) for segment in segments} == {("en", 1)}


def test_translation_keeps_the_spoken_language_and_english_spacing(monkeypatch):
    transcriber = make_simulated_transcriber(monkeypatch, can_translate=True)
    transcript = transcriber.transcribe(join_with_pauses([JAPANESE, JAPANESE], 3), translate=True)
    assert list_languages(transcript) == ["ja", "ja"]
    assert transcript.text.count(" ") == 1


def test_live_stream_follows_a_language_switch(monkeypatch):
    sentences = [ENGLISH] * 3 + [KOREAN, Speech("ne.", "ja", margin=7), ENGLISH]
    stream = make_simulated_transcriber(monkeypatch).live()
    updates = collect_final_updates(stream, join_with_pauses(sentences, 2))
    assert [update.language for update in updates] == ["en"] * 3 + ["ko", "ko", "en"]


def test_live_stream_recovers_from_a_misdetected_first_word(monkeypatch):
    sentences = [Speech("ne.", "ja", margin=3)] + [Speech("bul kyeo.", "ko", margin=5)] * 2
    stream = make_simulated_transcriber(monkeypatch).live()
    updates = collect_final_updates(stream, join_with_pauses(sentences, 2))
    assert [update.language for update in updates] == ["ja", "ko", "ko"]


@pytest.mark.parametrize(("pause_seconds", "start_seconds"), [(0.6, 2.1), (3, 3.8)])
def test_unsupported_language_gives_a_warning_and_no_text(
    monkeypatch, pause_seconds, start_seconds
):
    transcriber = make_simulated_transcriber(monkeypatch, **ENGLISH_ONLY)
    transcript = transcriber.transcribe(join_with_pauses([ENGLISH, KOREAN, ENGLISH], pause_seconds))
    assert transcript.text == f"{ENGLISH.text} {ENGLISH.text}"
    (warning,) = transcript.warnings
    assert "detected language is ko" in warning
    assert "pruned for en only" in warning
    assert f"from {start_seconds} s" in warning


def test_unsupported_language_is_reported_in_a_live_stream(monkeypatch):
    stream = make_simulated_transcriber(monkeypatch, **ENGLISH_ONLY).live()
    (update,) = collect_final_updates(stream, join_with_pauses([KOREAN], 2))
    assert update.text == ""
    assert "detected language is ko" in update.warnings[0]


@pytest.mark.parametrize(("language", "is_rejected"), [("ko", True), ("en", False)])
def test_low_confidence_text_is_rejected_only_with_a_suspected_language(
    monkeypatch, language, is_rejected
):
    transcriber = make_simulated_transcriber(monkeypatch, token_logit=6, **ENGLISH_ONLY)
    samples = synthesize_audio(Speech("a borderline one.", language, margin=2))
    transcript = transcriber.transcribe(samples)
    assert (not transcript.text) == is_rejected
    assert bool(transcript.warnings) == is_rejected


def test_low_confidence_single_word_is_not_rejected(monkeypatch):
    transcriber = make_simulated_transcriber(monkeypatch, token_logit=6, **ENGLISH_ONLY)
    assert transcriber.transcribe(synthesize_audio(Speech("two.", "ja", margin=2))).text == "two."


@pytest.mark.parametrize(
    ("speech", "requested"),
    [
        (Speech("an accented one.", "ko", margin=2), None),
        (Speech("ok.", "ja", margin=7), None),
        (KOREAN, "en"),
    ],
    ids=["accented", "short", "explicit language"],
)
def test_speech_is_not_rejected(monkeypatch, speech, requested):
    transcriber = make_simulated_transcriber(monkeypatch, **ENGLISH_ONLY)
    assert transcriber.transcribe(synthesize_audio(speech), requested).text == speech.text
