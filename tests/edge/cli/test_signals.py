import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from phoneprune_edge.cli.interruption import raise_on_interrupt
from phoneprune_edge.cli.live_transcription import transcribe_live
from phoneprune_runtime import Transcriber, Update
from tests.compatibility.outputs import FORMAT_1
from tests.edge.invocation import COMMAND, invoke_subprocess
from tests.runtime.audio_files import encode_signal
from tests.tiny_models import copy_directory

TIMEOUT_SECONDS = 60


@pytest.mark.parametrize(
    ("signal_number", "is_fifo"), [(signal.SIGINT, False), (signal.SIGTERM, True)]
)
def test_a_signal_ends_a_blocked_read(tmp_path, signal_number, is_fifo):
    os.mkfifo(fifo := tmp_path / "fifo")
    with ExitStack() as stack:
        process = subprocess.Popen(
            [*COMMAND, "transcribe", FORMAT_1 / "artifact", fifo if is_fifo else "-"],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        pipe = stack.enter_context(fifo.open("wb")) if is_fifo else process.stdin
        pipe.write(encode_signal("WAV")[:200_000])  # above a pipe's capacity: returns once read
        pipe.flush()
        process.send_signal(signal_number)
        assert process.wait(TIMEOUT_SECONDS) == 130
        assert process.stderr.read().strip() == b"error: interrupted"


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_build_keeps_the_earlier_artifact(
    tiny_checkpoint, corpus, tmp_path, signal_number
):
    earlier = copy_directory(FORMAT_1 / "artifact", tmp_path)
    command = [*COMMAND, "build", tiny_checkpoint, "-o", earlier, "--calibration", corpus]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("Checking graph parity" in line for line in process.stderr)
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    assert process.returncode != 0 and "Traceback" not in stderr
    assert Transcriber(earlier).manifest == Transcriber(FORMAT_1 / "artifact").manifest
    if signal_number == signal.SIGTERM:
        assert list(tmp_path.iterdir()) == [earlier]


def test_a_signal_during_a_finalizer_still_stops_the_command():
    script = """
import signal, time
from phoneprune_edge.cli import cli, main

class ProgressBar:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

@cli.command()
def work():
    try:
        ProgressBar()
        for _ in range(500):
            time.sleep(0.01)
    finally:
        time.sleep(0.3)
        print("cleaned up")

main()
"""
    result = invoke_subprocess("work", command=[sys.executable, "-c", script])
    assert (result.status, result.stdout) == (130, "cleaned up\n")
    assert result.stderr.strip() == "error: interrupted"


class FakeLiveStream:
    """Records its input, and calls `on_feed` and `on_finish` in the middle of each step."""

    def __init__(self, on_feed, on_finish=lambda: None):
        self.chunks, self._on_feed, self._on_finish = [], on_feed, on_finish

    def feed(self, chunk):
        if not self.chunks:
            self._on_feed()
        self.chunks.append(chunk)
        return []

    def finish(self):
        self._on_finish()
        time.sleep(0.25)  # outlasts the timer that repeats an interrupt
        return [Update([SimpleNamespace(text=" last words")], True, "en", ["speech at 1 s"])]


@pytest.fixture
def run_live(monkeypatch):
    """Yield a function that runs `transcribe_live` under the command's signal handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)

    def run(stream):
        with raise_on_interrupt():
            transcribe_live(SimpleNamespace(live=lambda **_: stream), [], "txt", 16_000, 1)

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def stdin_writer(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as reader, os.fdopen(write_descriptor, "wb", 0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        writer.write(b"first")
        yield writer


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_during_feed_loses_no_audio(run_live, stdin_writer, capsys, signal_number):
    def interrupt():
        stdin_writer.write(b"backlog")
        signal.raise_signal(signal_number)

    run_live(stream := FakeLiveStream(interrupt))
    assert stream.chunks == [b"first", b"backlog"]
    assert capsys.readouterr() == ("last words\n", "warning: speech at 1 s\n")


def test_a_second_interrupt_stops_at_once(run_live, stdin_writer, capsys):
    def interrupt():
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run_live(FakeLiveStream(interrupt, interrupt))
    assert capsys.readouterr().out == ""


def test_an_interrupt_drains_the_microphone(run_live, monkeypatch, capsys):
    callbacks = []

    @contextmanager
    def open_microphone(*_, callback, **__):
        callbacks.append(callback)
        callback(b"first")
        yield

    def interrupt():
        callbacks[0](b"backlog")
        signal.raise_signal(signal.SIGINT)

    sounddevice = SimpleNamespace(RawInputStream=open_microphone, PortAudioError=RuntimeError)
    monkeypatch.setitem(sys.modules, "sounddevice", sounddevice)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    run_live(stream := FakeLiveStream(interrupt))
    assert stream.chunks == [b"first", b"backlog"]
    assert capsys.readouterr().out == "last words\n"
