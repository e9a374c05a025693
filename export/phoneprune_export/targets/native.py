"""The native and web targets, for this project's hosts: PCM input and a host-side token loop."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.dimensions import ModelDimensions
from phoneprune_export.graphs.builder import GraphBuilder, Shape, WeightsFile
from phoneprune_export.graphs.cross_attention_cache import CrossAttentionCache, KeysAndValues
from phoneprune_export.graphs.decoder import DecoderInputs, build_decoder, gather_alignment_weights
from phoneprune_export.graphs.encoder import build_encoder
from phoneprune_export.graphs.frontend import embed_samples
from phoneprune_export.graphs.layers import LayerBuilder, Precision
from phoneprune_export.graphs.quantized_cache import (
    CacheQuantization,
    concatenate_heads,
    split_by_layer,
)
from phoneprune_export.graphs.storage import open_packed_weights
from phoneprune_export.graphs.vad import build_vad
from phoneprune_export.targets.common import (
    FRAME_AXIS,
    create_layer_builders,
    create_manifest,
    format_metadata_list,
)
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_export.weight_names import runs_on_encoder_frames
from phoneprune_runtime.artifact.manifest import (
    DECODER_FILE,
    ENCODER_FILE,
    PACKED_WEIGHTS_FILE,
    TOKENS_FILE,
    VAD_FILE,
    WEIGHTS_FILE,
    Manifest,
    write_manifest,
)


def write_float_artifact(
    checkpoint: Checkpoint, directory: Path, padding_compression: PaddingCompression
) -> None:
    """Write an unquantized artifact, which serves as the reference model in validation."""
    write_manifest(write_files(checkpoint, directory, padding_compression, "float"), directory)


def write_files(
    checkpoint: Checkpoint, directory: Path, compression: PaddingCompression, precision: Precision
) -> Manifest:
    """Write every file of the artifact except the manifest, and return that."""
    if precision == "float" or not _has_compressible_weights(checkpoint):
        with (directory / WEIGHTS_FILE).open("wb") as weights_file:
            return write_graphs(checkpoint, directory, compression, precision, weights_file)
    with open_packed_weights(directory / PACKED_WEIGHTS_FILE) as packed_file:
        manifest = write_graphs(checkpoint, directory, compression, precision, packed_file)
    return replace(manifest, expanded_size_bytes=packed_file.expanded_size_bytes)


def write_graphs(
    checkpoint: Checkpoint,
    directory: Path,
    compression: PaddingCompression,
    precision: Precision,
    weights_file: WeightsFile | None,
) -> Manifest:
    """Write the graphs and the vocabulary. Without `weights_file`, graphs are self-contained."""
    graphs = [
        GraphBuilder(directory / name, weights_file)
        for name in (ENCODER_FILE, DECODER_FILE, VAD_FILE)
    ]
    encoder_graph, decoder_graph, vad_graph = graphs
    encoder, decoder = create_layer_builders(checkpoint, encoder_graph, decoder_graph, precision)
    _build_encoder_graph(encoder, compression, _has_quantized_cache(decoder))
    _build_decoder_graph(decoder)
    with vad_graph.track_size("voice detector"):
        build_vad(vad_graph)
    for graph in graphs:
        graph.save()
    (directory / TOKENS_FILE).write_bytes(checkpoint.vocabulary.serialized)
    manifest = create_manifest(decoder, compression, graphs, len(checkpoint.vocabulary.serialized))
    return replace(
        manifest,
        token_merging_fraction=checkpoint.token_merging_fraction if compression.config else 0,
    )


def _has_compressible_weights(checkpoint: Checkpoint) -> bool:
    """Return whether any codes need far fewer bits than their kernel's layout gives them."""
    return bool(checkpoint.masks) or any(
        tensor.is_variable_rate or (tensor.bits < 8 and runs_on_encoder_frames(name))
        for name, tensor in checkpoint.quantized_tensors.items()
    )


def _has_quantized_cache(decoder: LayerBuilder) -> bool:
    """Return whether the cross-attention cache is int8.

    An uncompressed model keeps float32, and so does WebAssembly, which has no integer kernel for a
    single query.
    """
    checkpoint = decoder.checkpoint
    is_compressed = bool(checkpoint.masks or checkpoint.quantized_tensors)
    return is_compressed and decoder.precision == "group_wise"


def _get_quantization_shapes(dimensions: ModelDimensions, windows: int | str) -> dict[str, Shape]:
    """Return the shape of each field of the concatenated `CacheQuantization`."""
    leading_axes: Shape = [windows, sum(dimensions.cross_attention_head_counts.values()), 1]
    shapes = {"key_offsets": [*leading_axes, FRAME_AXIS]}
    for name in ("key_scales", "value_scales", "value_means"):
        shapes[name] = [*leading_axes, dimensions.head_size]
    return shapes


