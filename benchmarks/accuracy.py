"""Compare the errors of ARTIFACTS with those of transformers' float32 MODEL, on clips up to 30 s.

DATA has a directory for each test set. Transcripts are stored as they are made, so an interrupted
run resumes. Without ARTIFACTS, this only transcribes with MODEL.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks.cache import get_benchmark_cache
from benchmarks.candidates import (
    RELEASE_HELP,
    Entry,
    make_artifact_entry,
    make_peer_entry,
    make_release_entry,
)
from benchmarks.command import run_benchmark
from benchmarks.peers import PEERS
from benchmarks.results import make_result, write_results
from benchmarks.scoring import compare_with_baseline, format_error_ratio, list_references
from benchmarks.transcripts import TranscriptStore, compute_digest
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.evaluation.comparison import compute_mean_error_ratio
from phoneprune_edge.evaluation.error_rates import get_metric_name
from phoneprune_edge.hosts.runner import transcribe_in_host
from phoneprune_edge.reporting.sections import format_rate
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.clips import Clip, estimate_duration, group_by_language, read_clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES
from phoneprune_runtime.decoding.options import GREEDY_WITHOUT_VAD

STANDARD_SETS = ("en-clean", "en-other", "en-accented", "en-telephone", "ko", "ja")
_MAX_CLIPS_PER_PROCESS = 50  # bounds the work that an interruption loses
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")

ClipsBySet = Mapping[str, Sequence[Clip]]


@dataclass(frozen=True)
class _Task:
    """The clips that one process transcribes."""

    entry: Entry
    options: Mapping[str, Any]
    store: TranscriptStore
    set_name: str
    clips: Sequence[Clip]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("data_directory", metavar="DATA", type=Path)
@click.argument("artifacts", type=Path, nargs=-1)
@click.option("--set", "set_names", multiple=True, default=STANDARD_SETS)
@click.option("--release", "releases", metavar="DIR:ARTIFACT", multiple=True, help=RELEASE_HELP)
@click.option(
    "--peer",
    "peer_names",
    type=click.Choice(list(PEERS)),
    multiple=True,
    help="Another runtime to measure, with MODEL if it runs Whisper.",
)
@click.option(
    "--baseline",
    "baseline_name",
    type=click.Choice(["float", *PEERS]),
    default="float",
    help="The denominator of the error ratios.",
)
@click.option("--clips", "clip_count", type=click.IntRange(1), help="The first N of each set.")
@click.option("--plain", "is_plain", is_flag=True, help="Disable VAD and temperature fallback.")
@click.option(
    "--jobs",
    "job_count",
    type=click.IntRange(1),
    default=2,
    help="Concurrent one-thread processes.",
)
@click.option(
    "--transcripts",
    "transcript_directory",
    type=Path,
    help="Where to store and find transcripts.  [default: in the user's cache]",
)
@click.option(
    "--float-key",
    help="The subdirectory of MODEL's transcripts, with which they are reusable without MODEL.  "
    "[default: from a digest of its weights]",
)
@click.option("--save", "results_path", type=Path, help="Write JSON for benchmarks.pareto_plot.")
def main(
    model: str,
    data_directory: Path,
    artifacts: tuple[Path, ...],
    set_names: tuple[str, ...],
    releases: tuple[str, ...],
    peer_names: tuple[str, ...],
    baseline_name: str,
    clip_count: int | None,
    is_plain: bool,
    job_count: int,
    transcript_directory: Path | None,
    float_key: str | None,
    results_path: Path | None,
) -> None:
    transcript_directory = transcript_directory or get_benchmark_cache() / "transcripts"
    clips_by_set = read_test_sets([data_directory / name for name in set_names], clip_count)
    # A peer that is the baseline comes last.
    peers = [PEERS[name] for name in peer_names if name != baseline_name]
    peers += [] if baseline_name == "float" else [PEERS[baseline_name]]
    for peer in peers:
        for clips in clips_by_set.values():
            peer.require_support(clips[0].language, list(map(estimate_duration, clips)))
    entries = [*map(make_artifact_entry, artifacts), *map(make_release_entry, releases)]
    options = [GREEDY_WITHOUT_VAD if is_plain else {}] * len(entries) + [{}] * len(peers)
    entries += [make_peer_entry(peer, model) for peer in peers]
    if baseline_name == "float":
        float_key = float_key or f"float-{compute_digest(_list_checkpoint_files(model))}"
        baseline_store = TranscriptStore(transcript_directory / float_key)
        _transcribe_with_float_model(model, clips_by_set, baseline_store)
    stores, tasks = [], []
    for entry, entry_options in zip(entries, options, strict=True):
        store = TranscriptStore(transcript_directory / _compute_entry_key(entry, entry_options))
        if store not in stores:
            tasks += _list_tasks(entry, entry_options, store, clips_by_set, job_count)
        stores.append(store)
    _run_tasks(tasks, job_count)

    columns = [(entry.candidate.label, store) for entry, store in zip(entries, stores, strict=True)]
    baseline_label = "float"
    if baseline_name != "float":
        baseline_label, baseline_store = columns.pop()
    for label, store in columns or [(baseline_label, baseline_store)]:
        click.echo(format_comparison(label, store, baseline_label, baseline_store, clips_by_set))
        click.echo()
    if results_path:
        results = [
            make_result(entry, set_name, clips, store.read_texts(set_name, clips))
            for entry, store in zip(entries, stores, strict=True)
            for set_name, clips in clips_by_set.items()
        ]
        write_results(results, results_path)


def read_test_sets(paths: Sequence[Path], clip_count: int | None = None) -> ClipsBySet:
    """Return the transcribed clips by set name. A corpus has one set for each of its languages."""
    clips_by_set = {}
    for path in paths:
        # transformers would truncate a longer clip, which would favour the other candidates.
        clips = [
            clip
            for clip in read_corpora([path], split="test")
            if clip.text is not None and estimate_duration(clip) <= WINDOW_SAMPLES / SAMPLE_RATE
        ]
        if not clips:
            raise InputError(f"{path} must have transcribed clips of up to 30 s, got none")
        groups = group_by_language(clips)
        for language, group in groups.items():
            set_name = f"{path.name}-{language}" if len(groups) > 1 else path.name
            clips_by_set[set_name] = group[:clip_count]
    return clips_by_set


def format_comparison(
    label: str,
    store: TranscriptStore,
    baseline_label: str,
    baseline_store: TranscriptStore,
    clips_by_set: ClipsBySet,
) -> str:
    """Return a table of each set's error ratio and their mean, with paired 95% intervals."""
    rows = [[label, baseline_label, "candidate", "ratio (95% interval)", "same text"]]
    comparisons = []
    for set_name, clips in clips_by_set.items():
        language = clips[0].language
        texts = store.read_texts(set_name, clips)
        baseline_texts = baseline_store.read_texts(set_name, clips)
        comparison = compare_with_baseline(list_references(clips), texts, baseline_texts, language)
        comparisons.append(comparison)
        same_count = sum(map(str.__eq__, texts, baseline_texts))
        rows.append(
            [
                f"{set_name} {get_metric_name(language)}",
                format_rate(comparison.baseline_rate),
                format_rate(comparison.model_rate),
                format_error_ratio(comparison),
                f"{same_count} of {len(clips)}",
            ]
        )
    mean_ratio = "-"  # if the baseline has no errors on some set
    if all(comparison.error_ratio for comparison in comparisons):
        mean_ratio = compute_mean_error_ratio(comparisons).format(digits=3)
    return format_table([*rows, ["mean", "", "", mean_ratio, ""]])


