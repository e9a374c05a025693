"""Soak-test a loopback server on both protocols: incorrect responses, latency and memory.

One request in ten is cancelled by its client after a random delay of up to 0.3 s.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import click
import psutil
from wyoming.audio import AudioChunk, AudioStop
from wyoming.client import AsyncTcpClient

from benchmarks.command import run_benchmark
from benchmarks.server_process import LOOPBACK_HOST, RunningServer, start_server
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.profiling import LatencySummary

_THREAD_COUNT = 2
_MAX_CLIP_COUNT = 40
_MEMORY_SAMPLE_COUNT = 5
_CANCELLED_FRACTION = 0.1
_MAX_CANCELLATION_DELAY_SECONDS = 0.3
_IDLE_SECONDS = 5


@dataclass(frozen=True)
class _Request:
    audio: bytes
    expected_text: str


@dataclass(frozen=True)
class _Response:
    is_correct: bool
    latency_seconds: float


@click.command(help=__doc__)
@click.argument("artifact", type=Path)
@click.argument("speech", type=Path)
@click.option("--clients", "client_count", default=8, show_default=True)
@click.option("--seconds", "duration_seconds", default=300, show_default=True)
def main(artifact: Path, speech: Path, client_count: int, duration_seconds: int) -> None:
    transcriber = Transcriber(artifact, _THREAD_COUNT)
    clips = read_corpora([speech])
    file_requests, pcm_requests = [], []
    for clip in random.Random(0).sample(clips, min(_MAX_CLIP_COUNT, len(clips))):
        file_text = transcriber.transcribe(clip.audio).text
        file_requests.append(_Request(clip.audio.read_bytes(), file_text))
        pcm = (read_audio(clip.audio).clip(-1, 1) * 32767).astype("<i2")
        pcm_requests.append(_Request(pcm.tobytes(), transcriber.transcribe(pcm).text))
    with start_server(artifact, f"--threads={_THREAD_COUNT}") as server:
        test = _run_soak_test(server, file_requests, pcm_requests, client_count, duration_seconds)
        click.echo(format_table(asyncio.run(test)))


async def _run_soak_test(
    server: RunningServer,
    file_requests: Sequence[_Request],
    pcm_requests: Sequence[_Request],
    client_count: int,
    duration_seconds: int,
) -> list[list[str]]:
    """Run half of the clients on HTTP and half on Wyoming, and return the rows of the report."""
    http_client = server.create_async_client()

    async def send_http(audio: bytes) -> str:
        return (await http_client.audio.transcriptions.create(model="whisper-1", file=audio)).text

    async def send_wyoming(audio: bytes) -> str:
        async with AsyncTcpClient(LOOPBACK_HOST, server.wyoming_port) as client:
            chunk = AudioChunk(rate=SAMPLE_RATE, width=2, channels=1, audio=audio)
            await client.write_event(chunk.event())
            await client.write_event(AudioStop().event())
            event = await client.read_event()
            if event is None:
                raise ConnectionError("the server closed a Wyoming connection without a response")
            return event.data["text"]

    deadline = perf_counter() + duration_seconds
    clients = []
    for index in range(client_count):
        send, requests = (send_wyoming, pcm_requests) if index % 2 else (send_http, file_requests)
        clients.append(asyncio.create_task(_run_client(send, requests, deadline, seed=index)))
    process = psutil.Process(server.pid)
    memory_megabytes = []
    for _ in range(_MEMORY_SAMPLE_COUNT):
        await asyncio.sleep(duration_seconds / _MEMORY_SAMPLE_COUNT)
        memory_megabytes.append(process.memory_info().rss / 1e6)
    responses: list[_Response] = []
    for client in clients:
        responses += await client
    process.cpu_percent()  # starts the interval that the next call reports
    await asyncio.sleep(_IDLE_SECONDS)
    idle_cpu_percent = process.cpu_percent()

    incorrect_count = sum(not response.is_correct for response in responses)
    latency = LatencySummary.from_seconds([response.latency_seconds for response in responses])
    return [
        ["responses: total, incorrect", f"{len(responses)}, {incorrect_count}"],
        ["latency: mean, p95", f"{latency.mean:.0f} ms, {latency.p95:.0f} ms"],
        ["RSS at equal intervals (MB)", ", ".join(f"{value:.0f}" for value in memory_megabytes)],
        ["idle CPU usage", f"{idle_cpu_percent:.1f}%"],
    ]


async def _run_client(
    send: Callable[[bytes], Awaitable[str]],
    requests: Sequence[_Request],
    deadline: float,
    seed: int,
) -> list[_Response]:
    """Send random `requests` until `deadline`, a `perf_counter` time."""
    rng = random.Random(seed)
    responses = []
    while (start_time := perf_counter()) < deadline:
        request = rng.choice(requests)
        timeout_seconds = None
        if rng.random() < _CANCELLED_FRACTION:
            timeout_seconds = rng.uniform(0, _MAX_CANCELLATION_DELAY_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                text = await send(request.audio)
            responses.append(_Response(text == request.expected_text, perf_counter() - start_time))
    return responses


if __name__ == "__main__":
    run_benchmark(main)
