"""The fields, errors and log lines of both protocols, with scripted decoding."""

import errno
import gc
import socket
import threading
import time
from http.client import HTTPConnection

import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionTextDoneEvent
from wyoming.asr import Transcribe
from wyoming.audio import AudioStop

from phoneprune_runtime import InputError
from phoneprune_runtime.serving import wyoming_api
from tests.runtime.serving_support import (
    AUDIO_EVENTS,
    TIMEOUT_SECONDS,
    create_segment,
    emit_greeting,
    encode_headers,
    encode_upload,
    encode_wav,
    read_response,
    receive_event,
    run_scripted_server,
    wait_until,
)


@pytest.fixture
def server():
    with run_scripted_server({"language": ("en",), "hotwords": ("Xu",)}) as server:
        yield server


@pytest.fixture
def frequent_probes(monkeypatch):
    monkeypatch.setattr(wyoming_api, "_PROBE_INTERVAL_SECONDS", 0)


@pytest.fixture
def frozen_heap():
    """Exempt existing objects from the server's `gc.collect`, which is slow with torch loaded."""
    gc.freeze()
    yield
    gc.unfreeze()


def emit_two_languages(_):
    yield [create_segment(" Hi."), create_segment(" 네", "ko")]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("en",)),
        ({"language": "auto"}, ["auto"]),
        ({"languages": ["en-US", "English"]}, ["en-US", "English"]),
    ],
)
def test_request_languages_override_the_default(server, fields, expected):
    server.transcribe(**fields)
    assert server.request_options[0]["language"] == expected


def test_json_has_languages_and_logprobs(server):
    server.script = emit_two_languages
    response = Transcription.model_validate(server.transcribe(include=["logprobs"]).to_dict())
    assert [language.code for language in response.languages] == ["en", "ko"]
    assert (
        bytes(int(byte) for item in response.logprobs for byte in item.bytes) == " Hi. 네".encode()
    )
    assert (response.logprobs[1].token, response.logprobs[1].logprob) == ("H", -0.25)
    assert server.transcribe().to_dict().keys() == {"text", "languages", "usage"}


def test_verbose_stream_has_logprobs_and_segments(server):
    server.script = emit_two_languages
    *deltas, done_event = server.transcribe(
        stream=True, response_format="verbose_json", include=["logprobs"]
    )
    done_event = TranscriptionTextDoneEvent.model_validate(done_event.to_dict())
    assert [event.delta for event in deltas] == ["Hi.", " 네"]
    streamed_bytes = [item.bytes for event in deltas for item in event.logprobs]
    assert (
        streamed_bytes == [item.bytes for item in done_event.logprobs] and len(streamed_bytes) == 8
    )
    assert [(item["language"], item["language_probability"]) for item in done_event.segments] == [
        ("en", 0.75),
        ("ko", 0.75),
    ]


def test_translation_reports_its_output_language(server, monkeypatch):
    monkeypatch.setattr("phoneprune_runtime.transcriber.require_task", lambda *_: None)
    server.script = emit_two_languages
    create = server.client.audio.translations.create
    response = create(model="-", file=b"audio", response_format="verbose_json")
    assert response.language == "english"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"stream": True, "response_format": "srt"}, "stream needs"),
        ({"stream": True, "response_format": "vtt"}, "stream needs"),
        ({"include": ["logprobs"], "response_format": "text"}, "logprobs need"),
        ({"include": ["speakers"]}, r"include must be one of \[logprobs\]"),
        ({"language": "en", "languages": ["en"]}, "not both"),
        ({"languages": ["en", "de"]}, "lacks the language 'de'"),
    ],
)
def test_unsupported_fields_are_rejected(server, fields, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message):
        server.transcribe(**fields)


