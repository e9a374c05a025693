"""The encoder graph: audio embeddings in, the decoder's cross-attention keys and values out."""

import numpy as np

from phoneprune_export.graphs.attention import build_self_attention
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.cross_attention_cache import CrossAttentionCache, build_cache
from phoneprune_export.graphs.frontend import AudioEmbedding
from phoneprune_export.graphs.layers import LayerBuilder
from phoneprune_export.transforms.token_merging import LOUDNESS_WEIGHT


def build_encoder(
    layers: LayerBuilder, audio: AudioEmbedding, *, quantize_cache: bool = False
) -> CrossAttentionCache:
    """Add the encoder's layers and the decoder's cross-attention key and value projections."""
    hidden, key_bias = audio.frames, audio.key_bias
    for layer in layers.dimensions.encoder_layers:
        hidden = build_self_attention(layers, hidden, key_bias, f"{layer}.attention")
        hidden = layers.apply_feed_forward(hidden, f"{layer}.feed")
        if audio.pair_loudness and layer == layers.dimensions.token_merging_layer:
            fraction = layers.checkpoint.token_merging_fraction
            pair_starts, pair_count = _select_pairs(
                layers.graph, hidden, audio.pair_loudness, fraction
            )
            hidden, key_bias = _merge_pairs(layers.graph, hidden, key_bias, pair_starts, pair_count)
    encoder_output = layers.apply_layer_norm(hidden, "encoder.norm")
    return build_cache(layers, encoder_output, key_bias, quantize=quantize_cache)


def _select_pairs(
    graph: GraphBuilder, hidden: str, pair_loudness: str, fraction: float
) -> tuple[str, str]:
    """Return the first frame of each pair that token merging selects, and the number of pairs.

    `hidden` must hold a single clip.
    """
    candidate_count = graph.add_node("Shape", pair_loudness)
    frame_count = graph.add_node("Mul", graph.add_node("Squeeze", candidate_count), 2)
    starts = graph.add_node("Range", 0, frame_count, 2)
    first_frames, second_frames = (
        graph.add_node("Gather", hidden, graph.add_node("Add", starts, offset), axis=1)
        for offset in (0, 1)
    )
    differences = graph.add_node("Sub", first_frames, second_frames)
    distances = graph.add_node("ReduceSumSquare", differences, [0, 2], keepdims=0)
    loudness_factors = graph.add_node("Exp", graph.add_node("Mul", pair_loudness, LOUDNESS_WEIGHT))
    costs = graph.add_node("Mul", distances, loudness_factors)
    percentage = round(100 * fraction)
    pair_count = graph.add_node("Div", graph.add_node("Mul", candidate_count, percentage), 100)
    _, pair_indices = graph.add_multi_output_node("TopK", 2, costs, pair_count, largest=0)
    return graph.add_node("Gather", starts, pair_indices), pair_count


def _merge_pairs(
    graph: GraphBuilder, hidden: str, key_bias: str, pair_starts: str, pair_count: str
) -> tuple[str, str]:
    """Replace the pairs at `pair_starts` by their means. Return `hidden` and `key_bias`."""
    ones = graph.add_node("Expand", 1, pair_count)
    # The input frames in each output frame: 2 for the first of a pair, 0 for the second, else 1.
    sizes = graph.add_node("Expand", 1, graph.add_node("Shape", key_bias))
    sizes = graph.add_node("ScatterElements", sizes, pair_starts, graph.add_node("Add", ones, 1))
    pair_ends = graph.add_node("Add", pair_starts, 1)
    sizes = graph.add_node("ScatterElements", sizes, pair_ends, graph.add_node("Sub", ones, 1))
    first_indices = graph.add_reshape(graph.add_node("NonZero", sizes), [-1])
    sizes = graph.add_node("Gather", sizes, first_indices)
    # A frame that is not merged is averaged with itself.
    last_indices = graph.add_node("Add", first_indices, graph.add_node("Sub", sizes, 1))
    first_frames = graph.add_node("Gather", hidden, first_indices, axis=1)
    last_frames = graph.add_node("Gather", hidden, last_indices, axis=1)
    sums = graph.add_node("Add", first_frames, last_frames)
    log_sizes = graph.add_node("Log", graph.add_cast(sizes, np.float32))
    means = graph.add_node("Mul", sums, 0.5)
    key_bias = graph.add_node("Gather", key_bias, first_indices)
    return means, graph.add_node("Add", key_bias, log_sizes)
