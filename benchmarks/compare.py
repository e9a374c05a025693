"""Compare artifacts with other runtimes (peers) and releases, on the same clips and threads.

Each runs in fresh processes, and the rounds are interleaved.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.cache import get_model_cache
from benchmarks.candidates import (
    RELEASE_HELP,
    make_artifact_entry,
    make_peer_entry,
    make_release_entry,
)
from benchmarks.command import run_benchmark
from benchmarks.harness import (
    format_measurements,
    format_speedups,
    measure_candidates,
    sample_clips,
)
from benchmarks.pareto_plot import merge_results, write_pareto_plot
from benchmarks.peers import PEERS, Peer
from benchmarks.results import make_result, write_results
from phoneprune_edge import export_artifact
from phoneprune_edge.speech.clips import Clip, estimate_duration

_logger = logging.getLogger("phoneprune_edge.benchmarks")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("speech", type=Path)
@click.option(
    "--model",
    "models",
    multiple=True,
    default=["openai/whisper-base"],
    help="The checkpoint that the peers run.",
)
@click.option(
    "--artifact",
    "artifacts",
    type=Path,
    multiple=True,
    help="[default: a dense export of the first model]",
)
@click.option(
    "--peer",
    "peer_names",
    type=click.Choice([*PEERS, "none"]),
    multiple=True,
    help="[default: each that supports the speech, or none with --release]",
)
@click.option("--release", "releases", metavar="DIR:ARTIFACT", multiple=True, help=RELEASE_HELP)
@click.option(
    "--clips", "clip_count", type=click.IntRange(1), help="Random sample size.  [default: all]"
)
@click.option("--under", "max_seconds", type=float, help="Maximum clip duration in seconds.")
@click.option("--rounds", "round_count", type=click.IntRange(1), default=3)
@click.option("--plot", "plot_path", type=Path, help="Plot error rate against size and latency.")
@click.option("--save", "results_path", type=Path, help="Write JSON for benchmarks.pareto_plot.")
@click.option("--threads", "thread_count", type=click.IntRange(1), default=2)
@click.option("--beams", "beam_size", type=click.IntRange(1), default=1)
@click.option(
    "--words",
    "word_timestamps",
    is_flag=True,
    help="Enable the peer's word timestamps. Artifacts always compute them.",
)
def main(
    speech: Path,
    models: tuple[str, ...],
    artifacts: tuple[Path, ...],
    peer_names: tuple[str, ...],
    releases: tuple[str, ...],
    clip_count: int | None,
    max_seconds: float | None,
    round_count: int,
    plot_path: Path | None,
    results_path: Path | None,
    thread_count: int,
    beam_size: int,
    word_timestamps: bool,
) -> None:
    clips = sample_clips(speech, clip_count, max_seconds)
    release_entries = [make_release_entry(release) for release in releases]
    peers = select_peers(peer_names or (["none"] if releases else []), clips)
    has_decoding_options = beam_size > 1 or word_timestamps
    if has_decoding_options and any(peer.runtime != "faster_whisper" for peer in peers):
        raise click.UsageError("--beams and --words require --peer faster-whisper")
    if not artifacts:
        artifacts = (get_model_cache(models[0]) / "dense",)
        export_artifact(models[0], artifacts[0])
    entries = [*map(make_artifact_entry, artifacts), *release_entries]
    entries += [
        make_peer_entry(peer, model)
        for model in models
        for peer in peers
        if model == models[0] or not peer.fixed_model
    ]
    measurements = measure_candidates(
        [entry.candidate for entry in entries],
        clips,
        round_count=round_count,
        thread_count=thread_count,
        transcribe_options={"beam_size": beam_size},
        runtime_options={"word_timestamps": word_timestamps},
    )
    title = f"{len(clips)} clips of {speech.name}, {thread_count} threads"
    click.echo(f"{title}, beam size {beam_size}")
    click.echo(format_measurements(measurements, clips))
    if baselines := measurements[len(artifacts) :]:
        click.echo()
        click.echo(format_speedups(measurements[: len(artifacts)], baselines, clips))
    results = [
        make_result(entry, speech.name, clips, measurement.hypotheses, measurement.latency_ms.mean)
        for entry, measurement in zip(entries, measurements, strict=True)
    ]
    if results_path:
        write_results(results, results_path)
    if plot_path:
        write_pareto_plot(merge_results(results, results), title, plot_path)


def select_peers(names: Sequence[str], clips: Sequence[Clip]) -> list[Peer]:
    """Return the peers in `names`, which must support `clips`, or else the defaults that do."""
    language, durations_seconds = clips[0].language, list(map(estimate_duration, clips))
    peers = [PEERS[name] for name in names if name != "none"]
    for peer in peers:
        peer.require_support(language, durations_seconds)
    if names:
        return peers
    for peer in PEERS.values():
        if message := peer.find_incompatibility(language, durations_seconds):
            _logger.warning("Skipped a peer: %s.", message)
        elif peer.batch_size == 1:  # batching applies only to long audio
            peers.append(peer)
    return peers


if __name__ == "__main__":
    run_benchmark(main)