def _locate_checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from phoneprune_edge.common.hub import download_snapshot

    return download_snapshot(
        model, "*.json", "merges.txt", "model.safetensors", "model-*.safetensors"
    )


def _list_checkpoint_files(model: str) -> list[Path]:
    """Return the files that determine the transcripts of `model`."""
    directory = _locate_checkpoint(model)
    for pattern in _WEIGHT_PATTERNS:
        if paths := list(directory.glob(pattern)):
            return [*paths, *directory.glob("generation_config.json")]
    raise InputError(f"{model} must be a checkpoint with {' or '.join(_WEIGHT_PATTERNS)}")


def _transcribe_with_float_model(
    model: str, clips_by_set: ClipsBySet, store: TranscriptStore
) -> None:
    missing_clips = {
        name: store.list_missing_clips(name, clips) for name, clips in clips_by_set.items()
    }
    if not any(missing_clips.values()):
        return
    from benchmarks.float_whisper import FloatWhisper  # imports torch and transformers

    whisper = FloatWhisper(_locate_checkpoint(model))
    batches = [
        (set_name, batch)
        for set_name, clips in missing_clips.items()
        for batch in _split_clips(clips, whisper.batch_size)
    ]
    for set_name, batch in track_progress(batches, f"Float Whisper on {whisper.device}"):
        store.add_texts(set_name, batch, whisper.transcribe_batch(batch))


def _compute_entry_key(entry: Entry, options: Mapping[str, Any]) -> str:
    """Return a key that changes with the model's files, the runtime's code and `options`."""
    model_paths = filter(Path.is_file, entry.candidate.model_directory.rglob("*"))
    digest = compute_digest([*model_paths, *entry.source_paths], options)
    return f"{entry.identity.model}-{entry.identity.variant}-{digest}"


def _list_tasks(
    entry: Entry,
    options: Mapping[str, Any],
    store: TranscriptStore,
    clips_by_set: ClipsBySet,
    job_count: int,
) -> list[_Task]:
    """Divide the clips that `store` lacks into enough tasks for `job_count` processes."""
    missing_clips = {
        name: store.list_missing_clips(name, clips) for name, clips in clips_by_set.items()
    }
    clip_count = sum(map(len, missing_clips.values()))
    task_size = min(math.ceil(clip_count / job_count), _MAX_CLIPS_PER_PROCESS) or 1
    return [
        _Task(entry, options, store, set_name, batch)
        for set_name, clips in missing_clips.items()
        for batch in _split_clips(clips, task_size)
    ]


def _split_clips(clips: Sequence[Clip], batch_size: int) -> list[Sequence[Clip]]:
    return [clips[start : start + batch_size] for start in range(0, len(clips), batch_size)]


def _run_tasks(tasks: Sequence[_Task], job_count: int) -> None:
    """Run `job_count` processes at a time. Only this thread writes to the stores."""
    if not tasks:
        return
    executor = ThreadPoolExecutor(job_count)
    try:
        futures = {executor.submit(_transcribe_task, task): task for task in tasks}
        for future in track_progress(as_completed(futures), "Transcribing", len(tasks)):
            task = futures[future]
            task.store.add_texts(task.set_name, task.clips, future.result())
    finally:
        executor.shutdown(cancel_futures=True)


def _transcribe_task(task: _Task) -> list[str]:
    candidate = task.entry.candidate
    return transcribe_in_host(
        candidate.run_host,
        candidate.model_directory,
        [(read_clip(clip), clip.language) for clip in task.clips],
        thread_count=1,
        warm_up=False,
        transcribe_options=task.options,
    ).texts


if __name__ == "__main__":
    run_benchmark(main)
