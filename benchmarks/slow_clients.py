"""Measure a request's latency during slow uploads and idle connections, on a loopback server.

Each slow upload sends 10 bytes per second. The load is recreated for each round, so it never
reaches the server's timeouts, and loaded rounds alternate with unloaded ones.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import click
import psutil

from benchmarks.command import run_benchmark
from benchmarks.server_process import LOOPBACK_HOST, RunningServer, start_server
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.bundled_data import read_sample_clips

_REQUESTS_PER_ROUND = 5
_TIMEOUT_SECONDS = 20
# Each is the start of a request that announces 100,000 more bytes.
_HTTP_PREFIX = (
    b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
)
_WYOMING_PREFIX = (
    b'{"type": "audio-chunk", "data": {"rate": 16000, "width": 2, "channels": 1}, '
    b'"payload_length": 100000}\n'
)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("artifact", type=Path)
@click.option("--uploads", "upload_count", type=click.IntRange(0, 256), default=16)
@click.option("--idle", "idle_count", type=click.IntRange(0, 5000), default=1000)
@click.option("--rounds", "round_count", type=click.IntRange(1, 20), default=3)
@click.option(
    "--descriptors",
    "max_descriptors",
    type=click.IntRange(64),
    help="The server's limit on open file descriptors.",
)
def main(
    artifact: Path,
    upload_count: int,
    idle_count: int,
    round_count: int,
    max_descriptors: int | None,
) -> None:
    _, hard_limit = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (hard_limit, hard_limit))
    rows = [["loaded port", "unloaded p50 ms", "loaded p50 ms", "ratio", "loaded max ms"]]
    with start_server(artifact, "--language=en", "--threads=2") as server:
        if max_descriptors:
            limits = (max_descriptors, max_descriptors)
            psutil.Process(server.pid).rlimit(psutil.RLIMIT_NOFILE, limits)
        _measure_latencies_ms(server)  # warm-up
        for protocol, port, prefix in [
            ("HTTP", server.http_port, _HTTP_PREFIX),
            ("Wyoming", server.wyoming_port, _WYOMING_PREFIX),
        ]:
            unloaded_ms, loaded_ms = [], []
            for _ in range(round_count):
                unloaded_ms += _measure_latencies_ms(server)
                with _apply_load(port, prefix, upload_count, idle_count):
                    loaded_ms += _measure_latencies_ms(server)
                sleep(1)  # for the server to close the load's connections
            rows.append(
                [
                    protocol,
                    f"{median(unloaded_ms):.0f}",
                    f"{median(loaded_ms):.0f}",
                    f"{median(loaded_ms) / median(unloaded_ms):.2f}",
                    f"{max(loaded_ms):.0f}",
                ]
            )
    click.echo(format_table(rows))


def _measure_latencies_ms(server: RunningServer) -> list[float]:
    """Time HTTP requests, each on a new connection. A rejected request raises an exception."""
    audio = read_sample_clips()[0].audio.read_bytes()
    latencies_ms = []
    for _ in range(_REQUESTS_PER_ROUND):
        with server.create_client(_TIMEOUT_SECONDS) as client:
            transcriptions = client.audio.transcriptions
            start_time = perf_counter()
            transcriptions.create(model="whisper-1", file=audio)
            latencies_ms.append(1000 * (perf_counter() - start_time))
    return latencies_ms


@contextmanager
def _apply_load(port: int, prefix: bytes, upload_count: int, idle_count: int) -> Iterator[None]:
    with ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection((LOOPBACK_HOST, port), _TIMEOUT_SECONDS))
            for _ in range(upload_count + idle_count)
        ]
        stop_event = threading.Event()

        def send_slowly() -> None:
            data = prefix
            while not stop_event.is_set():
                for client in clients[idle_count:]:
                    with suppress(OSError):  # the server has evicted it
                        client.sendall(data)
                data = b"\0"
                sleep(0.1)

        sender = threading.Thread(target=send_slowly)
        sender.start()
        stack.callback(sender.join)
        stack.callback(stop_event.set)
        yield


if __name__ == "__main__":
    run_benchmark(main)
