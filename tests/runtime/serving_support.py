"""Servers in a thread or a subprocess, and clients for both protocols."""

import asyncio
import copy
import json
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from http.client import HTTPResponse
from pathlib import Path

import openai
import psutil
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.event import read_event, write_event

from phoneprune_runtime import Transcriber
from phoneprune_runtime.decoding.segments import Segment, Word
from phoneprune_runtime.serving.limits import Limits
from phoneprune_runtime.serving.server import run_server
from phoneprune_runtime.serving.service import Service
from tests.runtime.audio_files import encode_with_soundfile

ARTIFACT = Path(__file__).parents[1] / "compatibility" / "format1" / "artifact"  # random weights
TIMEOUT_SECONDS = 30
AUDIO_EVENTS = [AudioStart(16000, 2, 1), AudioChunk(16000, 2, 1, bytes(3200)), AudioStop()]
_COMMAND = [sys.executable, "-c", "from phoneprune_edge.cli import main; main()"]


def create_segment(text, language="en"):
    """Return a segment for `ARTIFACT`, whose tokens are single bytes."""
    tokens = list(text.encode())
    words = [Word(0, 1, text, 0.5)]
    return Segment(0, 1, text, 0.5, words, tokens, 0, 0, language, 0.75, [-0.25] * len(tokens))


def emit_greeting(_):
    yield [create_segment(" Hi.")]


class Server:
    """The ports of a running server. `exit_stack` closes the clients that its methods open."""

    def __init__(self):
        self.http_port = self.wyoming_port = None
        self.exit_stack = ExitStack()

    @cached_property
    def client(self):
        return self.create_client()

    def create_client(self, api_key="unused", **options):
        """Return OpenAI's client. Plain HTTP needs no CA bundle, which is slow to load."""
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.http_port}/v1",
            api_key=api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=False, trust_env=False),
            **options,
        )
        return self.exit_stack.enter_context(client)

    def transcribe(self, file=b"audio", **fields):
        return self.client.audio.transcriptions.create(model="whisper-1", file=file, **fields)

    def connect(self, port, data=b""):
        """Return a raw socket that has sent `data`."""
        client = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
        self.exit_stack.enter_context(client).sendall(data)
        return client

    def post_audio(self, audio=b"audio"):
        """Return the status and the JSON body of a transcription request."""
        with self.connect(self.http_port, encode_upload(audio)) as client:
            return read_response(client)

    def send_events(self, *messages):
        """Return a raw socket that has sent these Wyoming messages."""
        client = self.connect(self.wyoming_port)
        with client.makefile("wb") as writer:
            for message in messages:
                write_event(message.event(), writer)
        return client

    def exchange_events(self, *messages):
        """Send these messages with Wyoming's own client, and return the first response event."""

        async def run_client():
            async with AsyncTcpClient("127.0.0.1", self.wyoming_port) as client:
                for message in messages:
                    await client.write_event(message.event())
                return await asyncio.wait_for(client.read_event(), 2 * TIMEOUT_SECONDS)

        return asyncio.run(run_client())


class ScriptedServer(Server):
    """A server in this process, where `script(transcription)` yields each step's segments."""

    def __init__(self):
        super().__init__()
        self.script = emit_greeting
        self.request_options = []
        self.main_task = None
        self._clock_offset_seconds = 0
        self._is_stopped = False

    def advance_clock(self, seconds):
        """Move the event loop's clock forward, and let the loop handle what is due."""

        async def advance():
            loop = asyncio.get_running_loop()
            self._clock_offset_seconds += seconds
            loop.time = lambda: time.monotonic() + self._clock_offset_seconds
            for _ in range(10):  # a timeout or a read takes several loop iterations
                await asyncio.sleep(0)

        loop = self.main_task.get_loop()
        asyncio.run_coroutine_threadsafe(advance(), loop).result(TIMEOUT_SECONDS)

    def advance_clock_until(self, condition):
        """Skip one idle timeout at a time, since a transfer may not have started yet."""

        def advance_and_check():
            self.advance_clock(Limits.idle_timeout_seconds)
            return condition()

        wait_until(advance_and_check)

    def stop(self):
        """Start the graceful shutdown, as a signal would."""
        if not self._is_stopped:
            self._is_stopped = True
            self.main_task.get_loop().call_soon_threadsafe(self.main_task.cancel)


@cache
def _load_transcriber():
    return Transcriber(ARTIFACT, 1)


def _parse_ports(text):
    return [int(port) for port in re.findall(r"://127\.0\.0\.1:(\d+)", text)]


@contextmanager
def run_scripted_server(defaults=None, **limits):
    """Run a `ScriptedServer` in a thread, with these fields of `Limits`."""
    server = ScriptedServer()
    transcriber = copy.copy(_load_transcriber())
    service = Service(transcriber, "tiny", Limits(**limits), **(defaults or {}))
    create_transcription = transcriber.stream

    def create_scripted_transcription(audio, **options):
        server.request_options.append(options)
        transcription = create_transcription(audio, **options)
        transcription.steps = server.script(transcription)
        return transcription

    transcriber.stream = create_scripted_transcription
    ports, main_task_future = [], Future()

    def record_port(description):
        ports.extend(_parse_ports(description))
        if len(ports) == 2:
            main_task_future.set_result(asyncio.current_task())

    def run_until_cancelled():
        with suppress(asyncio.CancelledError):
            run_server(
                service, host="127.0.0.1", http_port=0, wyoming_port=0, on_listening=record_port
            )

    thread = threading.Thread(target=run_until_cancelled, daemon=True)
    thread.start()
    server.main_task = main_task_future.result(TIMEOUT_SECONDS)
    server.http_port, server.wyoming_port = ports
    try:
        with server.exit_stack:
            yield server
    finally:
        server.stop()
        thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


@contextmanager
def run_server_process(artifact, log_path, *options):
    """Run the `serve` command and yield a `Server` and its process. It must exit cleanly."""
    command = [*_COMMAND, "serve", artifact, "--port=0", "--wyoming=0", *options]
    with log_path.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as process:
        try:
            wait_until(lambda: log_path.read_text().count("\n") >= 2 or process.poll() is not None)
            assert process.poll() is None, log_path.read_text()
            server = Server()
            server.http_port, server.wyoming_port = _parse_ports(log_path.read_text())
            with server.exit_stack:
                yield server, psutil.Process(process.pid)
        finally:
            process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert "Traceback" not in log_path.read_text()


def encode_wav(samples):
    return encode_with_soundfile(samples, "WAV")


def encode_headers(content_length, content_type="multipart/form-data; boundary=b"):
    """Return the request line and the headers of a transcription request."""
    return (
        "POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {content_length}\r\nContent-Type: {content_type}\r\n\r\n"
    ).encode()


def encode_upload(audio, **fields):
    """Return a complete transcription request."""
    disposition = "--b\r\nContent-Disposition: form-data; name="
    field_parts = [f'{disposition}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items()]
    file_header = f'{disposition}"file"; filename="a"\r\n\r\n'
    body = "".join([*field_parts, file_header]).encode() + audio + b"\r\n--b--\r\n"
    return encode_headers(len(body)) + body


def read_response(client):
    """Return the status and the JSON body of the next HTTP response."""
    with HTTPResponse(client) as response:
        response.begin()
        assert response.getheader("content-type") == "application/json"
        return response.status, json.loads(response.read())


def receive_event(client):
    return read_event(client.makefile("rb", buffering=0))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition is false after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)
