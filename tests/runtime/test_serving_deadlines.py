"""Slow and idle clients: deadlines, eviction, queue slots and the shutdown grace period."""

import select
import socket
import threading

import pytest
from wyoming.audio import AudioStop

from phoneprune_runtime.serving import server as server_module
from tests.runtime.serving_support import (
    AUDIO_EVENTS,
    TIMEOUT_SECONDS,
    create_segment,
    encode_upload,
    read_response,
    receive_event,
    run_scripted_server,
    wait_until,
)

CHUNK_HEADER = (
    b'{"type": "audio-chunk", "data": {"rate": 16000, "width": 2, "channels": 1}, '
    b'"payload_length": 9000}\n'
)
AUDIO_STOP_EVENT = b'{"type": "audio-stop"}\n'
NO_TIMEOUT = {"idle_timeout_seconds": 600}


def is_readable(client):
    poller = select.poll()
    poller.register(client, select.POLLIN)
    return bool(poller.poll(0))


def read_error_code(server, client):
    if client.getpeername()[1] == server.http_port:
        return read_response(client)[1]["error"]["code"]
    return receive_event(client).data["code"]


def test_incomplete_requests_hold_no_queue_slot():
    with run_scripted_server(max_queued_requests=1, **NO_TIMEOUT) as server:
        upload = encode_upload(bytes(9000))
        http_clients = [server.connect(server.http_port, upload[:999]) for _ in range(16)]
        wyoming_clients = [server.send_events(*AUDIO_EVENTS[:-1]) for _ in range(16)]
        wait_until(lambda: len(server.request_options) == 16)
        assert server.post_audio()[0] == 200
        http_clients[0].sendall(upload[999:])
        assert read_response(http_clients[0])[0] == 200
        wyoming_clients[0].sendall(AUDIO_STOP_EVENT)
        assert receive_event(wyoming_clients[0]).data["text"] == "Hi."


def test_complete_requests_fill_the_queue_and_are_never_evicted():
    started, released = threading.Event(), threading.Event()

    def wait_for_release(_):
        started.set()
        released.wait(TIMEOUT_SECONDS)
        yield []

    with run_scripted_server(max_queued_requests=1, max_connections=4, **NO_TIMEOUT) as server:
        server.script = wait_for_release
        queued_client = server.connect(server.http_port, encode_upload(b"audio"))
        wait_until(started.is_set)
        for _ in range(20):
            server.connect(server.http_port)
        status, body = server.post_audio()
        assert (status, body["error"]["code"]) == (429, "queue_full")
        assert receive_event(server.send_events(*AUDIO_EVENTS)).data["code"] == "queue_full"
        released.set()
        assert read_response(queued_client)[0] == 200


def test_idle_connections_are_closed():
    with run_scripted_server() as server:
        clients = server.connect(server.http_port), server.connect(server.wyoming_port)
        server.advance_clock_until(lambda: all(map(is_readable, clients)))
        http_client, wyoming_client = clients
        assert http_client.recv(1) == b""
        assert read_error_code(server, wyoming_client) == "timeout"
        assert wyoming_client.recv(1) == b""


@pytest.mark.parametrize("stage", ["headers", "body", "event header", "payload"])
def test_transfer_below_the_minimum_rate_times_out(caplog, stage):
    with run_scripted_server() as server:
        port, prefix = {
            "headers": (server.http_port, b"POST / HTTP/1.1\r\nHost: "),
            "body": (server.http_port, encode_upload(bytes(9000))[:300]),
            "event header": (server.wyoming_port, b'{"type": "'),
            "payload": (server.wyoming_port, CHUNK_HEADER),
        }[stage]
        client = server.connect(port, prefix)
        for _ in range(20):  # 100 s, without a pause as long as the idle timeout
            if is_readable(client):
                break
            client.sendall(b"a")
            server.advance_clock(5)
        assert is_readable(client)
        assert read_error_code(server, client) == "timeout"
    assert caplog.text.count("408 timeout") == 1


def test_transfer_above_the_minimum_rate_continues_past_the_idle_timeout():
    upload = encode_upload(bytes(60_000))
    with run_scripted_server() as server:
        http_client = server.connect(server.http_port)
        wyoming_client = server.connect(server.wyoming_port)
        for start in range(0, len(upload), 1000):  # twice the minimum rate, for twice the timeout
            server.advance_clock(1)
            http_client.sendall(upload[start : start + 1000])
            wyoming_client.sendall(CHUNK_HEADER + bytes(9000))
        wyoming_client.sendall(AUDIO_STOP_EVENT)
        assert read_response(http_client)[0] == 200
        assert receive_event(wyoming_client).data["text"] == "Hi."


@pytest.mark.parametrize("stream", [False, True])
def test_unread_response_holds_no_queue_slot_and_times_out(caplog, stream):
    finished = threading.Event()

    def emit_large_response(_):
        yield [create_segment("a" * 10_000)] * 1000  # more than the socket buffers hold
        finished.set()

    with run_scripted_server(max_queued_requests=1) as server, socket.socket() as client:
        default_script, server.script = server.script, emit_large_response
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", server.http_port))
        client.sendall(encode_upload(b"audio", stream=stream))
        wait_until(finished.is_set)
        server.script = default_script
        wait_until(lambda: server.post_audio()[0] == 200)
        assert "408 timeout" not in caplog.text
        expected_line = "408 timeout: the client did not read its response"
        server.advance_clock_until(lambda: expected_line in caplog.text)


def test_idle_connections_are_evicted_before_an_active_stream():
    with run_scripted_server(max_connections=8, min_bytes_per_second=1, **NO_TIMEOUT) as server:
        stream = server.send_events(*AUDIO_EVENTS[:-1])
        wait_until(lambda: server.request_options)
        idle_clients = [server.connect(server.wyoming_port) for _ in range(40)]
        assert [read_error_code(server, client) for client in idle_clients[:33]] == [
            "overloaded"
        ] * 33
        assert not any(map(is_readable, idle_clients[33:]))
        stream.sendall(AUDIO_STOP_EVENT)
        assert receive_event(stream).data["text"] == "Hi."
        assert receive_event(server.send_events(AudioStop())).type == "transcript"


@pytest.mark.parametrize("limit", [{"max_uploads": 2}, {"max_upload_bytes": 230_000}])
def test_stalled_upload_is_evicted_for_a_new_one(caplog, limit):
    upload = encode_upload(bytes(220_000))
    with run_scripted_server(max_queued_requests=1, **limit, **NO_TIMEOUT) as server:
        stalled_clients = [server.connect(server.http_port, upload[:-9]) for _ in range(3)]
        wait_until(lambda: "429 queue_full" in caplog.text)
        assert server.post_audio(bytes(220_000))[0] == 200
        wait_until(lambda: sum(map(is_readable, stalled_clients)) == 2)
    assert caplog.text.count("429 queue_full") == 2


def test_stalled_request_is_interrupted_after_the_shutdown_grace_period(monkeypatch):
    monkeypatch.setattr(server_module, "_SHUTDOWN_GRACE_SECONDS", 0.1)
    with run_scripted_server(**NO_TIMEOUT) as server:
        stalled_client = server.connect(server.http_port, encode_upload(b"audio")[:-9])
        assert server.post_audio()[0] == 200  # the earlier connection has been read by now
        server.stop()
        status, body = read_response(stalled_client)
        assert (status, body["error"]["code"]) == (503, "shutting_down")
