"""Measure several runtimes on the same clips and threads, in fresh processes and interleaved."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scoring import compare_with_baseline, format_error_ratio, list_references
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.evaluation.comparison import PairedComparison
from phoneprune_edge.evaluation.error_rates import get_metric_name
from phoneprune_edge.hosts.runner import HostRunner, transcribe_in_host
from phoneprune_edge.hosts.worker import JobResult
from phoneprune_edge.reporting.sections import format_mebibytes, format_rate, format_ratio
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.clips import Clip, group_by_language
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import InputError
from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.profiling import LatencySummary

_WARM_UP_LOAD_SAMPLES = SAMPLE_RATE


@dataclass(frozen=True)
class Candidate:
    """A model in one runtime."""

    label: str
    model_directory: Path
    run_host: HostRunner


@dataclass(frozen=True)
class Measurement:
    candidate: Candidate
    hypotheses: list[str]  # one for each clip
    latency_ms: LatencySummary
    peak_memory_bytes: int  # 0 if the host does not measure it
    load_seconds: float  # the median over the rounds; 0 if the host does not measure it


def sample_clips(
    speech: Path, clip_count: int | None = None, max_seconds: float | None = None
) -> list[Clip]:
    """Return a reproducible random sample of the transcribed clips, by default all of them."""
    clips = [clip for clip in read_corpora([speech]) if clip.text is not None]
    if max_seconds:
        clips = [clip for clip in clips if len(read_audio(clip.audio)) < max_seconds * SAMPLE_RATE]
    languages = sorted(group_by_language(clips))
    if len(languages) != 1:
        raise InputError(f"{speech} must have transcribed speech in one language, got {languages}")
    return random.Random(0).sample(clips, min(clip_count or len(clips), len(clips)))


def measure_candidates(
    candidates: Sequence[Candidate],
    clips: Sequence[Clip],
    *,
    round_count: int,
    thread_count: int,
    warm_up_load: bool = True,
    transcribe_options: Mapping[str, Any] | None = None,
    runtime_options: Mapping[str, Any] | None = None,
) -> list[Measurement]:
    """Return a measurement for each of `candidates`.

    Each round covers a part of `clips`, and every second round runs the candidates in reverse
    order. `Job` describes the two sets of options. With `warm_up_load`, each candidate first runs
    in an untimed process, which fills the page cache and expands a packed artifact's weights.
    """
    utterances = [(read_audio(clip.audio), clip.language) for clip in clips]
    partitions = np.array_split(np.arange(len(clips)), min(round_count, len(clips)))
    schedule = []
    for round_index, clip_indices in enumerate(partitions):
        order = list(range(len(candidates)))
        if round_index % 2:
            order.reverse()
        schedule += [(candidate_index, clip_indices) for candidate_index in order]

    transcribe = partial(
        transcribe_in_host,
        thread_count=thread_count,
        transcribe_options=transcribe_options,
        runtime_options=runtime_options,
    )
    if warm_up_load:
        samples, language = utterances[0]
        excerpt = (samples[:_WARM_UP_LOAD_SAMPLES], language)
        for candidate in track_progress(candidates, "Warming up"):
            transcribe(candidate.run_host, candidate.model_directory, [excerpt], warm_up=False)
    results: list[list[JobResult]] = [[] for _ in candidates]
    for candidate_index, clip_indices in track_progress(schedule, "Benchmarking"):
        candidate = candidates[candidate_index]
        round_utterances = [utterances[index] for index in clip_indices]
        result = transcribe(candidate.run_host, candidate.model_directory, round_utterances)
        results[candidate_index].append(result)
    return list(map(_merge_rounds, candidates, results))


def _merge_rounds(candidate: Candidate, results: Sequence[JobResult]) -> Measurement:
    latencies = [seconds for result in results for seconds in result.latencies_seconds]
    return Measurement(
        candidate=candidate,
        hypotheses=[text for result in results for text in result.texts],
        latency_ms=LatencySummary.from_seconds(latencies),
        peak_memory_bytes=max(result.peak_memory_bytes for result in results),
        load_seconds=float(np.median([result.load_seconds for result in results])),
    )


def compare_measurements(
    measurement: Measurement, baseline: Measurement, clips: Sequence[Clip]
) -> PairedComparison:
    return compare_with_baseline(
        list_references(clips), measurement.hypotheses, baseline.hypotheses, clips[0].language
    )


def format_measurements(measurements: Sequence[Measurement], clips: Sequence[Clip]) -> str:
    """Return a table in which the first measurement is the baseline of the ratios."""
    baseline = measurements[0]
    latency_headers = ["mean ms", "p95 ms", "latency ÷ first"]
    error_headers = [get_metric_name(clips[0].language), "errors ÷ first"]
    rows = [["", *latency_headers, *error_headers, "size", "load ms", "peak memory"]]
    for measurement in measurements:
        latency, peak_bytes = measurement.latency_ms, measurement.peak_memory_bytes
        comparison = compare_measurements(measurement, baseline, clips)
        rows.append(
            [
                measurement.candidate.label,
                f"{latency.mean:.0f}",
                f"{latency.p95:.0f}",
                f"{latency.mean / baseline.latency_ms.mean:.2f}x",
                format_rate(comparison.model_rate),
                "-" if measurement is baseline else format_ratio(comparison.error_ratio),
                format_mebibytes(get_directory_size(measurement.candidate.model_directory)),
                f"{1000 * measurement.load_seconds:.0f}" if measurement.load_seconds else "-",
                f"{peak_bytes / 1e6:.0f} MB" if peak_bytes else "-",
            ]
        )
    return format_table(rows)


def format_speedups(
    artifacts: Sequence[Measurement], baselines: Sequence[Measurement], clips: Sequence[Clip]
) -> str:
    """Return a table that compares each of `artifacts` with each of `baselines`."""
    rows = [["", "baseline", "mean speedup", "p95 speedup", "errors ÷ baseline"]]
    for artifact, baseline in product(artifacts, baselines):
        rows.append(
            [
                artifact.candidate.label,
                baseline.candidate.label,
                f"{baseline.latency_ms.mean / artifact.latency_ms.mean:.2f}x",
                f"{baseline.latency_ms.p95 / artifact.latency_ms.p95:.2f}x",
                format_error_ratio(compare_measurements(artifact, baseline, clips)),
            ]
        )
    return format_table(rows)
