"""The encoder graph's output, and its packed form for hosts that pass only one tensor."""

from dataclasses import dataclass, field

from phoneprune_export.dimensions import ModelDimensions
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.layers import LayerBuilder
from phoneprune_export.graphs.quantized_cache import CacheQuantization, quantize_keys_and_values


@dataclass(frozen=True)
class KeysAndValues:
    """The names of one attention block's key and value tensors."""

    keys: str
    values: str


@dataclass(frozen=True)
class CrossAttentionCache:
    """The cross-attention keys and values of each decoder layer that has heads."""

    # By layer index. Keys are [windows, heads, head size, frames], and values are
    # [windows, heads, frames, head size].
    layers: dict[int, KeysAndValues]
    key_bias: str  # [windows, 1, 1, frames], the log of each frame's multiplicity
    # By layer index. It is empty if the keys and values are float32, and otherwise they are int8.
    quantizations: dict[int, CacheQuantization] = field(default_factory=dict)


def build_cache(
    layers: LayerBuilder, encoder_output: str, key_bias: str, *, quantize: bool
) -> CrossAttentionCache:
    """Add the decoder's cross-attention key and value projections. `key_bias` is [frames]."""
    graph, dimensions, head_size = layers.graph, layers.dimensions, layers.dimensions.head_size

    def transpose_heads(activations: str, head_count: int) -> str:
        """Return [windows, heads, head size, frames]."""
        transposed = graph.add_node("Transpose", activations, perm=[0, 2, 1])
        return graph.add_node("Reshape", transposed, [0, head_count, head_size, -1])

    cache_layers, quantizations = {}, {}
    for layer_index, head_count in dimensions.cross_attention_head_counts.items():
        block = f"{dimensions.decoder_layers[layer_index]}.cross"
        keys = transpose_heads(layers.apply_linear(encoder_output, f"{block}.key"), head_count)
        values = layers.apply_linear(encoder_output, f"{block}.value")
        if quantize:
            keys, values, quantizations[layer_index] = quantize_keys_and_values(
                graph, keys, transpose_heads(values, head_count)
            )
            values = graph.add_node("Transpose", values, perm=[0, 1, 3, 2])
        else:
            values = graph.add_node("Reshape", values, [0, -1, head_count, head_size])
            values = graph.add_node("Transpose", values, perm=[0, 2, 1, 3])
        cache_layers[layer_index] = KeysAndValues(keys, values)
    clip_count = graph.add_node("Shape", encoder_output, end=1)
    bias_shape = graph.add_node("Concat", clip_count, [1, 1, 1], axis=0)
    key_bias = graph.add_node("Expand", key_bias, bias_shape)
    return CrossAttentionCache(cache_layers, key_bias, quantizations)


def compute_packed_width(dimensions: ModelDimensions) -> int:
    return sum(_list_packed_widths(dimensions))


def pack_cache(graph: GraphBuilder, cache: CrossAttentionCache) -> str:
    """Concatenate the float `cache` into one tensor, [windows, `compute_packed_width`, frames]."""
    frame_count = graph.add_node("Shape", cache.key_bias, start=3)
    tensors = []
    for layer in cache.layers.values():
        tensors += [layer.keys, layer.values]
    tensors.append(cache.key_bias)
    flattened = [graph.add_reshape(tensor, [0, -1], frame_count) for tensor in tensors]
    return graph.add_node("Concat", *flattened, axis=1)


def unpack_cache(
    graph: GraphBuilder, dimensions: ModelDimensions, packed: str
) -> CrossAttentionCache:
    """Invert `pack_cache`."""
    head_size, widths = dimensions.head_size, _list_packed_widths(dimensions)
    tensors = iter(graph.add_multi_output_node("Split", len(widths), packed, widths, axis=1))
    layers = {
        layer_index: KeysAndValues(
            keys=graph.add_node("Reshape", next(tensors), [0, head_count, head_size, -1]),
            values=graph.add_node("Reshape", next(tensors), [0, head_count, -1, head_size]),
        )
        for layer_index, head_count in dimensions.cross_attention_head_counts.items()
    }
    return CrossAttentionCache(layers, key_bias=graph.add_node("Unsqueeze", next(tensors), [1]))


def _list_packed_widths(dimensions: ModelDimensions) -> list[int]:
    """Return the widths of each layer's keys and values, then that of the key bias."""
    widths = []
    for head_count in dimensions.cross_attention_head_counts.values():
        width = head_count * dimensions.head_size
        widths += [width, width]
    return [*widths, 1]
