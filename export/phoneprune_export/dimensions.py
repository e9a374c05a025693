"""The architecture of a Whisper model, derived from the names and shapes of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from phoneprune_export.arrays import FloatArray
from phoneprune_export.weight_names import (
    DECODER_POSITIONS,
    EMBEDDING,
    MEL_FILTERS,
    PROJECTION,
    is_feed_forward,
)

ENCODER_POSITION_COUNT = 1500  # encoder frames in a 30 s window; the same for every Whisper

_BLOCK_TYPES = {"encoder": ("attention", "feed"), "decoder": ("attention", "cross", "feed")}


@dataclass(frozen=True)
class ModelDimensions:
    """The sizes of a model. After structured pruning, each block has its own width.

    A *unit* is what structured pruning removes: an attention head or a feed-forward neuron.
    """

    mel_bin_count: int
    model_width: int
    head_size: int
    encoder_layer_count: int
    decoder_layer_count: int
    vocabulary_size: int
    text_position_count: int  # the decoder's context length
    has_tied_embedding: bool  # the embedding is also the output projection
    unit_counts: Mapping[str, int]  # heads or neurons by block name, in execution order

    @property
    def encoder_layers(self) -> list[str]:
        """The name prefixes of the encoder's layers, in order."""
        return _list_layers("encoder", self.encoder_layer_count)

    @property
    def decoder_layers(self) -> list[str]:
        """The name prefixes of the decoder's layers, in order."""
        return _list_layers("decoder", self.decoder_layer_count)

    @property
    def blocks(self) -> list[str]:
        """The names of the attention and feed-forward blocks, in execution order."""
        return list(self.unit_counts)

    @property
    def token_merging_layer(self) -> str:
        """The encoder layer that token merging follows.

        A later layer saves less time and costs about as much accuracy.
        """
        return self.encoder_layers[max(self.encoder_layer_count // 6 - 1, 0)]

    @property
    def self_attention_head_counts(self) -> dict[int, int]:
        """The decoder's self-attention heads by layer index, omitting layers without any."""
        return self._count_decoder_heads("attention")

    @property
    def cross_attention_head_counts(self) -> dict[int, int]:
        """The cross-attention heads by layer index, omitting layers without any."""
        return self._count_decoder_heads("cross")

    def get_unit_size(self, block: str) -> int:
        """Return the number of channels in one head or neuron of `block`."""
        return _get_unit_size(block, self.head_size)

    def _count_decoder_heads(self, block_type: str) -> dict[int, int]:
        counts = [self.unit_counts[f"{layer}.{block_type}"] for layer in self.decoder_layers]
        return {index: count for index, count in enumerate(counts) if count}


def infer_dimensions(weights: Mapping[str, FloatArray], head_size: int) -> ModelDimensions:
    """Derive the dimensions from `weights`. No shape determines `head_size`."""
    layer_counts = {stack: _count_layers(weights, stack) for stack in _BLOCK_TYPES}
    unit_counts = {}
    for stack, block_types in _BLOCK_TYPES.items():
        for layer in _list_layers(stack, layer_counts[stack]):
            for block_type in block_types:
                block = f"{layer}.{block_type}"
                channel_count = weights[f"{block}.out.weight"].shape[1]
                unit_counts[block] = channel_count // _get_unit_size(block, head_size)
    vocabulary_size, model_width = weights[EMBEDDING].shape
    return ModelDimensions(
        mel_bin_count=len(weights[MEL_FILTERS]),
        model_width=model_width,
        head_size=head_size,
        encoder_layer_count=layer_counts["encoder"],
        decoder_layer_count=layer_counts["decoder"],
        vocabulary_size=vocabulary_size,
        text_position_count=len(weights[DECODER_POSITIONS]),
        has_tied_embedding=PROJECTION not in weights,
        unit_counts=unit_counts,
    )


def _count_layers(weights: Mapping[str, FloatArray], stack: str) -> int:
    return sum(name.startswith(stack) and name.endswith(".feed.up.weight") for name in weights)


def _list_layers(stack: str, layer_count: int) -> list[str]:
    return [f"{stack}.layers.{index}" for index in range(layer_count)]


def _get_unit_size(block: str, head_size: int) -> int:
    return 1 if is_feed_forward(block) else head_size
