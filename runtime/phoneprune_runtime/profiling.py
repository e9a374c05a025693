"""Measure an artifact's latency by stage and by operator, and its peak memory."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Self

import numpy as np

from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import Audio, read_audio
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.inference.hardware import Processor, detect_processor, get_peak_memory_bytes
from phoneprune_runtime.languages import LanguageRequest
from phoneprune_runtime.transcriber import Transcriber, Transcript

# ONNX Runtime holds a trace in memory, and a minute of speech gives each operator's proportion.
_MAX_TRACED_SAMPLES = 60 * SAMPLE_RATE


@dataclass(frozen=True)
class LatencySummary:
    """The mean, median and 95th percentile of some latencies, in milliseconds."""

    mean: float
    p50: float
    p95: float

    @classmethod
    def from_seconds(cls, seconds: Sequence[float]) -> Self:
        p50, p95 = 1000 * np.percentile(seconds, [50, 95])
        return cls(mean=1000 * float(np.mean(seconds)), p50=float(p50), p95=float(p95))


@dataclass(frozen=True)
class OperatorTime:
    """The total time of one operator type in one graph."""

    graph: str
    name: str
    calls: int
    ms: float


@dataclass(frozen=True)
class Profile:
    """The report of `profile_artifact`. The field names are the keys of `profile --json`."""

    processor: Processor
    threads: int
    size_bytes: int
    load_ms: float
    runs: int
    audio_seconds: float  # the mean per run, as are `tokens` and `retries`
    tokens: float
    retries: float
    stages_ms: dict[str, LatencySummary]
    real_time_factor: float
    peak_memory_bytes: int
    operators: list[OperatorTime]  # from a separate, traced run of the first clip; slowest first


def profile_artifact(
    artifact: Path,
    clips: Sequence[Audio],
    language: LanguageRequest = None,
    threads: int | None = None,
    runs: int = 10,
    full_window: bool = False,
) -> Profile:
    """Transcribe each clip `runs` times, after one warm-up, and report the time and memory."""
    if not clips:
        raise InputError("clips must contain at least one clip, got none")
    if runs < 1:
        raise InputError(f"runs must be >= 1, got {runs}")
    start_time = perf_counter()
    transcriber = Transcriber(artifact, threads)
    load_seconds = perf_counter() - start_time
    transcriber.transcribe(clips[0], language, full_window=full_window)  # the warm-up
    transcripts = [
        transcriber.transcribe(clip, language, full_window=full_window)
        for clip in list(clips) * runs
    ]
    peak_memory_bytes = get_peak_memory_bytes()
    threads = transcriber.threads
    del transcriber  # the traced run loads its own sessions
    audio_seconds = float(np.mean([transcript.duration for transcript in transcripts]))
    if not audio_seconds:
        raise InputError("the audio has no samples to profile")
    stage_seconds = _collect_stage_seconds(transcripts)
    return Profile(
        processor=detect_processor(),
        threads=threads,
        size_bytes=get_directory_size(artifact),
        load_ms=1000 * load_seconds,
        runs=len(transcripts),
        audio_seconds=audio_seconds,
        tokens=float(np.mean([len(transcript.tokens) for transcript in transcripts])),
        retries=float(np.mean([transcript.retries for transcript in transcripts])),
        stages_ms={
            stage: LatencySummary.from_seconds(seconds) for stage, seconds in stage_seconds.items()
        },
        real_time_factor=float(np.mean(stage_seconds["total"])) / audio_seconds,
        peak_memory_bytes=peak_memory_bytes,
        operators=_trace_operators(artifact, clips[0], language, threads, full_window),
    )


def _collect_stage_seconds(transcripts: list[Transcript]) -> dict[str, list[float]]:
    stage_seconds: dict[str, list[float]] = {}
    for transcript in transcripts:
        step_count = len(transcript.tokens) + 1  # with EOT
        timings = transcript.timings | {
            "total": sum(transcript.timings.values()),
            "per token": transcript.timings["decoder"] / step_count,
        }
        for stage, seconds in timings.items():
            stage_seconds.setdefault(stage, []).append(seconds)
    return stage_seconds


def _trace_operators(
    artifact: Path, clip: Audio, language: LanguageRequest, threads: int, full_window: bool
) -> list[OperatorTime]:
    operators = []
    with TemporaryDirectory() as trace_directory:
        transcriber = Transcriber(artifact, threads, trace_directory=Path(trace_directory))
        samples = read_audio(clip)[:_MAX_TRACED_SAMPLES]
        transcriber.transcribe(samples, language, full_window=full_window)
        engine = transcriber.engine
        sessions = {"voice": engine.vad, "encoder": engine.encoder, "decoder": engine.decoder}
        for graph, session in sessions.items():
            operators += _read_trace(Path(session.end_profiling()), graph)
    return sorted(operators, key=lambda operator: -operator.ms)


def _read_trace(path: Path, graph: str) -> list[OperatorTime]:
    call_counts: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in json.loads(path.read_bytes()):
        if not event["name"].endswith("_kernel_time"):
            continue
        name = event["args"]["op_name"]
        if name != "Scan":  # the operators in its body have their own events
            call_counts[name] += 1
            microseconds[name] += event["dur"]
    return [
        OperatorTime(graph, name, calls=count, ms=microseconds[name] / 1000)
        for name, count in call_counts.items()
    ]
