"""`Transcriber`: its options, batching and streaming, mostly with a scripted decoder."""

import inspect
import io
import tracemalloc
from dataclasses import asdict, fields, replace

import numpy as np
import pytest
import soundfile

from phoneprune_edge import export_artifact
from phoneprune_export.targets.native import write_float_artifact
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES
from phoneprune_runtime.decoding.options import DecodingOptions
from tests.runtime.simulation import (
    constrain_decoder,
    detect_loud_frames,
    generate_bursts,
    patch_vad,
)

ONE_SECOND = np.full(SAMPLE_RATE, 0.1, np.float32)


@pytest.fixture(scope="module")
def tiny_transcriber(tiny_artifact):
    return Transcriber(tiny_artifact, threads=1)


def test_characters_that_span_tokens_stay_whole(make_scripted_transcriber):
    text = "닭 삶 숲 鬱"
    assert make_scripted_transcriber(lambda *_: text.encode()).transcribe(ONE_SECOND).text == text


def test_japanese_windows_are_joined_without_a_space(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(lambda *_: "雪".encode())
    assert transcriber.transcribe(np.tile(ONE_SECOND, 31), "ja").text == "雪雪"


@pytest.mark.slow
def test_detection_is_restricted_to_the_artifacts_languages(
    make_scripted_transcriber, tiny_checkpoint, tmp_path
):
    directory = tmp_path / "bilingual"
    export_artifact(str(tiny_checkpoint), directory, languages=["en", "ja"])
    ranking = ["ko", "ja", "en"]
    unrestricted = make_scripted_transcriber(lambda *_: b"a", language_ranking=ranking)
    assert unrestricted.transcribe(ONE_SECOND).language == "ko"
    restricted = make_scripted_transcriber(lambda *_: b"a", directory, language_ranking=ranking)
    assert restricted.transcribe(ONE_SECOND).language == "ja"
    assert restricted.transcribe(ONE_SECOND, "en-US").language == "en"
    with pytest.raises(InputError, match="'ko'; it has en, ja"):
        restricted.transcribe(ONE_SECOND, "ko")


@pytest.mark.parametrize(
    "sample_count", [0, 1, 399, WINDOW_SAMPLES - 1, WINDOW_SAMPLES, WINDOW_SAMPLES + 1]
)
@pytest.mark.parametrize("vad", [True, False])
def test_audio_of_any_length_runs(tiny_transcriber, monkeypatch, sample_count, vad):
    samples = np.full(sample_count, 0.1)
    assert tiny_transcriber.transcribe(samples, vad=vad).duration == sample_count / SAMPLE_RATE

    # The random model emits no words, so force some. Their times come from its real attention.
    end_token = tiny_transcriber.manifest.special_tokens.end
    constrain_decoder(monkeypatch, [[token] for token in b" a b c"], end_token)
    patch_vad(monkeypatch, detect_loud_frames)
    transcript = tiny_transcriber.transcribe(samples, vad=vad)
    assert bool(transcript.words) == (sample_count > 0)
    times = [time for word in transcript.words for time in (word.start, word.end)]
    times = [0, *times, transcript.duration + 5e-4]  # word times are rounded to milliseconds
    assert times == sorted(times)


def test_batch_keeps_the_text_and_time_of_each_window(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(
        lambda seconds, full_window: b" " + b"abcdefghijkl"[: round(seconds)]
    )
    transcript = transcriber.transcribe(generate_bursts(0, 5, 1, 5, 7, 5, 3, 5, 2, 5, 4, 5), "en")
    assert [len(segment.text) - 1 for segment in transcript.segments] == [3, 9, 5, 4, 6]
    window_spans = [(4, 7), (10, 19), (22, 27), (30, 34), (37, 43)]
    for segment, (start, end) in zip(transcript.segments, window_spans, strict=True):
        assert start - 0.1 < segment.start < segment.end < end + 0.1


def test_stream_yields_segments_before_the_audio_is_fully_read(make_scripted_transcriber):
    samples = np.tile(generate_bursts(2, 3), 100)
    transcription = make_scripted_transcriber(lambda *_: b"a").stream(samples, "en")
    assert next(iter(transcription)).text == " a"
    assert transcription.position < 30
    assert len(list(transcription)) >= 96
    assert transcription.position == 500


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_duration(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(lambda *_: b" a b")
    utterance = (generate_bursts(12, 3) * 2**15).astype(np.int16)

    def measure_peak_bytes(utterance_count):
        file = io.BytesIO()
        with soundfile.SoundFile(file, "w", SAMPLE_RATE, 1, "PCM_U8", format="WAV") as writer:
            for _ in range(utterance_count):
                writer.write(utterance)
        file.seek(0)
        tracemalloc.start()
        try:
            word_count = sum(len(segment.words) for segment in transcriber.stream(file, "en"))
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert word_count == 2 * utterance_count
        return peak_bytes

    measure_peak_bytes(1)  # triggers the lazy imports
    assert measure_peak_bytes(500) < 1.1 * measure_peak_bytes(20)


def test_hotwords_and_the_end_of_the_prompt_precede_the_sot_sequence(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(lambda *_: b"a")
    transcriber.transcribe(
        ONE_SECOND, "en", hotwords=["Xu", "Ng"], prompt="far too long,\nso <|en|>", translate=True
    )
    special = transcriber.manifest.special_tokens
    prompt_tokens = [special.previous, *b" Xu, Ng., so <|en|>"]
    sot_sequence = [special.start, special.languages["en"], special.translate]
    assert transcriber.decoder_inputs[0] == [*prompt_tokens, *sot_sequence, special.no_timestamps]


@pytest.mark.parametrize("method", ["transcribe", "stream", "live"])
def test_each_decoding_option_is_a_keyword_with_its_default(method):
    parameters = inspect.signature(getattr(Transcriber, method)).parameters
    for field in fields(DecodingOptions):
        assert parameters[field.name].kind is inspect.Parameter.KEYWORD_ONLY
        assert parameters[field.name].default == field.default


@pytest.mark.parametrize("method", ["transcribe", "stream", "live"])
def test_each_decoding_option_reaches_the_recognizer(tiny_transcriber, monkeypatch, method):
    expected = DecodingOptions(
        prompt="So",
        hotwords=["Xu"],
        translate=True,
        beam_size=2,
        temperature=0.5,
        vad=False,
        batch_size=3,
        full_window=True,
    )
    received = []
    create_recognizer = tiny_transcriber.create_recognizer

    def record_options(language, options):
        received.append(options)
        return create_recognizer(language, options)

    monkeypatch.setattr(tiny_transcriber, "create_recognizer", record_options)
    arguments = [] if method == "live" else [np.empty(0, np.float32)]
    getattr(tiny_transcriber, method)(*arguments, **asdict(expected))
    assert received == [expected]


def test_unknown_keyword_raises_type_error(tiny_transcriber):
    with pytest.raises(TypeError, match="beam_width"):
        tiny_transcriber.transcribe(ONE_SECOND, beam_width=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 0}, "beam_size"),
        ({"batch_size": 99}, "batch_size"),
        ({"temperature": [0, float("nan")]}, "temperature"),
        ({"temperature": []}, "temperature"),
        ({"hotwords": "far too many of them for a tiny model"}, "hotwords must fit .* 19 tokens"),
        ({"sample_rate": 16}, "sample_rate=16"),
    ],
)
def test_invalid_option_is_named_in_the_error(tiny_transcriber, options, message):
    with pytest.raises(InputError, match=message):
        tiny_transcriber.transcribe(ONE_SECOND, **options)


def test_pruned_artifact_rejects_translation(checkpoint, tmp_path):
    write_float_artifact(
        replace(checkpoint, pruning_metadata={"sparsity": 0.5}), tmp_path, NO_PADDING_COMPRESSION
    )
    with pytest.raises(InputError, match="--preset dense"):
        Transcriber(tmp_path).transcribe(ONE_SECOND, translate=True)
