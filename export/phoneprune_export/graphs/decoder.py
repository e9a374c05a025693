"""The decoder graph: new tokens and the KV cache in; logits and cross-attention weights out.

Either each sequence has its own audio window, or all sequences share one, as in beam search.
"""

from dataclasses import dataclass

import numpy as np

from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.cross_attention_cache import CrossAttentionCache, KeysAndValues
from phoneprune_export.graphs.embedding import build_token_embedding
from phoneprune_export.graphs.layers import LayerBuilder
from phoneprune_export.graphs.quantized_cache import multiply_by_keys, multiply_by_values
from phoneprune_export.graphs.suppression import build_suppression
from phoneprune_export.weight_names import DECODER_POSITIONS


@dataclass(frozen=True)
class DecoderInputs:
    tokens: str  # [sequences, tokens]
    offset: str  # a scalar: the number of tokens in the KV cache
    logits_start: str  # [1]: the index in `tokens` from which logits are computed
    # By the index of each layer that has heads: [sequences, heads, offset or more, head size].
    past_kv_cache: dict[int, KeysAndValues]
    cross_attention_cache: CrossAttentionCache


@dataclass(frozen=True)
class DecoderOutputs:
    logits: str
    present_kv_cache: dict[int, KeysAndValues]
    # By layer index: [windows, heads, queries, frames]. The queries of a window are the tokens of
    # all its sequences.
    cross_attention_weights: dict[int, str]


@dataclass(frozen=True)
class _SequenceLengths:
    """GroupQueryAttention's `seqlens_k` and `total_sequence_length`."""

    last_indices: str
    total_length: str


def build_decoder(
    layers: LayerBuilder, inputs: DecoderInputs, *, allow_timestamps: bool = False
) -> DecoderOutputs:
    """Add one decoder step. `allow_timestamps` is for hosts that request timestamp tokens."""
    graph, tokens = layers.graph, inputs.tokens
    token_count = graph.add_node("Shape", tokens, start=1)
    total_length = graph.add_node("Add", inputs.offset, token_count)
    last_index = graph.add_node("Sub", total_length, 1)
    last_indices = graph.add_node("Expand", last_index, graph.add_node("Shape", tokens, end=1))
    lengths = _SequenceLengths(
        graph.add_cast(last_indices, np.int32), graph.add_cast(total_length, np.int32)
    )
    hidden, project_to_logits = build_token_embedding(layers, tokens)
    positions = graph.add_node("Range", inputs.offset, graph.add_node("Squeeze", total_length), 1)
    hidden = graph.add_node("Add", hidden, layers.embed_positions(DECODER_POSITIONS, positions))

    present, attention_weights = {}, {}
    for index, layer in enumerate(layers.dimensions.decoder_layers):
        if index in inputs.past_kv_cache:
            hidden, present[index] = _build_self_attention(
                layers, hidden, inputs.past_kv_cache[index], lengths, f"{layer}.attention"
            )
        else:
            hidden = layers.add_block_bias(hidden, f"{layer}.attention")
        if index in inputs.cross_attention_cache.layers:
            hidden, attention_weights[index] = _build_cross_attention(layers, hidden, inputs, index)
        else:
            hidden = layers.add_block_bias(hidden, f"{layer}.cross")
        hidden = layers.apply_feed_forward(hidden, f"{layer}.feed")

    hidden = graph.add_node("Slice", hidden, inputs.logits_start, token_count, [1])
    tokens = graph.add_node("Slice", tokens, inputs.logits_start, token_count, [1])
    suppression = build_suppression(layers, tokens, allow_timestamps)
    logits = project_to_logits(layers.apply_layer_norm(hidden, "decoder.norm"), suppression)
    return DecoderOutputs(logits, present, attention_weights)


def gather_alignment_weights(layers: LayerBuilder, outputs: DecoderOutputs) -> str:
    """Return the alignment heads' cross-attention weights, [windows, heads, queries, frames]."""
    heads_by_layer: dict[int, list[int]] = {}
    for layer_index, head in layers.checkpoint.resolve_alignment_heads():
        heads_by_layer.setdefault(layer_index, []).append(head)
    weights = [
        layers.graph.add_node("Gather", outputs.cross_attention_weights[layer_index], heads, axis=1)
        for layer_index, heads in heads_by_layer.items()
    ]
    return layers.graph.add_node("Concat", *weights, axis=1)


def _build_self_attention(
    layers: LayerBuilder, hidden: str, past: KeysAndValues, lengths: _SequenceLengths, block: str
) -> tuple[str, KeysAndValues]:
    """Return the hidden states after `block`, and its extended KV cache."""
    head_count = layers.dimensions.unit_counts[block]
    attended, keys, values = layers.graph.add_multi_output_node(
        "com.microsoft.GroupQueryAttention",
        3,
        layers.project_qkv(hidden, block),
        "",  # the keys and values are packed with the queries
        "",
        past.keys,
        past.values,
        lengths.last_indices,
        lengths.total_length,
        num_heads=head_count,
        kv_num_heads=head_count,
    )
    return layers.add_block_output(hidden, attended, block), KeysAndValues(keys, values)


def _build_cross_attention(
    layers: LayerBuilder, hidden: str, inputs: DecoderInputs, layer_index: int
) -> tuple[str, str]:
    """Return the hidden states after this layer's cross-attention, and its attention weights."""
    graph, dimensions, cache = layers.graph, layers.dimensions, inputs.cross_attention_cache
    block = f"{dimensions.decoder_layers[layer_index]}.cross"
    head_count, head_size = dimensions.unit_counts[block], dimensions.head_size
    window_count = graph.add_node("Shape", cache.key_bias, end=1)
    normalized = layers.apply_layer_norm(hidden, f"{block}.norm")
    # The scale goes into the weights: a scaled MatMul loses the fast kernel for a single query.
    queries = layers.apply_linear(normalized, f"{block}.query", first_scale=head_size**-0.5)
    queries = graph.add_reshape(queries, window_count, [-1, head_count, head_size])
    queries = graph.add_node("Transpose", queries, perm=[0, 2, 1, 3])
    attended, weights = _attend_to_cache(graph, queries, cache, layer_index)
    attended = graph.add_node("Transpose", attended, perm=[0, 2, 1, 3])
    tokens_shape = graph.add_node("Shape", inputs.tokens)
    attended = graph.add_reshape(attended, tokens_shape, [head_count * head_size])
    return layers.add_block_output(hidden, attended, block), weights


def _attend_to_cache(
    graph: GraphBuilder, queries: str, cache: CrossAttentionCache, layer_index: int
) -> tuple[str, str]:
    """Return the attended values and the attention weights, each [windows, heads, queries, *]."""
    layer, quantization = cache.layers[layer_index], cache.quantizations.get(layer_index)
    if quantization:
        scores = multiply_by_keys(graph, queries, layer.keys, quantization)
    else:
        scores = graph.add_node("MatMul", queries, layer.keys)
    weights = graph.add_node("Softmax", graph.add_node("Add", scores, cache.key_bias))
    if quantization:
        return multiply_by_values(graph, weights, layer.values, quantization), weights
    return graph.add_node("MatMul", weights, layer.values), weights