def _build_encoder_graph(
    layers: LayerBuilder, compression: PaddingCompression, quantize_cache: bool
) -> None:
    graph, head_size = layers.graph, layers.dimensions.head_size
    samples = graph.add_input("samples", np.float32, ["samples"])
    full_window = graph.add_input("full_window", np.bool_, [])
    audio = embed_samples(layers, compression, samples, full_window)
    cache = build_encoder(layers, audio, quantize_cache=quantize_cache)
    dtype = np.int8 if quantize_cache else np.float32
    for index, head_count in layers.dimensions.cross_attention_head_counts.items():
        keys, values = cache.layers[index].keys, cache.layers[index].values
        graph.add_output(keys, f"cross_keys.{index}", [1, head_count, head_size, FRAME_AXIS], dtype)
        values_shape: Shape = [1, head_count, FRAME_AXIS, head_size]
        graph.add_output(values, f"cross_values.{index}", values_shape, dtype)
    if cache.quantizations:
        tensors = asdict(concatenate_heads(graph, list(cache.quantizations.values())))
        for name, shape in _get_quantization_shapes(layers.dimensions, windows=1).items():
            graph.add_output(tensors[name], name, shape)
    graph.add_output(cache.key_bias, "key_bias", [1, 1, 1, FRAME_AXIS])


def _build_decoder_graph(layers: LayerBuilder) -> None:
    graph, dimensions = layers.graph, layers.dimensions
    outputs = build_decoder(layers, _add_decoder_inputs(layers))
    for index, head_count in dimensions.self_attention_head_counts.items():
        shape: Shape = ["sequences", head_count, "present", dimensions.head_size]
        graph.add_output(outputs.present_kv_cache[index].keys, f"present_keys.{index}", shape)
        graph.add_output(outputs.present_kv_cache[index].values, f"present_values.{index}", shape)
    logprobs = graph.add_node("LogSoftmax", outputs.logits)  # so that no host has to normalize
    graph.add_output(logprobs, "logits", ["sequences", "kept", dimensions.vocabulary_size])
    alignment_weights = gather_alignment_weights(layers, outputs)
    attention = graph.add_node("ReduceSum", alignment_weights, [1], keepdims=0)
    graph.add_output(attention, "attention", ["windows", "queries", FRAME_AXIS])
    graph.metadata |= _build_decoder_metadata(layers.checkpoint)


def _add_decoder_inputs(layers: LayerBuilder) -> DecoderInputs:
    graph, dimensions, head_size = layers.graph, layers.dimensions, layers.dimensions.head_size
    cross_attention_cache = _add_cache_inputs(layers)
    tokens = graph.add_input("tokens", np.int64, ["sequences", "tokens"])
    offset = graph.add_input("offset", np.int64, [])
    logits_start = graph.add_input("skip", np.int64, [1])
    past_kv_cache = {}
    for index, head_count in dimensions.self_attention_head_counts.items():
        shape: Shape = ["sequences", head_count, "past", head_size]
        past_kv_cache[index] = KeysAndValues(
            graph.add_input(f"past_keys.{index}", np.float32, shape),
            graph.add_input(f"past_values.{index}", np.float32, shape),
        )
    return DecoderInputs(tokens, offset, logits_start, past_kv_cache, cross_attention_cache)


def _add_cache_inputs(layers: LayerBuilder) -> CrossAttentionCache:
    graph, dimensions, head_size = layers.graph, layers.dimensions, layers.dimensions.head_size
    head_counts, is_quantized = dimensions.cross_attention_head_counts, _has_quantized_cache(layers)
    dtype = np.int8 if is_quantized else np.float32
    cache_layers = {}
    for index, head_count in head_counts.items():
        keys_shape: Shape = ["windows", head_count, head_size, FRAME_AXIS]
        values_shape: Shape = ["windows", head_count, FRAME_AXIS, head_size]
        cache_layers[index] = KeysAndValues(
            graph.add_input(f"cross_keys.{index}", dtype, keys_shape),
            graph.add_input(f"cross_values.{index}", dtype, values_shape),
        )
    key_bias = graph.add_input("key_bias", np.float32, ["windows", 1, 1, FRAME_AXIS])
    if not (is_quantized and head_counts):
        return CrossAttentionCache(cache_layers, key_bias)
    tensors = {
        name: graph.add_input(name, np.float32, shape)
        for name, shape in _get_quantization_shapes(dimensions, "windows").items()
    }
    by_layer = split_by_layer(graph, CacheQuantization(**tensors), list(head_counts.values()))
    quantizations = dict(zip(head_counts, by_layer, strict=True))
    return CrossAttentionCache(cache_layers, key_bias, quantizations)


def _build_decoder_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the manifest values that a token loop needs, for hosts without a JSON parser."""
    special_tokens = checkpoint.special_tokens
    metadata = {
        "max_tokens": str(checkpoint.dimensions.text_position_count),
        "token_count": str(checkpoint.dimensions.vocabulary_size),
        "end": str(special_tokens.end),
        "no_speech": str(-1 if special_tokens.no_speech is None else special_tokens.no_speech),
        "languages": format_metadata_list(checkpoint.languages),
    }
    for language in checkpoint.languages:
        sot_sequence = special_tokens.build_sot_sequence(language)
        metadata[f"opening.{language}"] = format_metadata_list(sot_sequence)
    return metadata