def test_warnings_reach_the_client_and_the_log(server, caplog):
    def emit_warning(transcription):
        transcription.warnings.append("2 s lost at 0:04")
        yield []

    server.script = emit_warning
    responses = [server.transcribe(response_format=name) for name in ("json", "verbose_json")]
    for response in [*responses, *server.transcribe(stream=True)]:
        assert (response.text, response.warnings) == ("", ["2 s lost at 0:04"])
    assert receive_event(server.send_events(*AUDIO_EVENTS)).data["text"] == ""
    assert caplog.text.count("warning: 2 s lost at 0:04") == 4


def wrap_in_input_error(cause):
    error = InputError("the audio cannot be read")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (KeyError("private"), 500, "internal_error"),
        (ImportError("private"), 500, "internal_error"),
        (MemoryError(), 503, "out_of_memory"),
        (wrap_in_input_error(MemoryError()), 503, "out_of_memory"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), 503, "out_of_memory"),
        (RuntimeError("can't start new thread"), 503, "out_of_memory"),
        (ImportError("a.so: failed to map segment from shared object"), 503, "out_of_memory"),
        (OSError(errno.ENOSPC, "No space left on device"), 503, "storage_unavailable"),
    ],
)
@pytest.mark.usefixtures("frozen_heap")
def test_failures_use_the_error_format_of_each_protocol(server, caplog, error, status, code):
    def fail_after_one_segment(_):
        yield [create_segment(" Hi.")]
        raise error

    server.script = fail_after_one_segment
    actual_status, body = server.post_audio()
    assert (actual_status, body["error"]["code"]) == (status, code)
    assert body["error"]["type"] == "server_error" and "private" not in body["error"]["message"]
    events = server.transcribe(stream=True)
    assert next(events).delta == "Hi."
    with pytest.raises(openai.APIError) as exception_info:
        next(events)
    assert exception_info.value.code == code
    event = receive_event(server.send_events(*AUDIO_EVENTS))
    assert (event.type, event.data["code"]) == ("error", code)
    assert [f" {status} {code}: " in message for message in caplog.messages] == [True] * 3
    assert "Hi." not in caplog.text and "Traceback" not in caplog.text
    server.script = emit_greeting
    assert server.post_audio()[0] == 200


