"""Real checkpoints on real recordings. Most tests need PHONEPRUNE_SPEECH."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby, islice

import numpy as np
import pytest
import transformers

from benchmarks.lost_speech import (
    concatenate_sentences,
    has_deleted_sentence,
    load_sentences,
    sample_reply_pairs,
)
from phoneprune_edge.conversion.float_reference import export_float_reference, open_transcriber
from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.model.loading import load_model
from phoneprune_edge.model.probing import profile_padding
from phoneprune_edge.model.whisper import Whisper
from phoneprune_edge.phonetics.alignment import read_alignment
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.piper import load_voice, synthesize_speech
from phoneprune_export.transforms.padding_compression import (
    PaddingCompressionConfig,
    fit_padding_compression,
)
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio import read_audio
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.decoding.options import GREEDY_WITHOUT_VAD
from phoneprune_runtime.decoding.runner import ModelRunner
from phoneprune_runtime.inference.sessions import onnxruntime
from tests.end_to_end.metrics import compute_absolute_timestamp_errors, compute_error_rate

pytestmark = [pytest.mark.slow, pytest.mark.network]


@pytest.fixture(scope="module")
def read_clips(real_speech):
    return lambda *names: read_corpora([real_speech / "calibration" / name for name in names])


def test_float_graphs_give_the_tokens_of_transformers(read_clips):
    name = "openai/whisper-tiny"
    network = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    with open_transcriber(name) as transcriber:
        for language in ("en", "ko", "ja"):
            for clip in read_clips(language)[:3]:
                samples = read_audio(clip.audio)
                features = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
                expected = network.generate(features.input_features, language=language)[0].tolist()
                actual = transcriber.transcribe(samples, language, **GREEDY_WITHOUT_VAD).tokens
                assert actual == expected


@pytest.mark.parametrize(("language", "max_rate"), [("en", 0.08), ("ko", 0.3), ("ja", 0.35)])
def test_each_language_is_detected_and_transcribed(
    base_transcriber, read_clips, language, max_rate
):
    clips = read_clips(language)[::4][:25]
    results = [base_transcriber.transcribe(clip.audio) for clip in clips]
    assert sum(result.language == language for result in results) >= 23
    assert compute_error_rate(clips, [result.text for result in results]) < max_rate


def test_every_container_transcribes(base_transcriber, real_speech):
    for clip in read_corpora([real_speech / "containers"]):
        text = base_transcriber.transcribe(clip.audio, "en").text
        assert text
        if clip.speaker == "jfk":  # whisper-base in float32 gets two words of the m4a wrong
            assert compute_error_rate([clip], [text]) < 0.1


def test_long_audio_is_as_accurate_as_its_clips(base_transcriber, read_clips):
    clips = read_clips("en")[:16]
    waveforms = [read_audio(clip.audio) for clip in clips]
    hypotheses = [base_transcriber.transcribe(samples, "en").text for samples in waveforms]
    long_text = base_transcriber.transcribe(np.concatenate(waveforms), "en").text
    long_errors = count_errors([" ".join(clip.text for clip in clips)], [long_text], "en")
    assert long_errors.compute_rate().value < compute_error_rate(clips, hypotheses) + 0.02


@pytest.fixture(scope="module")
def sentences(read_clips):
    return {
        "en": load_sentences(read_clips("en", "en-aligned")),
        "ko": load_sentences(read_clips("ko")[::60]),
        "ja": load_sentences(read_clips("ja")[::60]),
    }


@pytest.mark.parametrize(("gain_db", "prompt"), [(-10, ""), (0, "We spoke about it yesterday.")])
def test_short_reply_by_another_speaker_is_kept(base_transcriber, sentences, gain_db, prompt):
    pairs = list(sample_reply_pairs(sentences["en"], 8))
    results = [
        base_transcriber.transcribe(concatenate_sentences(pair, 0.5, gain_db), prompt=prompt)
        for pair in pairs
    ]
    assert not any(map(has_deleted_sentence, pairs, (result.text for result in results)))
    assert any(result.retries for result in results)  # Whisper did skip some


def test_sentence_spoken_twice_is_kept_twice(base_transcriber, sentences):
    for sentence in [s for s in sentences["en"] if s.duration_seconds < 6][:8]:
        text = base_transcriber.transcribe(concatenate_sentences([sentence] * 2, 0.5), "en").text
        assert not has_deleted_sentence([sentence] * 2, text)


@pytest.mark.parametrize(("language", "pause_seconds"), [("ko", 0.5), ("ja", 0.5), ("ko", 3)])
def test_files_and_live_speech_follow_changes_of_language(
    base_transcriber, sentences, language, pause_seconds
):
    english = [sentence for sentence in sentences["en"] if 3 < sentence.duration_seconds < 6]
    turns = [english[0], sentences[language][0], english[1], sentences[language][1]]
    samples = concatenate_sentences(turns, pause_seconds)
    stream = base_transcriber.live(partials=False)
    updates = stream.feed(samples) + stream.finish()
    live_segments = [segment for update in updates for segment in update.segments]
    for segments in (base_transcriber.transcribe(samples).segments, live_segments):
        runs = [code for code, _ in groupby(segment.language for segment in segments)]
        assert runs == ["en", language] * 2
        assert all(segment.text.isascii() == (segment.language == "en") for segment in segments)


def synthesize_music(seconds):
    """Return plucked notes over a drum."""
    rng, time = np.random.default_rng(0), np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    notes = []
    for semitone in rng.choice([0, 3, 5, 7, 10, 12], 4 * seconds):
        phase = 2 * np.pi * 220 * 2 ** (semitone / 12) * time
        tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
        drum = rng.standard_normal(len(time))
        notes.append(tone * np.exp(-6 * time) + drum * np.exp(-40 * time))
    return np.concatenate(notes) / 5


def generate_white_noise(level):
    return level * np.random.default_rng(0).standard_normal(5 * SAMPLE_RATE)


@pytest.mark.parametrize("noise_level", [0, 1e-3, 0.1, None])
@pytest.mark.parametrize("options", [{}, {"language": "ko"}, {"hotwords": "Siobhan"}])
def test_silence_noise_and_music_give_no_text(base_transcriber, noise_level, options):
    samples = synthesize_music(20) if noise_level is None else generate_white_noise(noise_level)
    assert base_transcriber.transcribe(samples, **options).text == ""


@pytest.mark.parametrize("noise_level", [0, 1e-3])
def test_silence_gives_no_text_even_without_vad(base_transcriber, noise_level):
    assert base_transcriber.transcribe(generate_white_noise(noise_level), vad=False).text == ""


@pytest.mark.parametrize("seconds", [0.3, 0.6])
def test_a_single_word_gives_text(base_transcriber, read_clips, seconds):
    all_words = (
        read_audio(clip.audio)[int(word.start * SAMPLE_RATE) : int(word.end * SAMPLE_RATE)]
        for clip in read_clips("en-aligned")[::4]
        for word in read_alignment(clip.alignment)
        if abs(word.end - word.start - seconds) < 0.015
    )
    words = list(islice(all_words, 20))
    assert len(words) > 5 and all(base_transcriber.transcribe(word, "en").text for word in words)


def test_word_timestamps_match_forced_alignments(base_transcriber, read_clips):
    errors = compute_absolute_timestamp_errors(base_transcriber, read_clips("en-aligned")[::6])
    assert (errors <= 0.1).mean(axis=0).min() > 0.85


def test_every_word_of_continuous_speech_appears_once_and_in_order(base_transcriber):
    tens = ["fifty", "sixty", "seventy", "eighty", "ninety"]
    units = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    onnxruntime.set_seed(0)
    voice = load_voice("en_US-ljspeech-medium")
    texts = (f"number {ten} {unit}." for ten in tens for unit in units)
    samples = np.concatenate(
        [np.pad(synthesize_speech(voice, text)[0], (0, 8000)) for text in texts]
    )
    assert len(samples) > 75 * SAMPLE_RATE
    result = base_transcriber.transcribe(samples, "en")
    expected = [number for number in range(51, 100) if number % 10]
    assert list(map(int, re.findall(r"\d+", result.text))) == expected
    times = [
        0,
        *(time for word in result.words for time in (word.start, word.end)),
        result.duration,
    ]
    assert times == sorted(times) and all(word.start < word.end for word in result.words)


def test_hotwords_and_prompts_change_spelling(base_transcriber, samples):
    assert "harbor" in base_transcriber.transcribe(samples).text
    assert "Kaptain" in base_transcriber.transcribe(samples, hotwords="Kaptain").text
    prompt = "The grey harbour lost its colour."
    assert "harbour" in base_transcriber.transcribe(samples, prompt=prompt).text


def test_quiet_speech_is_transcribed(base_transcriber, clip, samples):
    assert compute_error_rate([clip], [base_transcriber.transcribe(samples / 100).text]) < 0.1


def test_threads_share_a_transcriber(base_transcriber):
    paths = [clip.audio for clip in read_sample_clips()]
    with ThreadPoolExecutor(3) as pool:
        concurrent_texts = [result.text for result in pool.map(base_transcriber.transcribe, paths)]
    assert concurrent_texts == [base_transcriber.transcribe(path).text for path in paths]


def test_padding_compression_keeps_the_accuracy_of_short_korean_clips(base_transcriber, read_clips):
    short_clips = (c for c in read_clips("ko") if len(read_audio(c.audio)) < 3.5 * SAMPLE_RATE)
    clips = list(islice(short_clips, 16))

    def measure_error_rate(full_window):
        results = [
            base_transcriber.transcribe(c.audio, "ko", full_window=full_window) for c in clips
        ]
        return compute_error_rate(clips, [result.text for result in results])

    assert len(clips) == 16
    assert measure_error_rate(full_window=False) < measure_error_rate(full_window=True) + 0.04


def test_a_loop_on_overcompressed_padding_is_repaired_by_one_full_window_retry(
    samples, monkeypatch
):
    checkpoint, audio = load_model("openai/whisper-tiny"), samples[: 2 * SAMPLE_RATE]
    sot_sequence = checkpoint.special_tokens.build_sot_sequence("en")
    profile = profile_padding(Whisper(checkpoint), [samples], sot_sequence)
    single_frame = fit_padding_compression(profile, PaddingCompressionConfig(0, 1))
    decode_first_pass = ModelRunner.decode_first_pass

    def decode_and_report_loop(*arguments):
        return [replace(h, finish_reason="repetition") for h in decode_first_pass(*arguments)]

    with export_float_reference(checkpoint, padding_compression=single_frame) as directory:
        transcriber = Transcriber(directory)
        expected = transcriber.transcribe(audio, "en", full_window=True).text
        degraded = transcriber.transcribe(audio, "en")
        assert "long letter" in expected and "long letter" not in degraded.text
        assert 0 < len(degraded.tokens) < 24
        monkeypatch.setattr(ModelRunner, "decode_first_pass", decode_and_report_loop)
        retried = transcriber.transcribe(audio, "en")
    assert (retried.text, retried.retries) == (expected, 1)
