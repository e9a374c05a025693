from pathlib import Path

import numpy as np
import pytest

from benchmarks.limits import count_workload
from benchmarks.operation_counts import (
    OperationCounts,
    count_operations,
    count_weight_bytes,
    read_kernel_calls,
)
from phoneprune_edge.model.loading import load_model
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.targets.native import write_files
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from phoneprune_runtime.artifact.manifest import write_manifest
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.inference.sessions import create_session
from tests.export.variable_rate import make_variable_rate

_WIDTH = 64


def trace_graph(directory, build_output, row_count):
    """Return the kernel calls and the path of a graph from [`row_count`, `_WIDTH`] inputs."""
    path = directory / "graph.onnx"
    graph = GraphBuilder(path)
    hidden = graph.add_input("hidden", np.float32, ["rows", _WIDTH])
    graph.add_output(build_output(graph, hidden), "output", ["output_rows", "columns"])
    graph.save()
    session = create_session(path, 1, directory)
    session.run(None, {"hidden": np.ones((row_count, _WIDTH), np.float32)})
    return read_kernel_calls(Path(session.end_profiling())), path


def test_operations_follow_the_frame_count_of_each_product(tmp_path):
    def build_output(graph, hidden):
        codes = np.ones((_WIDTH, 32), np.int8)
        hidden = graph.add_node("com.microsoft.DynamicQuantizeMatMul", hidden, codes, 1.0)
        merged = graph.add_node("Gather", hidden, [0, 2, 4])
        return graph.add_node("MatMul", merged, np.ones((32, 8), np.float32))

    calls, _ = trace_graph(tmp_path, build_output, row_count=6)
    assert count_operations(calls) == OperationCounts(2 * 6 * _WIDTH * 32, 2 * 3 * 32 * 8)


def test_only_the_gathered_rows_of_a_table_are_read(tmp_path):
    token_count, shortlist_size = 1000, 4

    def build_output(graph, hidden):
        logits = graph.add_node(
            "com.microsoft.MatMulNBits",
            hidden,
            np.ones((token_count, 1, _WIDTH // 2), np.uint8),
            np.ones((token_count, 1), np.float32),
            N=token_count,
            K=_WIDTH,
            bits=4,
            block_size=_WIDTH,
        )
        _, tokens = graph.add_multi_output_node("TopK", 2, logits, [shortlist_size])
        table = np.ones((token_count, _WIDTH), np.float32)
        rows = graph.add_node("Gather", table, graph.add_node("Reshape", tokens, [-1]))
        return graph.add_node("MatMul", rows, graph.add_node("Transpose", hidden))

    calls, path = trace_graph(tmp_path, build_output, row_count=1)
    expected_bytes = token_count * (_WIDTH // 2 + 4) + shortlist_size * _WIDTH * 4
    assert count_weight_bytes(calls, path) == expected_bytes


def test_workload_of_an_artifact_grows_with_the_audio(tiny_artifact, samples):
    short, long = (
        count_workload(tiny_artifact, np.resize(samples, seconds * SAMPLE_RATE))
        for seconds in (1, 4)
    )
    assert 0 < short.vad.float32 < long.vad.float32
    assert 0 < short.encoder.int8 < long.encoder.int8
    assert 0 < short.decoder_step_bytes <= long.decoder_step_bytes


@pytest.mark.slow
def test_workload_of_a_packed_artifact_is_independent_of_its_file_size(
    fixed_text_checkpoint, samples, tmp_path
):
    checkpoint = load_model(str(fixed_text_checkpoint))
    workloads, sizes_bytes = set(), set()
    for code_rms in (1, 3):
        directory = tmp_path / str(code_rms)
        directory.mkdir()
        quantized = make_variable_rate(checkpoint, code_rms=code_rms)
        manifest = write_files(quantized, directory, NO_PADDING_COMPRESSION, "group_wise")
        write_manifest(manifest, directory)
        sizes_bytes.add((directory / "weights.gz").stat().st_size)
        workloads.add(count_workload(directory, samples[:SAMPLE_RATE]))
    assert (len(sizes_bytes), len(workloads)) == (2, 1)
