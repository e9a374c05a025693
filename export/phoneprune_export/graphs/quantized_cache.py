"""The int8 cross-attention cache, and the decoder's attention products over it.

Both products are MatMulInteger without zero points. For a single query, that is the only integer
kernel that reads the cache directly instead of repacking it.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.quantization import NON_SATURATING_RANGE

_MAX_QUERY_CODE = 127.0
_QUERY_ZERO_POINT = 128
_MAX_WEIGHT_CODE = 255.0
_MIN_MAGNITUDE = 1e-20  # keeps the scale of a constant channel positive


@dataclass(frozen=True)
class CacheQuantization:
    """The names of the float tensors that the products with int8 keys and values need."""

    key_scales: str  # [windows, heads, 1, head size], divided by `_MAX_QUERY_CODE`
    key_offsets: str  # [windows, heads, 1, frames]: what `_QUERY_ZERO_POINT` adds to a product
    value_scales: str  # [windows, heads, 1, head size], divided by `_MAX_WEIGHT_CODE`
    value_means: str  # [windows, heads, 1, head size]


def quantize_keys_and_values(
    graph: GraphBuilder, keys: str, values: str
) -> tuple[str, str, CacheQuantization]:
    """Quantize one window's `keys` and `values`, with a scale for each channel.

    They and their codes are [1, heads, head size, frames], since only a reduction along the last
    axis is fast. Subtracting the mean key keeps the attention weights. The mean value stands in
    for the frames whose weights round to zero.
    """
    key_codes, key_scales, _ = _quantize_channels(graph, keys)
    value_codes, value_scales, value_means = _quantize_channels(graph, values)
    head_size = graph.add_node("Shape", key_codes, start=2, end=3)
    zero_points = graph.add_node("Expand", np.full((1, 1), _QUERY_ZERO_POINT, np.uint8), head_size)
    offsets = graph.add_node("MatMulInteger", zero_points, key_codes)
    quantization = CacheQuantization(
        key_scales=graph.add_node("Div", key_scales, _MAX_QUERY_CODE),
        key_offsets=graph.add_cast(offsets, np.float32),
        value_scales=graph.add_node("Div", value_scales, _MAX_WEIGHT_CODE),
        value_means=value_means,
    )
    return key_codes, value_codes, quantization


def concatenate_heads(
    graph: GraphBuilder, quantizations: Sequence[CacheQuantization]
) -> CacheQuantization:
    """Join the layers' `quantizations`, so that a host passes four tensors for any depth."""
    fields = zip(*map(astuple, quantizations), strict=True)
    return CacheQuantization(*(graph.add_node("Concat", *tensors, axis=1) for tensors in fields))


def split_by_layer(
    graph: GraphBuilder, quantization: CacheQuantization, head_counts: list[int]
) -> list[CacheQuantization]:
    """Invert `concatenate_heads`."""
    fields = [
        graph.add_multi_output_node("Split", len(head_counts), tensor, head_counts, axis=1)
        for tensor in astuple(quantization)
    ]
    return [CacheQuantization(*tensors) for tensors in zip(*fields, strict=True)]


def multiply_by_keys(
    graph: GraphBuilder, queries: str, keys: str, quantization: CacheQuantization
) -> str:
    """Return the attention scores of `queries`, up to a constant for each query."""
    queries = graph.add_node("Mul", queries, quantization.key_scales)
    magnitudes = graph.add_node("ReduceMax", graph.add_node("Abs", queries), [-1])
    magnitudes = graph.add_node("Max", magnitudes, _MIN_MAGNITUDE)
    normalized = graph.add_node("Div", queries, magnitudes)
    products = _multiply_codes(graph, normalized, _MAX_QUERY_CODE, _QUERY_ZERO_POINT, keys)
    products = graph.add_node("Sub", products, quantization.key_offsets)
    return graph.add_node("Mul", products, magnitudes)


def multiply_by_values(
    graph: GraphBuilder, weights: str, values: str, quantization: CacheQuantization
) -> str:
    """Return the mean of `values` under the attention `weights`, which sum to 1 for each query."""
    maxima = graph.add_node("ReduceMax", weights, [-1])
    normalized = graph.add_node("Div", weights, maxima)
    products = _multiply_codes(graph, normalized, _MAX_WEIGHT_CODE, 0, values)
    products = graph.add_node("Mul", products, maxima)
    products = graph.add_node("Mul", products, quantization.value_scales)
    return graph.add_node("Add", products, quantization.value_means)


def _quantize_channels(graph: GraphBuilder, activations: str) -> tuple[str, str, str]:
    """Return codes whose products saturate on no processor, and the channels' scales and means."""
    means = graph.add_node("ReduceMean", activations, [-1])
    centered = graph.add_node("Sub", activations, means)
    magnitudes = graph.add_node("ReduceMax", graph.add_node("Abs", centered), [-1])
    magnitudes = graph.add_node("Max", magnitudes, _MIN_MAGNITUDE)
    scales = graph.add_node("Div", magnitudes, float(NON_SATURATING_RANGE[1]))
    normalized = graph.add_node("Mul", centered, graph.add_node("Reciprocal", scales))
    scales, means = (graph.add_node("Reshape", column, [0, 0, 1, -1]) for column in (scales, means))
    return graph.add_node("QuantizeLinear", normalized, 1.0, np.int8(0)), scales, means


def _multiply_codes(
    graph: GraphBuilder, normalized: str, max_code: float, zero_point: int, matrix: str
) -> str:
    """Return (round(`normalized` * `max_code`) + `zero_point`) @ `matrix`, as float32."""
    codes = graph.add_node("QuantizeLinear", normalized, 1 / max_code, np.uint8(zero_point))
    return graph.add_cast(graph.add_node("MatMulInteger", codes, matrix), np.float32)
