"""Measure each interface's latency by input duration, and that of OpenVINO GenAI int8 (Linux).

The inputs are consecutive segments of SPEECH, concatenated and repeated as needed. A `web` artifact
runs in the browser, and any other in Python, the server and the command line.
"""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import numpy as np
import soundfile

from benchmarks.command import run_benchmark
from benchmarks.harness import sample_clips
from benchmarks.peers import PEERS, prepare_peer
from benchmarks.server_process import CLI_EXECUTABLE, start_server
from phoneprune_edge.hosts.runner import HOST_RUNNERS, HostRunner, transcribe_in_host
from phoneprune_edge.hosts.subprocesses import run_command
from phoneprune_edge.hosts.worker import WARM_UP_SAMPLES, Job, JobResult
from phoneprune_edge.reporting.text import format_table
from phoneprune_runtime.artifact.manifest import read_manifest
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.profiling import LatencySummary

_PEER = PEERS["openvino-int8"]
_FEATURE_OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "detection": {"language": None},
    "beams": {"beam_size": 5},
    "prompt": {"prompt": "Chapter one. It was a fine morning, and nobody had yet come down. " * 5},
}
_MAX_AUDIO_SECONDS = 300  # for one table cell, unless a single input is longer


def _run_in_command(job: Job) -> None:
    """Time each `transcribe` process from its start to its exit."""
    command: list[str | Path] = [CLI_EXECUTABLE, "transcribe", job.model_directory]
    _time_files(job, lambda path: run_command(*command, path, *_build_flags(job)))


def _run_in_server(job: Job) -> None:
    with start_server(job.model_directory, *_build_flags(job)) as server:
        transcriptions = server.create_client(timeout_seconds=None).audio.transcriptions
        _time_files(job, lambda path: transcriptions.create(model="whisper-1", file=path))


def _build_flags(job: Job) -> list[str]:
    options = {"threads": job.thread_count, "language": job.clips[0].language}
    options.update(job.transcribe_options)
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]


def _time_files(job: Job, transcribe: Callable[[Path], object]) -> None:
    """Time `transcribe` on each clip as a FLAC file, and write the job's result."""
    path = job.result_path.with_name("clip.flac")

    def measure_latency(samples: np.ndarray) -> float:
        soundfile.write(path, samples, SAMPLE_RATE)
        start_time = perf_counter()
        transcribe(path)
        return perf_counter() - start_time

    audio = [np.fromfile(clip.path, np.float32) for clip in job.clips]
    measure_latency(audio[0][:WARM_UP_SAMPLES])
    latencies = [measure_latency(samples) for samples in audio]
    JobResult(texts=[], latencies_seconds=latencies, version="").write(job.result_path)


_INTERFACE_RUNNERS: dict[str, HostRunner] = {
    "peer": _PEER.run_job,
    "python": HOST_RUNNERS["python"],
    "server": _run_in_server,
    "command": _run_in_command,
    "browser": HOST_RUNNERS["chromium"],
}


def _is_supported(interface: str, feature: str, target: str) -> bool:
    if interface in ("peer", "browser") and feature != "plain":
        return False
    return (interface == "browser") == (target == "web")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("speech", type=Path)
@click.argument("artifacts", type=Path, nargs=-1, required=True)
@click.option(
    "--seconds",
    "durations_seconds",
    type=click.IntRange(1),
    multiple=True,
    default=(1, 10, 30, 3600),
)
@click.option("--threads", "thread_counts", type=click.IntRange(1), multiple=True, default=(1, 2))
@click.option(
    "--feature",
    "features",
    type=click.Choice(list(_FEATURE_OPTIONS)),
    multiple=True,
    default=["plain"],
)
@click.option(
    "--interface",
    "interfaces",
    type=click.Choice(list(_INTERFACE_RUNNERS)),
    multiple=True,
    default=list(_INTERFACE_RUNNERS),
)
@click.option("--runs", "max_run_count", type=click.IntRange(1), default=10)
def main(
    speech: Path,
    artifacts: tuple[Path, ...],
    durations_seconds: tuple[int, ...],
    thread_counts: tuple[int, ...],
    features: tuple[str, ...],
    interfaces: tuple[str, ...],
    max_run_count: int,
) -> None:
    clips = sample_clips(speech)
    samples = np.concatenate([read_audio(clip.audio) for clip in clips])
    rows = [["mean ms (p95)", "feature", "threads", "seconds", *interfaces]]
    conditions = product(artifacts, features, thread_counts, durations_seconds)
    for artifact, feature, thread_count, seconds in conditions:
        manifest = read_manifest(artifact)
        run_count = min(max_run_count, max(_MAX_AUDIO_SECONDS // seconds, 1))
        segments = np.resize(samples, (run_count, seconds * SAMPLE_RATE))
        row = [str(artifact), feature, str(thread_count), str(seconds)]
        for interface in interfaces:
            if not _is_supported(interface, feature, manifest.target):
                row.append("-")
                continue
            result = transcribe_in_host(
                _INTERFACE_RUNNERS[interface],
                prepare_peer(_PEER, manifest.source) if interface == "peer" else artifact,
                [(segment, clips[0].language) for segment in segments],
                thread_count,
                transcribe_options=_FEATURE_OPTIONS[feature],
            )
            latency = LatencySummary.from_seconds(result.latencies_seconds)
            row.append(f"{latency.mean:.0f} ({latency.p95:.0f})")
        rows.append(row)
        click.echo("  ".join(row), err=True)  # a full run takes hours
    click.echo(format_table(rows))


if __name__ == "__main__":
    run_benchmark(main)
