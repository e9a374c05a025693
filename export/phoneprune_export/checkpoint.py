"""A Whisper model in memory: NumPy weights, its vocabulary and its compression state."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from phoneprune_export.arrays import BoolArray, FloatArray
from phoneprune_export.dimensions import ModelDimensions, infer_dimensions
from phoneprune_export.quantization import QuantizedTensor
from phoneprune_export.weight_names import (
    EMBEDDING,
    EMBEDDING_RESIDUAL,
    get_basis_name,
)
from phoneprune_runtime.artifact.vocabulary import SpecialTokens, Vocabulary


@dataclass(frozen=True)
class Checkpoint:
    """A source or pruned model. Derive a changed one with `dataclasses.replace`.

    `dimensions` is cached, so `weights` must not be reshaped in place.
    """

    source: str  # the hub name or directory name of the source model
    weights: dict[str, FloatArray]  # see `weight_names`; matrices are [outputs, inputs]
    head_size: int
    vocabulary: Vocabulary
    special_tokens: SpecialTokens
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]  # also suppressed, as the first text token only
    languages: list[str]
    alignment_heads: list[list[int]]  # [decoder layer, head], with the source model's indices
    masks: dict[str, BoolArray] = field(default_factory=dict)  # by weight name; True is kept
    # The source model's index of each remaining head or neuron, for blocks that have lost any.
    kept_unit_indices: dict[str, list[int]] = field(default_factory=dict)
    source_token_ids: list[int] | None = None  # by token id, if the vocabulary is trimmed
    token_merging_fraction: float = 0  # of the pairs of adjacent encoder frames
    is_smoothed: bool = False  # SmoothQuant has been applied
    # By matrix name. Export quantizes every other matrix to 8 bits. A matrix with an entry under
    # `get_basis_name` is the product of its own entry, [outputs, rank], and that one.
    quantized_tensors: dict[str, QuantizedTensor] = field(default_factory=dict)
    pruning_metadata: dict[str, Any] | None = None  # the configuration and calibration coverage

    @cached_property
    def dimensions(self) -> ModelDimensions:
        return infer_dimensions(self.weights, self.head_size)

    @property
    def has_variable_rate_tensors(self) -> bool:
        return any(tensor.is_variable_rate for tensor in self.quantized_tensors.values())

    def get_source_unit_indices(self, block: str) -> list[int]:
        """Return the index that each head or neuron of `block` has in the source model."""
        return self.kept_unit_indices.get(block, list(range(self.dimensions.unit_counts[block])))

    def get_bit_width(self, name: str) -> int:
        """Return the width of the codes with which the matrix or embedding `name` runs."""
        return self.quantized_tensors[name].bits if name in self.quantized_tensors else 8

    def get_basis(self, name: str) -> QuantizedTensor | None:
        """Return the [rank, inputs] factor of the matrix `name`, if it has low rank."""
        return self.quantized_tensors.get(get_basis_name(name))

    def resolve_alignment_heads(self) -> list[list[int]]:
        """Return the [layer, head] pairs for word timestamps, with this model's head indices.

        If the source model specifies none, return the later half of all cross-attention heads.
        """
        specified_heads, all_heads = [], []
        for layer_index, layer in enumerate(self.dimensions.decoder_layers):
            block = f"{layer}.cross"
            specified_heads += [[layer_index, head] for head in self._list_alignment_heads(block)]
            all_heads += [[layer_index, head] for head in range(self.dimensions.unit_counts[block])]
        return specified_heads or all_heads[len(all_heads) // 2 :]

    def list_protected_heads(self, block: str) -> list[int]:
        """Return the heads of `block` that pruning must keep: its alignment heads.

        If the source model specifies none, one head of the last cross-attention block is
        protected, so that the decoder still depends on the audio.
        """
        if self.alignment_heads:
            return self._list_alignment_heads(block)
        return [0] if block == f"{self.dimensions.decoder_layers[-1]}.cross" else []

    def dequantize(self) -> "Checkpoint":
        """Return a copy whose float weights equal the quantized ones that an artifact uses."""
        weights, tensors = dict(self.weights), self.quantized_tensors
        for name, tensor in tensors.items():
            if f"{name}.weight" not in weights:  # an embedding or a basis
                continue
            weight = tensor.dequantize()
            if basis := self.get_basis(name):
                weight = weight @ basis.dequantize()
            weights[f"{name}.weight"], weights[f"{name}.bias"] = weight, tensor.bias
        if EMBEDDING in tensors:
            weights[EMBEDDING] = tensors[EMBEDDING].dequantize()
        if EMBEDDING_RESIDUAL in tensors:
            weights[EMBEDDING] += tensors[EMBEDDING_RESIDUAL].dequantize()
        return replace(self, weights=weights)

    def _list_alignment_heads(self, block: str) -> list[int]:
        return [
            self.get_source_unit_indices(block).index(source_head)
            for layer_index, source_head in self.alignment_heads
            if block == f"decoder.layers.{layer_index}.cross"
        ]
