"""The sherpa-onnx target.

That host binds tensors by position and does not read those that it passes between graphs, so the
cross-attention and KV caches can have this project's own layouts.
"""

from base64 import b64encode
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
from phoneprune_export.graphs.decoder import DecoderInputs, build_decoder, gather_alignment_weights
from phoneprune_export.graphs.encoder import build_encoder
from phoneprune_export.graphs.frontend import embed_log_mel
from phoneprune_export.graphs.layers import LayerBuilder, Precision
from phoneprune_export.targets.common import (
    FRAME_AXIS,
    create_layer_builders,
    create_manifest,
    format_metadata_list,
    supports_translation,
)
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_runtime.artifact.manifest import Manifest

ENCODER_FILE = "encoder.int8.onnx"
DECODER_FILE = "decoder.int8.onnx"
TOKENS_FILE = "tokens.txt"
UNSUPPORTED_REASON = (
    "sherpa-onnx stops at 6 tokens a second and its 1.x releases drop characters that span "
    "tokens, which loses text in such languages; the ort-mobile target has neither limitation"
)
AT_RISK_WARNING = (
    "sherpa-onnx stops at 6 tokens a second, which can truncate fast speech; in 2.0.4 the "
    "stream option max_tokens_per_second raises that limit"
)
_PAST_SHAPE: Shape = ["a", "b", "c", "d"]  # every axis is dynamic
_PRESENT_SHAPE: Shape = ["e", "f", "g", "h"]


def write_files(
    checkpoint: Checkpoint, directory: Path, compression: PaddingCompression, precision: Precision
) -> Manifest:
    """Write every file of the artifact except the manifest, and return that."""
    encoder_graph = GraphBuilder(directory / ENCODER_FILE)
    decoder_graph = GraphBuilder(directory / DECODER_FILE)
    encoder, decoder = create_layer_builders(checkpoint, encoder_graph, decoder_graph, precision)
    _build_encoder_graph(encoder, compression)
    _build_decoder_graph(decoder)
    encoder_graph.save()
    decoder_graph.save()
    token_table = build_token_table(checkpoint)
    (directory / TOKENS_FILE).write_bytes(token_table)
    return create_manifest(decoder, compression, [encoder_graph, decoder_graph], len(token_table))


def build_token_table(checkpoint: Checkpoint) -> bytes:
    """Return the content of tokens.txt: each text token's bytes in base64, and its id."""
    pieces = enumerate(checkpoint.vocabulary.list_pieces())
    return b"".join(b"%s %d\n" % (b64encode(piece), token) for token, piece in pieces if piece)


