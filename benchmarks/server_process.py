"""Run `phoneprune-edge serve` as a child process on loopback ports."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai

CLI_EXECUTABLE = Path(sys.executable).with_name("phoneprune-edge")
LOOPBACK_HOST = "127.0.0.1"
_SHUTDOWN_TIMEOUT_SECONDS = 20
_API_KEY = "unused"  # the OpenAI client requires one


@dataclass(frozen=True)
class RunningServer:
    pid: int
    http_port: int
    wyoming_port: int

    @property
    def base_url(self) -> str:
        return f"http://{LOOPBACK_HOST}:{self.http_port}/v1"

    def create_client(self, timeout_seconds: float | None) -> openai.OpenAI:
        return openai.OpenAI(
            base_url=self.base_url, api_key=_API_KEY, max_retries=0, timeout=timeout_seconds
        )

    def create_async_client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(base_url=self.base_url, api_key=_API_KEY, max_retries=0)


@contextmanager
def start_server(artifact: Path, *flags: str) -> Iterator[RunningServer]:
    """Yield a server that listens for the OpenAI API and for Wyoming, and stop it afterwards."""
    command = [str(CLI_EXECUTABLE), "serve", str(artifact), "--port=0", "--wyoming=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            http_port = _parse_port(process.stderr.readline())
            wyoming_port = _parse_port(process.stderr.readline())
            # Discard the log, which would otherwise fill the pipe.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield RunningServer(process.pid, http_port, wyoming_port)
        finally:
            process.terminate()
            try:
                process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
            finally:
                process.kill()  # no effect once it has exited


def _parse_port(log_line: str) -> int:
    match = re.search(r":(\d+)", log_line)
    if match is None:
        raise RuntimeError(f"expected the server's address, got {log_line!r}")
    return int(match[1])
