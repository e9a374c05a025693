"""The `serve` command on whisper-base, through the official client of each protocol."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soxr
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop

from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from tests.runtime.serving_support import encode_wav, run_server_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(base_artifact, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("server") / "log"
    with run_server_process(base_artifact, log_path, "--language", "en-US") as (server, _):
        yield server


@pytest.fixture(scope="module")
def expected_text(base_transcriber, clip):
    return base_transcriber.transcribe(clip.audio).text


def create_audio_events(samples, sample_rate=SAMPLE_RATE, channel_count=1):
    resampled = soxr.resample(samples, SAMPLE_RATE, sample_rate).clip(-1, 1)
    pcm = (resampled.repeat(channel_count) * 32767).astype("<i2").tobytes()
    pcm_format = {"rate": sample_rate, "width": 2, "channels": channel_count}
    chunks = [
        AudioChunk(**pcm_format, audio=pcm[start : start + 4096])
        for start in range(0, len(pcm), 4096)
    ]
    return [AudioStart(**pcm_format), *chunks, AudioStop()]


def test_json_text_and_subtitle_formats(server, clip, expected_text):
    assert server.transcribe(clip.audio).text == expected_text
    assert server.transcribe(clip.audio, response_format="text").strip() == expected_text
    assert server.transcribe(clip.audio, response_format="srt").startswith("1\n00:00:00,")
    assert server.transcribe(clip.audio, response_format="vtt").startswith("WEBVTT\n\n00:00:00.")


def test_verbose_json_has_words_and_segments(server, clip, expected_text):
    response = server.transcribe(
        clip.audio, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    response = type(response).model_validate(response.to_dict())
    assert [word.word for word in response.words] == expected_text.split()
    assert response.language == "en"
    assert 0 <= response.segments[0].start < response.segments[-1].end <= response.duration


def test_stream_deltas_concatenate_to_the_final_text(server, samples):
    two_utterances = np.tile(np.pad(samples, (0, 3 * SAMPLE_RATE)), 2)
    *deltas, done_event = server.transcribe(encode_wav(two_utterances), stream=True)
    assert len(deltas) == 2
    assert "".join(event.delta for event in deltas) == done_event.text


def test_candidate_languages_and_logprobs(server, clip):
    response = server.transcribe(clip.audio, languages=["ko", "eng"], include=["logprobs"])
    assert [language.code for language in response.languages] == ["en"]
    assert "".join(entry.token for entry in response.logprobs).strip() == response.text
    assert all(entry.logprob <= 0 for entry in response.logprobs)


def test_translation_matches_the_transcriber(server, real_speech, base_transcriber):
    path = min((real_speech / "calibration" / "ja").rglob("*.mp3"))
    response = server.client.audio.translations.create(
        model="whisper-1", file=path, extra_body={"language": "ja"}
    )
    assert response.text == base_transcriber.transcribe(path, "ja", translate=True).text
    assert response.text and response.text.isascii()


def test_concurrent_requests_get_their_own_transcripts(server, base_transcriber):
    paths = [clip.audio for clip in read_sample_clips()]
    expected_texts = [base_transcriber.transcribe(path, "en").text for path in paths]
    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(server.transcribe, paths * 2))
    assert [response.text for response in responses] == expected_texts * 2


def test_wyoming_transcribes_stereo_at_44_khz(server, samples, expected_text):
    audio_events = create_audio_events(samples, sample_rate=44100, channel_count=2)
    event = server.exchange_events(Transcribe(language="en-GB"), *audio_events)
    assert Transcript.from_event(event) == Transcript(expected_text, language="en")
