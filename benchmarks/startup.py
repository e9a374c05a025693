"""Time the `transcribe` command from start to exit, on AUDIO cut or repeated to length (Linux).

A first load has an empty $PHONEPRUNE_CACHE, so it expands a packed artifact's weights. Later loads
share a cache that an untimed run has filled.

A peer is timed from the loading of its model, which excludes the startup of its Python process.
"""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import click
import numpy as np
import soundfile

from benchmarks.command import run_benchmark
from benchmarks.peers import PEERS, Peer, prepare_peer
from phoneprune_edge.hosts.runner import transcribe_in_host
from phoneprune_edge.reporting.text import format_table
from phoneprune_runtime.artifact.manifest import read_manifest
from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES, Samples
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.profiling import LatencySummary

# The command reports its own peak memory, since a child's rusage would include this process's.
_COMMAND_SCRIPT = """
from phoneprune_edge.cli import main
from phoneprune_runtime.inference.hardware import get_peak_memory_bytes
main()
print(get_peak_memory_bytes())
"""


@dataclass(frozen=True)
class _ColdStart:
    elapsed_seconds: float
    peak_memory_bytes: int


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("audio", type=Path)
@click.argument("artifacts", type=Path, nargs=-1, required=True)
@click.option("--peer", "peer_names", type=click.Choice(list(PEERS)), multiple=True)
@click.option("--runs", "run_count", type=click.IntRange(1), default=11)
@click.option("--seconds", "duration_seconds", type=click.IntRange(1), default=10)
@click.option("--threads", "thread_count", type=click.IntRange(1), default=2)
@click.option("--language", default="en")
def main(
    audio: Path,
    artifacts: tuple[Path, ...],
    peer_names: tuple[str, ...],
    run_count: int,
    duration_seconds: int,
    thread_count: int,
    language: str,
) -> None:
    samples = np.resize(read_audio(audio), duration_seconds * SAMPLE_RATE)
    source_model = read_manifest(artifacts[0]).source
    peers = [PEERS[name] for name in peer_names]
    for peer in peers:
        peer.require_support(language, [duration_seconds])
    runs_by_label = defaultdict(list)
    with TemporaryDirectory() as scratch_directory:
        clip_path = Path(scratch_directory, "clip.flac")
        soundfile.write(clip_path, samples, SAMPLE_RATE)
        common_arguments = [str(clip_path), f"--threads={thread_count}", f"--language={language}"]
        cache_directory = Path(scratch_directory, "cache")
        cases: dict[str, Callable[[], _ColdStart]] = {}
        for artifact in artifacts:
            arguments = ["transcribe", str(artifact), *common_arguments]
            measure_later_load = partial(_measure_command, cache_directory, *arguments)
            measure_later_load()  # untimed
            cases[f"{artifact}, first load"] = partial(_measure_first_load, *arguments)
            cases[f"{artifact}, later loads"] = measure_later_load
            if len(samples) < WINDOW_SAMPLES:
                label = f"{artifact} --full-window, later loads"
                cases[label] = partial(measure_later_load, "--full-window")
        for peer in peers:
            measure_peer = partial(
                _measure_peer, peer, source_model, samples, language, thread_count
            )
            measure_peer()  # untimed
            cases[peer.label] = measure_peer
        for _ in range(run_count):
            for label, measure in cases.items():
                runs_by_label[label].append(measure())
    rows = [["", "mean ms", "p95 ms", "peak memory"]]
    for label, runs in runs_by_label.items():
        latency = LatencySummary.from_seconds([run.elapsed_seconds for run in runs])
        peak_megabytes = max(run.peak_memory_bytes for run in runs) / 1e6
        rows.append(
            [label, f"{latency.mean:.0f}", f"{latency.p95:.0f}", f"{peak_megabytes:.0f} MB"]
        )
    click.echo(format_table(rows))


def _measure_first_load(*arguments: str) -> _ColdStart:
    with TemporaryDirectory() as cache_directory:
        return _measure_command(Path(cache_directory), *arguments)


def _measure_command(cache_directory: Path, *arguments: str) -> _ColdStart:
    env = {**os.environ, "PHONEPRUNE_CACHE": str(cache_directory)}
    command = [sys.executable, "-c", _COMMAND_SCRIPT, *arguments]
    start_time = perf_counter()
    process = subprocess.run(command, capture_output=True, env=env)
    elapsed_seconds = perf_counter() - start_time
    if process.returncode:
        raise click.ClickException(process.stderr.decode())
    return _ColdStart(elapsed_seconds, peak_memory_bytes=int(process.stdout.splitlines()[-1]))


def _measure_peer(
    peer: Peer, model: str, samples: Samples, language: str, thread_count: int
) -> _ColdStart:
    result = transcribe_in_host(
        peer.run_job, prepare_peer(peer, model), [(samples, language)], thread_count, warm_up=False
    )
    return _ColdStart(result.load_seconds + result.latencies_seconds[0], result.peak_memory_bytes)


if __name__ == "__main__":
    run_benchmark(main)
