"""Run each artifact in each of its hosts, relative to the first, and optionally stock exports."""

from functools import partial
from pathlib import Path

import click
from huggingface_hub import snapshot_download

from benchmarks.cache import get_model_cache
from benchmarks.command import run_benchmark
from benchmarks.harness import Candidate, format_measurements, measure_candidates, sample_clips
from benchmarks.stock_sherpa import export_stock_sherpa
from phoneprune_edge.hosts import HOST_TARGETS
from phoneprune_edge.hosts.environments import ensure_directory
from phoneprune_edge.hosts.runner import HOST_RUNNERS
from phoneprune_runtime.artifact.manifest import read_manifest
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio

_MAX_CLIP_SAMPLES = 29.5 * SAMPLE_RATE  # sherpa-onnx discards the rest
# The files of a transformers.js export that a browser downloads.
_TRANSFORMERS_JS_FILES = [
    "*.json",
    "onnx/encoder_model_quantized.onnx",
    "onnx/decoder_model_merged_quantized.onnx",
]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("speech", type=Path)
@click.argument("artifacts", type=Path, nargs=-1, required=True)
@click.option(
    "--host",
    "hosts",
    type=click.Choice(list(HOST_RUNNERS)),
    multiple=True,
    default=list(HOST_RUNNERS),
)
@click.option(
    "--stock",
    "stock_model",
    help="Add the stock int8 exports of this model, such as openai/whisper-base.",
)
@click.option(
    "--clips", "clip_count", type=click.IntRange(1), help="Random sample size.  [default: all]"
)
@click.option("--rounds", "round_count", type=click.IntRange(1), default=2)
@click.option("--threads", "thread_count", type=click.IntRange(1), default=2)
def main(
    speech: Path,
    artifacts: tuple[Path, ...],
    hosts: tuple[str, ...],
    stock_model: str | None,
    clip_count: int | None,
    round_count: int,
    thread_count: int,
) -> None:
    clips = sample_clips(speech, clip_count)
    clips = [clip for clip in clips if len(read_audio(clip.audio)) < _MAX_CLIP_SAMPLES]
    candidates = [
        Candidate(f"{artifact.parent.name}/{artifact.name} in {host}", artifact, HOST_RUNNERS[host])
        for artifact in artifacts
        for host in hosts
        if read_manifest(artifact).target in HOST_TARGETS[host]
    ]
    if stock_model:
        for host in hosts:
            if directory := _prepare_stock_export(stock_model, host):
                candidates.append(Candidate(f"stock in {host}", directory, HOST_RUNNERS[host]))
    measurements = measure_candidates(
        candidates,
        clips,
        round_count=round_count,
        thread_count=thread_count,
        runtime_options={"dtype": "q8"},  # in Node, transformers.js defaults to float32
    )
    click.echo(f"{len(clips)} clips of {speech.name}, {thread_count} threads")
    click.echo(format_measurements(measurements, clips))


def _prepare_stock_export(model: str, host: str) -> Path | None:
    """Return the cached directory of the host's usual int8 export, or None if it has none."""
    if host == "sherpa-onnx":
        return ensure_directory(
            get_model_cache(model) / host,
            f"Exporting {model} for sherpa-onnx",
            partial(export_stock_sherpa, model),
        )
    if host.startswith("transformers.js"):
        return ensure_directory(
            get_model_cache(model) / "transformers.js",
            f"Downloading the transformers.js export of {model}",
            partial(_download_transformers_js_export, model),
        )
    return None


def _download_transformers_js_export(model: str, directory: Path) -> None:
    """Download the export that the maintainers of transformers.js publish."""
    repository = f"onnx-community/{Path(model).name}"
    snapshot_download(repository, allow_patterns=_TRANSFORMERS_JS_FILES, local_dir=directory)


if __name__ == "__main__":
    run_benchmark(main)
