"""Compare each stage of a native artifact with this machine's roofline, on AUDIO cut to length.

The compute limits are the throughputs of one large int8 and one large float32 matrix product. The
bandwidth limit is that of one pass over more memory than the CPU caches hold. The VAD and the
encoder are bound by compute, and a decoder step by bandwidth.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat

import click
import numpy as np

from benchmarks.command import run_benchmark
from benchmarks.operation_counts import (
    OperationCounts,
    count_operations,
    count_weight_bytes,
    read_kernel_calls,
)
from phoneprune_edge.reporting.text import format_table
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_runtime import Transcriber
from phoneprune_runtime.artifact.manifest import DECODER_FILE
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.inference.sessions import create_session

_MATRIX_SIZE = 2048
_STREAMED_MATRIX_COUNT = 16
_TEXT_TOKEN = 0


@dataclass(frozen=True)
class Workload:
    """The work in each stage of one clip."""

    vad: OperationCounts
    encoder: OperationCounts
    decoder_step_bytes: int


@dataclass(frozen=True)
class _Roofline:
    int8_operations_per_second: float
    float32_operations_per_second: float
    bytes_per_second: float

    def compute_min_seconds(self, counts: OperationCounts) -> float:
        return (
            counts.int8 / self.int8_operations_per_second
            + counts.float32 / self.float32_operations_per_second
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("audio", type=Path)
@click.argument("artifacts", type=Path, nargs=-1, required=True)
@click.option("--seconds", "duration_seconds", type=click.IntRange(1, 30), default=8)
@click.option("--threads", "thread_count", type=click.IntRange(1), default=2)
@click.option("--runs", "run_count", type=click.IntRange(1, 200), default=25)
def main(
    audio: Path,
    artifacts: tuple[Path, ...],
    duration_seconds: int,
    thread_count: int,
    run_count: int,
) -> None:
    samples = np.resize(read_audio(audio), duration_seconds * SAMPLE_RATE)
    for artifact in artifacts:
        workload = count_workload(artifact, samples)
        transcriber = Transcriber(artifact, thread_count)
        run_encoder = partial(transcriber.engine.encode, [samples], full_window=False)
        decoder = DecoderState(transcriber.engine, run_encoder())
        language = transcriber.manifest.languages[0]
        audio_timings = [
            transcriber.transcribe(samples, language).timings["audio"] for _ in range(run_count)
        ]
        seconds = [
            float(np.median(audio_timings)),
            _measure_median_seconds(run_encoder, run_count),
            _measure_median_seconds(partial(decoder.run_step, [[_TEXT_TOKEN]]), run_count),
        ]
        # A shared machine's speed drifts, so each artifact has its own measurement.
        roofline = _measure_roofline(thread_count, run_count)
        click.echo(_format_stages(str(artifact), workload, seconds, roofline))


def count_workload(artifact: Path, samples: Samples) -> Workload:
    """Trace the VAD and the encoder on `samples`, and one decoder step."""
    with TemporaryDirectory() as trace_directory:
        transcriber = Transcriber(artifact, 1, trace_directory=Path(trace_directory))
        engine = transcriber.engine
        cross_cache = engine.encode([samples], full_window=False)
        DecoderState(engine, cross_cache).run_step([[_TEXT_TOKEN]])
        encoder_calls = read_kernel_calls(Path(engine.encoder.end_profiling()))
        decoder_calls = read_kernel_calls(Path(engine.decoder.end_profiling()))
        transcriber.transcribe(samples, transcriber.manifest.languages[0])
        vad_calls = read_kernel_calls(Path(engine.vad.end_profiling()))
    cache_shapes = {array.shape for array in cross_cache.values()}
    weight_bytes = count_weight_bytes(decoder_calls, artifact / DECODER_FILE, cache_shapes)
    return Workload(
        vad=count_operations(vad_calls),
        encoder=count_operations(encoder_calls),
        decoder_step_bytes=weight_bytes + sum(array.nbytes for array in cross_cache.values()),
    )


def _format_stages(
    title: str, workload: Workload, measured_seconds: list[float], roofline: _Roofline
) -> str:
    stages = [
        (
            name,
            f"{counts.int8 / 1e9:.1f} int8 + {counts.float32 / 1e9:.2f} float32 Gop",
            roofline.compute_min_seconds(counts),
        )
        for name, counts in (("audio and VAD", workload.vad), ("encoder", workload.encoder))
    ]
    step_bytes = workload.decoder_step_bytes
    step_work = f"{step_bytes / 1e6:.1f} MB read"
    stages.append(("decoder step", step_work, step_bytes / roofline.bytes_per_second))
    rows = [[title, "work", "ms", "limit ms", "utilization"]]
    for (name, work, min_seconds), seconds in zip(stages, measured_seconds, strict=True):
        times = [f"{1000 * seconds:.2f}", f"{1000 * min_seconds:.2f}"]
        rows.append([name, work, *times, f"{min_seconds / seconds:.0%}"])
    return (
        f"{format_table(rows)}\nPeaks: {roofline.int8_operations_per_second / 1e9:.0f} int8 Gop/s, "
        f"{roofline.float32_operations_per_second / 1e9:.0f} float32 Gop/s, "
        f"{roofline.bytes_per_second / 1e9:.0f} GB/s\n"
    )


def _measure_roofline(thread_count: int, run_count: int) -> _Roofline:
    def measure_product(
        operator: str, activations: np.ndarray, *constants: np.ndarray | float
    ) -> float:
        return _measure_median_seconds(
            _prepare_matmul(thread_count, operator, activations, *constants), run_count
        )

    matrices = np.ones((_STREAMED_MATRIX_COUNT, _MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    matrix, operation_count = matrices[0], 2 * _MATRIX_SIZE**3
    int8_operator = "com.microsoft.DynamicQuantizeMatMul"
    int8_seconds = measure_product(int8_operator, matrix, matrix.astype(np.int8), 1.0)
    streaming_seconds = measure_product("MatMul", matrices[:, :1].copy(), matrices)
    return _Roofline(
        int8_operations_per_second=operation_count / int8_seconds,
        float32_operations_per_second=operation_count / measure_product("MatMul", matrix, matrix),
        bytes_per_second=matrices.nbytes / streaming_seconds,
    )


def _measure_median_seconds(function: Callable[[], object], run_count: int) -> float:
    return float(np.median(repeat(function, number=1, repeat=run_count)))


def _prepare_matmul(
    thread_count: int, operator: str, activations: np.ndarray, *constants: np.ndarray | float
) -> Callable[[], object]:
    """Return a function that runs `operator` once, with the runtime's session options."""
    shape = list(activations.shape)
    with TemporaryDirectory() as scratch_directory:
        path = Path(scratch_directory, "matmul.onnx")
        graph = GraphBuilder(path)
        output = graph.add_node(operator, graph.add_input("x", np.float32, shape), *constants)
        graph.add_output(output, "y", shape)
        graph.save()
        return partial(create_session(path, thread_count).run, None, {"x": activations})


if __name__ == "__main__":
    run_benchmark(main)
