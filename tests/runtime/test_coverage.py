"""Speech that the decoder skips is found by its cross-attention, and decoded separately."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phoneprune_runtime.decoding.coverage import align_peaks
from tests.runtime.simulation import Emission, make_simulated_transcriber, synthesize_audio

SENTENCES = ["the kettle is on the stove.", "thank you.", "we leave at dawn.", "yes."]


def join_with_pauses(sentences):
    return synthesize_audio(*(part for sentence in sentences for part in (sentence, 0.5)))


def keep_first_sentence(sentences, has_prompt):
    return sentences[:1]


def test_only_the_skipped_sentence_is_decoded_again(monkeypatch):
    transcriber = make_simulated_transcriber(monkeypatch, keep_first_sentence)
    transcript = transcriber.transcribe(join_with_pauses(SENTENCES[:2]), "en")
    assert transcript.text == " ".join(SENTENCES[:2])
    assert (transcript.retries, transcript.warnings) == (1, [])
    first_pass_seconds, retry_seconds = transcriber.decoded_seconds
    assert first_pass_seconds == pytest.approx(4.9)
    assert retry_seconds < 2
    first, second = transcript.segments
    assert first.end <= 2.8
    assert second.start == pytest.approx(3.3, abs=0.15)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations(SENTENCES), st.sets(st.integers(0, 3), max_size=3))
def test_each_sentence_appears_once_for_any_skipped_subset(monkeypatch, texts, skipped_indices):
    def skip_in_first_pass(sentences, has_prompt):
        if len(sentences) != len(texts):  # a retry
            return sentences
        return [sentence for i, sentence in enumerate(sentences) if i not in skipped_indices]

    transcriber = make_simulated_transcriber(monkeypatch, skip_in_first_pass)
    transcript = transcriber.transcribe(join_with_pauses(texts), "en")
    assert transcript.text == " ".join(texts)
    assert transcript.retries <= len(skipped_indices)
    times = [time for word in transcript.words for time in (word.start, word.end)]
    assert times == sorted(times)


def test_retry_that_skips_speech_is_retried_recursively(monkeypatch):
    transcriber = make_simulated_transcriber(monkeypatch, keep_first_sentence)
    assert transcriber.transcribe(join_with_pauses(SENTENCES), "en").text == " ".join(SENTENCES)


def test_sentence_spoken_twice_is_transcribed_twice(monkeypatch):
    def attend_to_every_copy(sentences, has_prompt):
        merged = []
        for copies in zip(*sentences, strict=True):
            merged.append(Emission(copies[0].token, [copy.frames for copy in copies]))
        return [merged]

    transcriber = make_simulated_transcriber(monkeypatch, attend_to_every_copy)
    samples = synthesize_audio(0.2, SENTENCES[0], 0.5, SENTENCES[0], 0.5)
    assert transcriber.transcribe(samples, "en").text == f"{SENTENCES[0]} {SENTENCES[0]}"


@pytest.mark.parametrize("sentence_count", [1, 2])
def test_sentence_that_a_prompt_suppresses_is_decoded_without_it(monkeypatch, sentence_count):
    def skip_last_after_prompt(sentences, has_prompt):
        return sentences[:-1] if has_prompt else sentences

    transcriber = make_simulated_transcriber(monkeypatch, skip_last_after_prompt)
    texts = SENTENCES[:sentence_count]
    transcript = transcriber.transcribe(join_with_pauses(texts), "en", prompt="earlier")
    assert transcript.text == " ".join(texts)


def test_early_eot_without_a_pause_is_recovered(monkeypatch):
    text = "one long sentence that goes on and on with no pause in it at all."
    transcriber = make_simulated_transcriber(monkeypatch, lambda sentences, _: [sentences[0][:42]])
    transcript = transcriber.transcribe(synthesize_audio(text), "en")
    assert transcript.text.replace(" ", "") == text.replace(" ", "")


def test_digits_cover_the_words_of_a_spoken_number(monkeypatch):
    def emit_digits(sentences, has_prompt):
        first = sentences[0]
        return [first[:7], [Emission(digit, first[8].frames) for digit in b"122"]]

    samples = synthesize_audio("it is one hundred", 0.3, "twenty", 0.5)
    transcript = make_simulated_transcriber(monkeypatch, emit_digits).transcribe(samples, "en")
    assert (transcript.text, transcript.retries) == ("it is 122", 0)


def test_speech_without_text_is_reported_with_its_position(monkeypatch):
    def skip_unintelligible(sentences, has_prompt):
        return [sentence for sentence in sentences if sentence[1].token != ord("m")]

    transcriber = make_simulated_transcriber(monkeypatch, skip_unintelligible)
    transcript = transcriber.transcribe(synthesize_audio(SENTENCES[0], 0.6, "m" * 19), "en")
    assert transcript.text == SENTENCES[0]
    assert transcript.warnings == ["the audio: the speech from 3.1 s to 5.4 s produced no text"]


def test_retries_are_bounded_when_no_pass_covers_the_speech(monkeypatch):
    transcriber = make_simulated_transcriber(monkeypatch, lambda sentences, _: [sentences[0][:2]])
    transcript = transcriber.transcribe(synthesize_audio("a" * 280), "en")  # 28 s
    assert transcript.retries
    assert sum(transcriber.decoded_seconds) < 5 * 28


def test_coverage_is_not_checked_without_vad(monkeypatch):
    transcriber = make_simulated_transcriber(monkeypatch, keep_first_sentence)
    assert transcriber.transcribe(join_with_pauses(SENTENCES[:2]), "en", vad=False).retries == 0


@given(st.integers(0, 4), st.integers(1, 5), st.integers(0, 99))
def test_peak_alignment_matches_exhaustive_search(token_count, frame_count, seed):
    attention = np.random.default_rng(seed).random((token_count, frame_count))
    token_indices = np.arange(token_count)
    monotonic_paths = combinations_with_replacement(range(frame_count), token_count)
    best_path = max(monotonic_paths, key=lambda path: attention[token_indices, list(path)].sum())
    assert align_peaks(attention).tolist() == list(best_path)
