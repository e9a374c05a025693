"""Steps that all targets share: selecting each graph's precision and creating the manifest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.layers import LayerBuilder, Precision
from phoneprune_export.transforms.dead_units import remove_dead_units
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_export.transforms.variable_rate import fold_input_scales, round_vectors
from phoneprune_export.weight_names import runs_on_encoder_frames
from phoneprune_runtime.artifact.manifest import TOKEN_CODES_INPUT, Manifest

FRAME_AXIS = "rows"  # the name of the encoder-frame axis in the graphs' inputs and outputs


def create_layer_builders(
    checkpoint: Checkpoint,
    encoder_graph: GraphBuilder,
    decoder_graph: GraphBuilder,
    decoder_precision: Precision,
) -> tuple[LayerBuilder, LayerBuilder]:
    """Return the encoder's and the decoder's builder, for `checkpoint` without its dead units.

    Unless `decoder_precision` is "float", SmoothQuant should be applied to `checkpoint`.
    """
    checkpoint = drop_incompatible_quantization(remove_dead_units(checkpoint), decoder_precision)
    if decoder_precision == "group_wise":
        checkpoint = fold_input_scales(checkpoint)
    if decoder_precision != "float" and checkpoint.has_variable_rate_tensors:
        checkpoint = round_vectors(checkpoint)
    encoder_precision: Precision = "float" if decoder_precision == "float" else "per_channel"
    return (
        LayerBuilder(encoder_graph, checkpoint, encoder_precision),
        LayerBuilder(decoder_graph, checkpoint, decoder_precision),
    )


def drop_incompatible_quantization(
    checkpoint: Checkpoint, decoder_precision: Precision
) -> Checkpoint:
    """Drop the decoder's group-wise quantized tensors for a per-channel decoder.

    Export then quantizes those matrices from their float weights.
    """
    if decoder_precision != "per_channel":
        return checkpoint
    compatible_tensors = {
        name: tensor
        for name, tensor in checkpoint.quantized_tensors.items()
        if tensor.is_variable_rate or runs_on_encoder_frames(name)
    }
    return replace(checkpoint, quantized_tensors=compatible_tensors)


def create_manifest(
    decoder: LayerBuilder,
    compression: PaddingCompression,
    graphs: Iterable[GraphBuilder],
    tokenizer_bytes: int,
) -> Manifest:
    """Describe an artifact whose `graphs` are complete."""
    checkpoint = decoder.checkpoint
    component_sizes = sum((graph.component_sizes for graph in graphs), Counter())
    token_codes_offset = decoder.graph.metadata.get(TOKEN_CODES_INPUT)
    return Manifest(
        source=checkpoint.source,
        languages=checkpoint.languages,
        special_tokens=checkpoint.special_tokens,
        max_tokens=checkpoint.dimensions.text_position_count,
        is_quantized=decoder.precision != "float",
        padding_compression=compression.config.to_stored_fields() if compression.config else None,
        can_translate=supports_translation(checkpoint),
        alignment_heads=checkpoint.resolve_alignment_heads(),
        sizes_bytes={**component_sizes, "tokenizer": tokenizer_bytes},
        pruning=checkpoint.pruning_metadata,
        embedding_offset_bytes=None if token_codes_offset is None else int(token_codes_offset),
    )


def supports_translation(checkpoint: Checkpoint) -> bool:
    """Return whether the artifact may offer the translate task.

    Pruning calibrates only the default task, and a decoder shallower than its encoder (turbo)
    was not trained to translate.
    """
    special_tokens, dimensions = checkpoint.special_tokens, checkpoint.dimensions
    if special_tokens.always_translates:
        return True
    return (
        special_tokens.translate is not None
        and dimensions.decoder_layer_count >= dimensions.encoder_layer_count
        and not checkpoint.pruning_metadata
    )


def format_metadata_list(values: Iterable[object]) -> str:
    """Join `values` with commas, for a graph's metadata."""
    return ",".join(map(str, values))
