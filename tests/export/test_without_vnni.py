"""Integer matrix products on an emulated Haswell, whose AVX2 sums saturate, unlike VNNI's."""

import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from phoneprune_export.graphs.attention import build_self_attention
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.layers import LayerBuilder
from phoneprune_export.graphs.quantized_cache import (
    multiply_by_keys,
    multiply_by_values,
    quantize_keys_and_values,
)
from phoneprune_export.quantization import (
    GROUP_SIZE,
    GROUP_WISE_4BIT_RANGE,
    NON_SATURATING_RANGE,
    QuantizedTensor,
    quantize_group_wise,
    quantize_per_channel,
)
from phoneprune_export.weight_names import list_block_matrices

# One position and several positions use different kernels, so the script runs both cases.
INFERENCE_SCRIPT = """
import pathlib, sys, numpy
from phoneprune_runtime.inference.sessions import create_session
session = create_session(pathlib.Path(sys.argv[1], "graph.onnx"), 1, None)
inputs = numpy.load(sys.argv[1] + "/inputs.npy")
outputs = [session.run(None, {"x": batch}) for batch in (inputs[:1], inputs[1:])]
numpy.save(sys.argv[1] + "/outputs.npy", numpy.concatenate(outputs, axis=-2))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
    ),
]


def run_on_haswell(graph, directory, inputs):
    graph.save()
    np.save(directory / "inputs.npy", inputs)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", INFERENCE_SCRIPT, directory]
    subprocess.run(command, check=True, capture_output=True)
    return np.load(directory / "outputs.npy")


def test_matmul_does_not_saturate_on_maximal_codes(checkpoint, tmp_path):
    signs = np.repeat(np.array([[1], [-1]], np.int8), 16, axis=0) * np.ones(256, np.int8)
    weight, bias = signs.astype(np.float32), np.zeros(32, np.float32)

    def quantize_to_code(code, bits, group_size):
        scales = np.full((32, 256 // group_size), 1 / code, np.float32)
        return QuantizedTensor(code * signs, scales, bias, bits, group_size)

    cases = [
        ("per_channel", quantize_per_channel(weight, bias)),
        ("per_channel", quantize_to_code(NON_SATURATING_RANGE[1], bits=4, group_size=256)),
        ("group_wise", quantize_group_wise(weight, bias)),
        ("group_wise", quantize_to_code(GROUP_WISE_4BIT_RANGE[1], bits=4, group_size=GROUP_SIZE)),
        # The control, which must saturate if the emulation is faithful.
        ("per_channel", quantize_to_code(127, bits=8, group_size=256)),
    ]
    with (tmp_path / "weights.bin").open("wb") as weights_file:
        graph = GraphBuilder(tmp_path / "graph.onnx", weights_file)
        hidden = graph.add_input("x", np.float32, ["positions", 256])
        for index, (precision, tensor) in enumerate(cases):
            quantized = replace(checkpoint, quantized_tensors={"matrix": tensor})
            output = LayerBuilder(graph, quantized, precision).apply_linear(hidden, "matrix")
            graph.add_output(output, f"y{index}", ["positions", 32])
    inputs = np.ones((9, 256), np.float32)
    outputs = run_on_haswell(graph, tmp_path, inputs)
    *relative_errors, control_error = np.abs(outputs / (inputs @ weight.T) - 1)
    assert np.max(relative_errors) < 0.01
    assert control_error.max() > 0.3


def test_attention_does_not_saturate_on_maximal_codes(checkpoint, tmp_path):
    """Every key has the maximal attention weight, and every value has the maximal code."""
    block = "encoder.layers.0.attention"
    ones, zeros = np.ones(32, np.float32), np.zeros(32, np.float32)
    weights = checkpoint.weights | {f"{block}.norm.weight": zeros, f"{block}.norm.bias": ones}
    for name in list_block_matrices(block):
        weights |= {f"{name}.weight": np.diag(ones), f"{name}.bias": zeros}
    graph = GraphBuilder(tmp_path / "graph.onnx")
    hidden = graph.add_node("Unsqueeze", graph.add_input("x", np.float32, ["frames", 32]), [0])
    key_bias = graph.add_node("ReduceSum", hidden, [0, 2], keepdims=0)
    layers = LayerBuilder(graph, replace(checkpoint, weights=weights), "per_channel")
    graph.add_output(build_self_attention(layers, hidden, key_bias, block), "y", [1, "frames", 32])
    outputs = run_on_haswell(graph, tmp_path, np.zeros((9, 32), np.float32))
    np.testing.assert_allclose(outputs, 1, rtol=0.01)


def test_cross_attention_does_not_saturate_on_maximal_codes(tmp_path):
    """Adjacent channels and adjacent frames have the maximal code, and so do the activations."""
    cache = np.ones((1, 1, 32, 1), np.float32) * np.repeat(np.float32([1, -1]), 16)
    graph = GraphBuilder(tmp_path / "graph.onnx")
    inputs = graph.add_node("Unsqueeze", graph.add_input("x", np.float32, ["queries", 32]), [0, 1])
    constant = graph.add_constant(cache)
    keys, values, quantization = quantize_keys_and_values(graph, constant, constant)
    values = graph.add_node("Transpose", values, perm=[0, 1, 3, 2])
    scores = multiply_by_keys(graph, inputs, keys, quantization)
    attended = multiply_by_values(graph, inputs, values, quantization)
    graph.add_output(scores, "scores", [1, 1, "queries", 32])
    graph.add_output(attended, "attended", [1, 1, "queries", 32])
    weights = np.ones((9, 1), np.float32) * np.repeat(np.float32([1 / 16, 0]), 16)
    actual_scores, actual_attended = run_on_haswell(graph, tmp_path, weights)
    np.testing.assert_allclose(actual_scores[0, 0], weights @ cache[0, 0], rtol=0.01)
    np.testing.assert_allclose(actual_attended, 1, rtol=0.01)
