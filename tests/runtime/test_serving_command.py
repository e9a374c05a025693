"""The `serve` command on a random-weight artifact: start-up, access control and invalid input."""

import logging
import socket

import numpy as np
import openai
import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.info import Describe, Info

from phoneprune_runtime.serving import server as server_module
from phoneprune_runtime.serving.limits import Limits
from phoneprune_runtime.serving.log import LOGGER
from tests.edge.invocation import invoke_main
from tests.runtime.audio_files import encode_with_soundfile
from tests.runtime.serving_support import (
    ARTIFACT,
    AUDIO_EVENTS,
    encode_wav,
    receive_event,
    run_scripted_server,
    run_server_process,
)

API_KEY = "secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("server") / "log"
    options = ["--threads=1", "--api-key", API_KEY, "--max-upload=30MB", "--max-duration=1min"]
    with run_server_process(ARTIFACT, log_path, *options) as (server, _):
        server.client = server.create_client(API_KEY)
        yield server


@pytest.fixture
def invoke_serve(capsys, monkeypatch):
    """Run the command in this process, and discard the log handlers that it installs."""
    for logger in (LOGGER, logging.getLogger("python_multipart")):
        monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.delenv("PHONEPRUNE_API_KEY", raising=False)
    return lambda *options: invoke_main(capsys, "serve", ARTIFACT, "--threads=1", *options)


def assert_startup_error(result, expected_message):
    assert (result.status, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert expected_message in line


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--host 0.0.0.0", "needs a key"),
        ("--host 0.0.0.0 --api-key k --wyoming", "--open-wyoming"),
        ("--no-http", "no protocol is enabled"),
        ("--language de", "'de'"),
    ],
)
def test_an_unsafe_or_invalid_configuration_fails_before_binding(
    invoke_serve, monkeypatch, options, expected_message
):
    monkeypatch.setattr(server_module, "create_listener", lambda *_: pytest.fail("bound a port"))
    assert_startup_error(invoke_serve(*options.split()), expected_message)


def test_an_occupied_port_is_reported(invoke_serve):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = invoke_serve("--port", listener.getsockname()[1])
    assert_startup_error(result, "already in use")


def test_limit_options_reach_the_service(invoke_serve, monkeypatch):
    services = []
    monkeypatch.setattr(server_module, "run_server", lambda service, **_: services.append(service))
    result = invoke_serve("--max-upload=30MB", "--max-duration=15min", "--max-queue=1")
    assert result.status == 0
    expected = Limits(max_upload_bytes=30e6, max_audio_seconds=900, max_queued_requests=1)
    assert [service.limits for service in services] == [expected]


@pytest.mark.parametrize("header", [{"Host": "example.org"}, {"Origin": "https://example.org"}])
def test_a_non_loopback_header_is_forbidden_without_an_api_key(header):
    with run_scripted_server() as server, pytest.raises(openai.PermissionDeniedError):
        server.create_client(default_headers=header).models.list()


def test_an_invalid_api_key_is_rejected(server):
    with pytest.raises(openai.AuthenticationError):
        server.create_client("invalid").models.list()


def test_only_the_languages_of_the_artifact_are_advertised(server):
    (model,) = server.client.models.list()
    assert (model.id, model.languages) == (ARTIFACT.name, ["en"])
    (program,) = Info.from_event(server.exchange_events(Describe())).asr
    assert program.models[0].languages == ["en"]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"file": b"text, not audio"}, "cannot be read as audio"),
        ({"file": b"text, not audio", "stream": True}, "cannot be read as audio"),
        ({"file": b""}, "is empty"),
        ({"language": "xx"}, "lacks the language"),
        ({"temperature": 7}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
    ],
)
def test_an_invalid_request_gets_status_400_with_its_cause(server, fields, expected_message):
    valid_fields = {"file": encode_wav(np.zeros(1600))}
    with pytest.raises(openai.BadRequestError, match=expected_message):
        server.transcribe(**(valid_fields | fields))


def test_an_upload_above_the_size_limit_gets_status_413(server):
    with pytest.raises(openai.APIStatusError, match="limit of 30 MB") as exception_info:
        server.transcribe(bytes(31_000_000))  # more than the socket buffers hold
    assert exception_info.value.status_code == 413


def test_audio_above_the_duration_limit_is_rejected(server):
    with pytest.raises(openai.APIStatusError, match="limit of 60 s") as exception_info:
        server.transcribe(encode_with_soundfile(np.zeros(64 * 8000), "FLAC", rate=8000))
    assert exception_info.value.status_code == 413
    four_second_chunk = AudioChunk(rate=8000, width=2, channels=1, audio=bytes(4 * 8000 * 2))
    event = server.exchange_events(*[four_second_chunk] * 16, AudioStop())
    assert event.data["code"] == "audio_too_long"


def test_wyoming_returns_an_empty_transcript_without_audio_chunks(server):
    event = server.exchange_events(AudioStart(rate=16000, width=2, channels=1), AudioStop())
    assert Transcript.from_event(event).text == ""


def test_wyoming_rejects_an_unsupported_language(server):
    event = server.exchange_events(Transcribe(language="xx"), *AUDIO_EVENTS)
    assert event.type == "error"
    assert "lacks the language" in event.data["text"]


@pytest.mark.parametrize(
    "line",
    [
        b"[1]",
        b"{}",
        b'{"type": "audio-chunk", "payload_length": 9999999999}',
        b'{"type": "audio-start"}',
    ],
)
def test_a_malformed_wyoming_event_gets_an_error_event(server, line):
    assert receive_event(server.connect(server.wyoming_port, line + b"\n")).type == "error"