def build_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the metadata that sherpa-onnx reads from the encoder."""
    special_tokens, dimensions = checkpoint.special_tokens, checkpoint.dimensions
    languages = checkpoint.languages
    # For an English-only model, the host does not use the task tokens.
    transcribe = special_tokens.transcribe or special_tokens.no_timestamps
    language_tokens = [special_tokens.languages.get(language, 0) for language in languages]
    metadata = {
        "model_type": "whisper-phoneprune",
        "version": 1,
        "n_mels": dimensions.mel_bin_count,
        "n_text_layer": dimensions.decoder_layer_count,
        "n_text_ctx": dimensions.text_position_count,
        "n_text_state": dimensions.model_width,
        "n_vocab": dimensions.vocabulary_size,
        "n_alignment_heads": len(checkpoint.resolve_alignment_heads()),
        "sot": special_tokens.start,
        "eot": special_tokens.end,
        "blank_id": checkpoint.vocabulary.encode(" ")[0],
        "transcribe": transcribe,
        # The host cannot reject a task, and a correct transcript is better than a bad translation.
        "translate": special_tokens.translate if supports_translation(checkpoint) else transcribe,
        "no_timestamps": special_tokens.no_timestamps,
        "no_speech": special_tokens.no_speech or special_tokens.end,
        "is_multilingual": int(bool(special_tokens.languages)),
        "sot_sequence": format_metadata_list(special_tokens.build_sot_sequence(languages[0])[:-1]),
        "all_language_codes": format_metadata_list(languages),
        "all_language_tokens": format_metadata_list(language_tokens),
    }
    return {key: str(value) for key, value in metadata.items()}


def _build_encoder_graph(layers: LayerBuilder, compression: PaddingCompression) -> None:
    graph, dimensions = layers.graph, layers.dimensions
    mel = graph.add_input("mel", np.float32, [1, dimensions.mel_bin_count, "frames"])
    cache = build_encoder(layers, embed_log_mel(layers, compression, mel, is_zero_padded=True))
    packed_shape: Shape = [1, compute_packed_width(dimensions), FRAME_AXIS]
    graph.add_output(pack_cache(graph, cache), "n_layer_cross_k", packed_shape)
    # The host requires a second output. The decoder does not read it.
    graph.add_output(cache.key_bias, "n_layer_cross_v", [1, 1, 1, FRAME_AXIS])
    graph.metadata |= build_metadata(layers.checkpoint)


def _build_decoder_graph(layers: LayerBuilder) -> None:
    """After the first step, each KV cache is [1, the heads of all layers, tokens, head size]."""
    graph, dimensions = layers.graph, layers.dimensions
    tokens = graph.add_input("tokens", np.int64, [1, "tokens"])
    past_keys = graph.add_input("in_n_layer_self_k_cache", np.float32, _PAST_SHAPE)
    past_values = graph.add_input("in_n_layer_self_v_cache", np.float32, _PAST_SHAPE)
    packed_shape: Shape = [1, compute_packed_width(dimensions), FRAME_AXIS]
    packed_cache = graph.add_input("n_layer_cross_k", np.float32, packed_shape)
    graph.add_input("n_layer_cross_v", np.float32, [1, 1, 1, FRAME_AXIS])
    offset = graph.add_input("offset", np.int64, [1])

    keys_by_layer = _split_kv_cache(layers, past_keys, offset)
    values_by_layer = _split_kv_cache(layers, past_values, offset)
    last_token_index = graph.add_constant([-1])
    inputs = DecoderInputs(
        tokens=tokens,
        offset=graph.add_node("Squeeze", offset),
        logits_start=last_token_index,
        past_kv_cache={
            index: KeysAndValues(keys, values_by_layer[index])
            for index, keys in keys_by_layer.items()
        },
        cross_attention_cache=unpack_cache(graph, dimensions, packed_cache),
    )
    outputs = build_decoder(layers, inputs, allow_timestamps=True)
    graph.add_output(outputs.logits, "logits", [1, 1, dimensions.vocabulary_size])
    # A decoder without self-attention heads returns the caches unchanged.
    present = list(outputs.present_kv_cache.values()) or [KeysAndValues(past_keys, past_values)]
    present_keys = graph.add_node("Concat", *(layer.keys for layer in present), axis=1)
    present_values = graph.add_node("Concat", *(layer.values for layer in present), axis=1)
    graph.add_output(present_keys, "out_n_layer_self_k_cache", _PRESENT_SHAPE)
    graph.add_output(present_values, "out_n_layer_self_v_cache", _PRESENT_SHAPE)
    graph.add_output(
        gather_alignment_weights(layers, outputs),
        "cross_attention_weights",
        [1, len(layers.checkpoint.resolve_alignment_heads()), "tokens", FRAME_AXIS],
    )


def _split_kv_cache(layers: LayerBuilder, cache: str, offset: str) -> dict[int, str]:
    """Split the first `offset` tokens of the key or value `cache` by layer index."""
    graph, head_counts = layers.graph, layers.dimensions.self_attention_head_counts
    if not head_counts:
        return {}
    split_sizes = list(head_counts.values())
    cache = graph.add_node("Slice", cache, [0], offset, [2])
    cache = graph.add_reshape(cache, [1, sum(split_sizes), -1, layers.dimensions.head_size])
    tensors = graph.add_multi_output_node("Split", len(split_sizes), cache, split_sizes, axis=1)
    return dict(zip(head_counts, tensors, strict=True))
