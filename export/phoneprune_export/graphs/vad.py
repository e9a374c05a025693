"""The graph of Silero VAD (Silero Team, MIT), rebuilt from the weights of its ONNX model.

Its convolutions have at most four time steps of input, and ONNX Runtime runs them one VAD frame
at a time. As matrix products over all frames, the same arithmetic is several times faster.
"""

import math
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from phoneprune_export.arrays import FloatArray
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.spectrogram import build_power_spectrogram
from phoneprune_runtime.audio.vad import VAD_CONTEXT_SAMPLES, VAD_FRAME_SAMPLES, VAD_STATE_SHAPE

_FFT_SAMPLES = 256
_HOP_SAMPLES = 128
_CONVOLUTION_STRIDES = (1, 2, 2, 1)


def locate_silero_model() -> Path:
    """Return the path of Silero's model without importing its package, which imports torch."""
    relative_path = "silero_vad/data/silero_vad_16k_sequence.onnx"
    return Path(str(distribution("silero-vad").locate_file(relative_path)))


def build_vad(graph: GraphBuilder) -> None:
    """Add the whole VAD model to `graph`, with its inputs, outputs and licence."""
    source = onnx.load(locate_silero_model()).graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
    frames = graph.add_input(
        "frames", np.float32, ["frames", VAD_CONTEXT_SAMPLES + VAD_FRAME_SAMPLES]
    )
    state = [
        graph.add_input(name, np.float32, list(VAD_STATE_SHAPE)) for name in ("hidden", "cell")
    ]

    features, step_count = _build_spectrogram(graph, frames)
    for index, stride in enumerate(_CONVOLUTION_STRIDES):
        kernel, bias = weights[f"encoder.{index}.weight"], weights[f"encoder.{index}.bias"]
        features = _build_convolution(graph, features, step_count, kernel, stride)
        features = graph.add_node("Relu", graph.add_node("Add", features, bias))
        step_count = math.ceil(step_count / stride)

    source_lstm = next(node for node in source.node if node.op_type == "LSTM")
    lstm_weights = [_add_float16_constant(graph, weights[name]) for name in source_lstm.input[1:4]]
    features, next_hidden, next_cell = graph.add_multi_output_node(
        "LSTM", 3, features, *lstm_weights, "", *state, hidden_size=VAD_STATE_SHAPE[-1]
    )
    logits = graph.add_node("MatMul", graph.add_node("Relu", features), weights["output.weight"][0])
    logits = graph.add_node("Reshape", graph.add_node("Add", logits, weights["output.bias"]), [-1])
    graph.add_output(graph.add_node("Sigmoid", logits), "speech", ["frames"])
    graph.add_output(next_hidden, "next_hidden", list(VAD_STATE_SHAPE))
    graph.add_output(next_cell, "next_cell", list(VAD_STATE_SHAPE))
    graph.metadata["licence"] = distribution("silero-vad").read_text("licenses/LICENSE") or ""


def _build_spectrogram(graph: GraphBuilder, frames: str) -> tuple[str, int]:
    """Return the STFT magnitudes, [frames, time steps, bins], and the number of time steps."""
    step_count = (2 * VAD_CONTEXT_SAMPLES + VAD_FRAME_SAMPLES - _FFT_SAMPLES) // _HOP_SAMPLES + 1
    padded = graph.add_node("Pad", frames, [0, 0, 0, VAD_CONTEXT_SAMPLES], mode="reflect")
    power = build_power_spectrogram(graph, padded, _FFT_SAMPLES, _HOP_SAMPLES)
    return graph.add_node("Sqrt", power), step_count


def _build_convolution(
    graph: GraphBuilder, features: str, step_count: int, kernel: FloatArray, stride: int
) -> str:
    """Add a convolution of kernel size 3 and padding 1, omitting taps that read only padding."""
    tap_indices = np.arange(0, step_count, stride)[:, None] + np.arange(3)
    is_tap_used = ((tap_indices > 0) & (tap_indices <= step_count)).any(axis=0)
    padded = graph.add_node("Pad", features, [0, 1, 0, 0, 1, 0])
    patches = graph.add_node("Gather", padded, tap_indices[:, is_tap_used], axis=1)
    patches = graph.add_node("Reshape", patches, [0, 0, -1])
    weight = kernel.T[is_tap_used].reshape(-1, len(kernel))
    return graph.add_node("MatMul", patches, _add_float16_constant(graph, weight))


def _add_float16_constant(graph: GraphBuilder, weight: FloatArray) -> str:
    """Store `weight` as float16, and return it cast to float32."""
    return graph.add_cast(weight.astype(np.float16), np.float32)
