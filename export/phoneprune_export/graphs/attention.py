"""The encoder's self-attention. Unless it is float, both attention products run in 8 bits."""

import numpy as np

from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.layers import LayerBuilder
from phoneprune_export.quantization import NON_SATURATING_RANGE
from phoneprune_export.weight_names import list_input_projections


def build_self_attention(layers: LayerBuilder, hidden: str, key_bias: str, block: str) -> str:
    """Return `hidden` [clips, frames, width] after `block`. `key_bias` is [frames]."""
    graph, head_size = layers.graph, layers.dimensions.head_size
    head_count = layers.dimensions.unit_counts[block]
    if not head_count:
        return layers.add_block_bias(hidden, block)
    queries, keys, values = _project_inputs(layers, hidden, block)
    key_scale = value_scale = None
    if layers.precision != "float":
        keys, key_scale = _quantize_activations(graph, _center_keys(graph, keys, key_bias))
        values, value_scale = _quantize_activations(graph, values)
    frame_count = graph.add_node("Shape", hidden, start=1, end=2)

    def split_heads(tensor: str) -> str:
        tensor = graph.add_node("Reshape", tensor, [0, 0, head_count, head_size])
        tensor = graph.add_node("Transpose", tensor, perm=[0, 2, 1, 3])
        return graph.add_reshape(tensor, [-1], frame_count, [head_size])

    def build_head(queries: str, keys: str, values: str) -> str:
        scores = layers.apply_matmul(queries, keys, key_scale, key_bias)
        # Before normalization, every query's maximum weight is 1, so each uses the 8-bit range.
        scores = graph.add_node("Sub", scores, graph.add_node("ReduceMax", scores, [-1]))
        weights = graph.add_node("Exp", scores)
        weight_sums = graph.add_node("ReduceSum", weights, [-1])
        return graph.add_node("Div", layers.apply_matmul(weights, values, value_scale), weight_sums)

    keys = graph.add_node("Transpose", keys, perm=[0, 2, 1])
    keys = graph.add_reshape(keys, [-1, head_size], frame_count)
    # One head at a time, so that its scores stay in the CPU cache.
    attended = graph.add_scan(build_head, split_heads(queries), keys, split_heads(values))
    attended = graph.add_reshape(attended, [-1, head_count], frame_count, [head_size])
    attended = graph.add_node("Transpose", attended, perm=[0, 2, 1, 3])
    attended = graph.add_node("Reshape", attended, [0, 0, head_count * head_size])
    return layers.add_block_output(hidden, attended, block)


def _project_inputs(layers: LayerBuilder, hidden: str, block: str) -> list[str]:
    """Return the scaled queries, the keys and the values: one product, unless one has low rank."""
    names, query_scale = list_input_projections(block), layers.dimensions.head_size**-0.5
    if not any(map(layers.checkpoint.get_basis, names)):
        qkv = layers.project_qkv(hidden, block, query_scale)
        return layers.graph.add_multi_output_node("Split", 3, qkv, axis=2, num_outputs=3)
    normalized = layers.apply_layer_norm(hidden, f"{block}.norm")
    return [
        layers.apply_linear(normalized, name, first_scale=scale)
        for name, scale in zip(names, (query_scale, 1, 1), strict=True)
    ]


def _center_keys(graph: GraphBuilder, keys: str, key_bias: str) -> str:
    """Subtract the mean key, which keeps the attention weights and reduces quantization error."""
    # The mean is a product with uniform weights, because ReduceMean is slow along this axis.
    zeros = graph.add_node("Mul", key_bias, np.zeros((1, 1), np.float32))
    uniform_weights = graph.add_node("Softmax", zeros)
    return graph.add_node("Sub", keys, graph.add_node("MatMul", uniform_weights, keys))


def _quantize_activations(graph: GraphBuilder, activations: str) -> tuple[str, str]:
    """Return per-tensor codes, whose products saturate on no processor, and their scale."""
    max_magnitude = graph.add_node("ReduceMax", graph.add_node("Abs", activations), keepdims=0)
    scale = graph.add_node("Div", max_magnitude, float(NON_SATURATING_RANGE[1]))
    scale = graph.add_node("Max", scale, 1e-20)
    return graph.add_node("QuantizeLinear", activations, scale, np.int8(0)), scale
