"""The optimum target: the directory that optimum and transformers.js load.

Both hosts pass the encoder's output to the decoder without reading it. It therefore holds the
packed cross-attention cache, and the hosts' own cross-attention caches stay empty.
"""

import json
from pathlib import Path

import numpy as np

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.graphs.builder import GraphBuilder, Shape
from phoneprune_export.graphs.cross_attention_cache import (
    KeysAndValues,
    compute_packed_width,
    pack_cache,
    unpack_cache,
)
from phoneprune_export.graphs.decoder import DecoderInputs, build_decoder
from phoneprune_export.graphs.encoder import build_encoder
from phoneprune_export.graphs.frontend import WINDOW_MEL_FRAMES, embed_log_mel
from phoneprune_export.graphs.layers import LayerBuilder, Precision
from phoneprune_export.targets.common import FRAME_AXIS, create_layer_builders, create_manifest
from phoneprune_export.targets.transformers_files import build_transformers_files
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_runtime.artifact.manifest import Manifest

_ENCODER_FILE = "onnx/encoder_model_quantized.onnx"
_DECODER_FILE = "onnx/decoder_model_merged_quantized.onnx"
_TOKENIZER_FILE = "tokenizer.json"
# transformers.js recognizes this name, and gives every other dynamic axis a length of 0.
_BATCH_AXIS = "batch_size"
_CACHE_TENSORS = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")  # of each layer


def write_files(
    checkpoint: Checkpoint, directory: Path, compression: PaddingCompression, precision: Precision
) -> Manifest:
    """Write every file of the artifact except the manifest, and return that."""
    (directory / "onnx").mkdir(exist_ok=True)
    encoder_graph = GraphBuilder(directory / _ENCODER_FILE)
    decoder_graph = GraphBuilder(directory / _DECODER_FILE)
    encoder, decoder = create_layer_builders(checkpoint, encoder_graph, decoder_graph, precision)
    _build_encoder_graph(encoder, compression)
    _build_decoder_graph(decoder)
    encoder_graph.save()
    decoder_graph.save()
    for name, content in build_transformers_files(decoder.checkpoint).items():
        indent = None if name == _TOKENIZER_FILE else 1
        text = json.dumps(content, ensure_ascii=False, indent=indent)
        (directory / name).write_text(text, "utf-8")
    tokenizer_bytes = (directory / _TOKENIZER_FILE).stat().st_size
    return create_manifest(decoder, compression, [encoder_graph, decoder_graph], tokenizer_bytes)


def _build_encoder_graph(layers: LayerBuilder, compression: PaddingCompression) -> None:
    graph, dimensions = layers.graph, layers.dimensions
    mel_shape: Shape = [_BATCH_AXIS, dimensions.mel_bin_count, WINDOW_MEL_FRAMES]
    mel = graph.add_input("input_features", np.float32, mel_shape)
    cache = build_encoder(layers, embed_log_mel(layers, compression, mel, is_zero_padded=False))
    packed_shape: Shape = [_BATCH_AXIS, compute_packed_width(dimensions), FRAME_AXIS]
    graph.add_output(pack_cache(graph, cache), "last_hidden_state", packed_shape)


def _build_decoder_graph(layers: LayerBuilder) -> None:
    graph, dimensions = layers.graph, layers.dimensions
    layer_indices = range(dimensions.decoder_layer_count)
    tokens = graph.add_input("input_ids", np.int64, [_BATCH_AXIS, "tokens"])
    packed_shape: Shape = [_BATCH_AXIS, compute_packed_width(dimensions), FRAME_AXIS]
    packed_cache = graph.add_input("encoder_hidden_states", np.float32, packed_shape)
    for index in layer_indices:
        for suffix in _CACHE_TENSORS:
            shape = _make_dynamic_shape(f"past.{index}.{suffix}")
            graph.add_input(f"past_key_values.{index}.{suffix}", np.float32, shape)
    graph.add_input("use_cache_branch", np.bool_, [1])  # optimum detects a merged decoder by it

    batch_size = graph.add_node("Shape", tokens, end=1)
    offset = graph.add_node("Shape", "past_key_values.0.decoder.key", start=2, end=3)
    past_kv_cache = _reshape_past_kv_cache(layers, batch_size)
    cross_attention_cache = unpack_cache(graph, dimensions, packed_cache)
    inputs = DecoderInputs(
        tokens=tokens,
        offset=graph.add_node("Squeeze", offset),
        logits_start=graph.add_constant([0]),
        past_kv_cache=past_kv_cache,
        cross_attention_cache=cross_attention_cache,
    )
    outputs = build_decoder(layers, inputs, allow_timestamps=True)
    graph.add_output(outputs.logits, "logits", [_BATCH_AXIS, "tokens", dimensions.vocabulary_size])

    def add_zeros(*trailing_shape: str | list[int]) -> str:
        shape = graph.add_node("Concat", batch_size, [1], *trailing_shape, axis=0)
        return graph.add_node("ConstantOfShape", shape)

    token_count = graph.add_node("Shape", tokens, start=1)
    for index in layer_indices:
        present = outputs.present_kv_cache.get(index)
        if present is None:  # the next step reads its offset from this cache's length
            placeholder = add_zeros(graph.add_node("Add", offset, token_count), [1])
            present = KeysAndValues(placeholder, placeholder)
        empty = add_zeros([0, 1])
        tensors = [present.keys, present.values, empty, empty]
        for suffix, tensor in zip(_CACHE_TENSORS, tensors, strict=True):
            name = f"present.{index}.{suffix}"
            graph.add_output(tensor, name, _make_dynamic_shape(name))
    for index in layer_indices:
        weights = outputs.cross_attention_weights.get(index)
        if weights is None:
            weights = add_zeros(token_count, graph.add_node("Shape", packed_cache, start=2))
        shape = _make_dynamic_shape(f"attention.{index}")
        graph.add_output(weights, f"cross_attentions.{index}", shape)


def _reshape_past_kv_cache(layers: LayerBuilder, batch_size: str) -> dict[int, KeysAndValues]:
    """Give each layer's cache its head count. The initial, empty one has config.json's, or 0."""
    graph, past_kv_cache = layers.graph, {}
    for index, head_count in layers.dimensions.self_attention_head_counts.items():
        shape = [head_count, -1, layers.dimensions.head_size]
        past_kv_cache[index] = KeysAndValues(
            graph.add_reshape(f"past_key_values.{index}.decoder.key", batch_size, shape),
            graph.add_reshape(f"past_key_values.{index}.decoder.value", batch_size, shape),
        )
    return past_kv_cache


def _make_dynamic_shape(axis_prefix: str) -> Shape:
    """Return a shape of rank 4 whose last three axes are independent of every other tensor's."""
    return [_BATCH_AXIS, *(f"{axis_prefix}.{axis}" for axis in (1, 2, 3))]