TRUNCATED_FORM = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\naudio'
MALFORMED_REQUESTS = {
    "request line": b"\x16\x03\x01 not HTTP\r\n\r\n",
    "header": b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization : Bearer sk-secret\r\n\r\n",
    "content length": encode_headers("-1"),
    "chunk": encode_headers(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    + b"z\r\n",
    "no boundary": encode_headers(0, "multipart/form-data"),
    "not a form": encode_headers(2, "application/json") + b"{}",
    "part header": encode_headers(12) + b"--b\r\n\x00\r\n\r\n..",
    "truncated form": encode_headers(len(TRUNCATED_FORM)) + TRUNCATED_FORM,
    "large field": encode_upload(b"audio", prompt="a" * 2_000_000),
    "control characters": encode_upload(b"audio", language="\n\x1b[2J" * 999),
}


@pytest.mark.parametrize("name", MALFORMED_REQUESTS)
def test_malformed_http_gets_a_json_error_and_one_log_line(server, caplog, name):
    client = server.connect(server.http_port, MALFORMED_REQUESTS[name])
    status, body = read_response(client)
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    (line,) = [item.message for item in caplog.records if item.name.startswith("phoneprune")]
    assert line.startswith(f"127.0.0.1:{client.getsockname()[1]} 400 invalid_request: ")
    assert line.isprintable() and len(line) < 600 and "sk-secret" not in line


def test_log_is_rate_limited_for_each_code(caplog):
    with run_scripted_server() as server:
        for _ in range(150):
            with server.connect(server.wyoming_port, b"not JSON\n") as client:
                assert receive_event(client).data["code"] == "invalid_request"
        assert read_response(server.connect(server.http_port, encode_headers(10**12)))[0] == 413
    logged_count = caplog.text.count("400 invalid_request")
    summaries = [message for message in caplog.messages if "suppressed" in message]
    assert 100 <= logged_count < 150 and "413 upload_too_large" in caplog.text
    assert sum(int(message.split()[-2]) for message in summaries) == 150 - logged_count


def test_http_keep_alive_chunked_upload_and_head(server):
    connection = HTTPConnection("127.0.0.1", server.http_port, TIMEOUT_SECONDS)
    connection.connect()
    original_socket = server.exit_stack.enter_context(connection.sock)
    for language, status in (("en", 200), ("de", 400), ("en", 200)):
        body = encode_upload(b"audio", language=language).partition(b"\r\n\r\n")[2]
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        connection.request("POST", "/v1/audio/transcriptions", iter([body[:9], body[9:]]), headers)
        with connection.getresponse() as response:
            assert response.status == status and response.read()
    assert connection.sock is original_socket
    connection.request("HEAD", "/v1/models")
    assert connection.getresponse().status == 404


def test_expect_100_continue_is_answered(server):
    headers, _, body = encode_upload(b"audio").partition(b"\r\n\r\n")
    client = server.connect(server.http_port, headers + b"\r\nExpect: 100-continue\r\n\r\n")
    assert client.recv(999) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(body)
    assert read_response(client)[0] == 200


def test_wyoming_names_and_terms_become_hotwords(server, caplog):
    request = Transcribe(transcript_names=["Ng", "Xu"], transcript_terms=["dim"])
    assert receive_event(server.send_events(request, *AUDIO_EVENTS)).data["text"] == "Hi."
    assert list(server.request_options[0]["hotwords"]) == ["Xu", "Ng", "dim"] and not caplog.text
    names = ["far too long for this model", *(f"lamp{index}" for index in range(5000))]
    request = Transcribe(transcript_names=names, transcript_terms=["brighten"])
    assert receive_event(server.send_events(request, *AUDIO_EVENTS)).data["text"] == "Hi."
    assert list(server.request_options[1]["hotwords"]) == ["Xu", "lamp0", "lamp1"]
    assert "only 3 of 5003 hotwords fit" in caplog.text


def test_wyoming_audio_stop_alone_gets_an_empty_transcript(server):
    client = server.send_events(Transcribe(), AudioStop(), *AUDIO_EVENTS)
    assert [receive_event(client).data["text"] for _ in range(2)] == ["", "Hi."]


@pytest.mark.usefixtures("frequent_probes")
def test_wyoming_half_close_gets_its_transcript(server):
    released = threading.Event()

    def emit_after_release(_):
        released.wait(TIMEOUT_SECONDS)
        yield [create_segment(" Hi.")]

    server.script = emit_after_release
    client = server.send_events(*AUDIO_EVENTS)
    client.shutdown(socket.SHUT_WR)
    wait_until(lambda: client.recv(2, socket.MSG_PEEK) == b"  ")  # two probes
    released.set()
    assert receive_event(client).data["text"] == "Hi."


@pytest.mark.usefixtures("frequent_probes")
@pytest.mark.parametrize("protocol", ["http", "wyoming", "wyoming half-close"])
def test_disconnection_cancels_the_transcription_and_frees_its_queue_slot(protocol):
    started, cancelled = threading.Event(), threading.Event()

    def generate_endless_steps(real_steps):
        try:
            yield next(real_steps)  # leaves the decoder suspended, with the upload open
            started.set()
            while True:
                time.sleep(0.01)  # the duration of a step
                yield []
        finally:
            real_steps.close()
            cancelled.set()

    with run_scripted_server(max_queued_requests=1) as server:
        server.script = lambda transcription: generate_endless_steps(transcription.steps)
        if protocol == "http":
            client = server.connect(server.http_port, encode_upload(encode_wav(np.zeros(160_000))))
        else:
            client = server.send_events(*AUDIO_EVENTS)
        wait_until(started.is_set)
        server.script = emit_greeting
        if protocol == "wyoming half-close":
            client.shutdown(socket.SHUT_WR)
            assert client.recv(1) == b" "
        with pytest.raises(openai.RateLimitError):
            server.transcribe()
        client.close()
        assert cancelled.wait(TIMEOUT_SECONDS)
        assert server.post_audio()[0] == 200
