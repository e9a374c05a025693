"""The attention and feed-forward blocks of the torch Whisper.

A batch is the concatenation of its sequences along the first axis, so nothing is padded.
"""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from phoneprune_export import weight_names
from phoneprune_export.dimensions import ModelDimensions

_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(frozen=True)
class BatchContext:
    """What attention and token merging need besides the hidden states. Lists are by sequence."""

    key_biases: list[Tensor]  # the log of each encoder frame's multiplicity
    token_counts: list[int]
    pair_loudness: list[Tensor]  # of the leading pairs of frames, which token merging may merge
    encoder_output: Tensor | None = None  # None until the encoder has run

    @property
    def frame_counts(self) -> list[int]:
        return [len(key_bias) for key_bias in self.key_biases]


class Attention(nn.Module):
    """A self- or cross-attention block, with its layer normalization and residual connection."""

    def __init__(self, weights: dict[str, Tensor], name: str, head_size: int) -> None:
        super().__init__()
        self.norm = create_layer_norm(weights, f"{name}.norm")
        self.query = _create_linear(weights, f"{name}.query")
        self.key = _create_linear(weights, f"{name}.key")
        self.value = _create_linear(weights, f"{name}.value")
        self.out = _create_linear(weights, f"{name}.out")
        self.head_size = head_size
        self.is_cross_attention = weight_names.is_cross_attention(name)
        self.is_causal = weight_names.is_decoder_self_attention(name)
        self._is_in_encoder = weight_names.is_in_encoder(name)

    def split_heads(self, projected: Tensor) -> Tensor:
        """Reshape [positions, heads * head size] to [1, heads, positions, head size]."""
        return projected.unflatten(-1, (-1, self.head_size)).transpose(0, 1)[None]

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        normalized = self.norm(hidden)
        key_input = context.encoder_output if self.is_cross_attention else normalized
        query_counts = context.frame_counts if self._is_in_encoder else context.token_counts
        key_counts = context.token_counts if self.is_causal else context.frame_counts
        sequences = zip(
            self.query(normalized).split(query_counts),
            self.key(key_input).split(key_counts),
            self.value(key_input).split(key_counts),
            context.key_biases,
            strict=True,
        )
        attended = [self._attend_sequence(*sequence) for sequence in sequences]
        return hidden + self.out(torch.cat(attended))

    def _attend_sequence(
        self, query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor
    ) -> Tensor:
        query, key, value = self.split_heads(query), self.split_heads(key), self.split_heads(value)
        key_bias = key_bias.to(query.dtype)
        if self._is_in_encoder and query.is_cpu and query.dtype == torch.bfloat16:
            # torch's fused kernel takes more than twice as long in this case.
            scores = torch.baddbmm(key_bias, query[0], key[0].mT, alpha=self.head_size**-0.5)
            attended = scores.softmax(-1) @ value[0]
        else:
            mask = None if self.is_causal else key_bias[None, None, None]
            attended = functional.scaled_dot_product_attention(
                query, key, value, mask, is_causal=self.is_causal
            )[0]
        return attended.transpose(0, 1).flatten(1)


class FeedForward(nn.Module):
    """A feed-forward block, with its layer normalization and residual connection."""

    def __init__(self, weights: dict[str, Tensor], name: str) -> None:
        super().__init__()
        self.norm = create_layer_norm(weights, f"{name}.norm")
        self.up = _create_linear(weights, f"{name}.up")
        self.out = _create_linear(weights, f"{name}.out")

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        return hidden + self.out(functional.gelu(self.up(self.norm(hidden))))


class BiasOnlyBlock(nn.Module):
    """A block whose heads or neurons have all been pruned, which leaves its output bias."""

    def __init__(self, weights: dict[str, Tensor], name: str) -> None:
        super().__init__()
        self.bias = weights[f"{name}.out.bias"]

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        return hidden + self.bias


Block = Attention | FeedForward | BiasOnlyBlock


def create_block(weights: dict[str, Tensor], name: str, dimensions: ModelDimensions) -> Block:
    """Return the block `name`, whose frozen parameters share the memory of `weights`."""
    if not dimensions.unit_counts[name]:
        return BiasOnlyBlock(weights, name)
    if weight_names.is_feed_forward(name):
        return FeedForward(weights, name)
    return Attention(weights, name, dimensions.head_size)


def create_layer_norm(weights: dict[str, Tensor], name: str) -> nn.LayerNorm:
    layer_norm = nn.LayerNorm(len(weights[f"{name}.weight"]), device="meta")
    return _assign_parameters(layer_norm, weights, name)


def _create_linear(weights: dict[str, Tensor], name: str) -> nn.Linear:
    output_count, input_count = weights[f"{name}.weight"].shape
    return _assign_parameters(nn.Linear(input_count, output_count, device="meta"), weights, name)


def _assign_parameters(module: _Module, weights: dict[str, Tensor], name: str) -> _Module:
    state = {"weight": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}
    module.load_state_dict(state, assign=True)
    return module.requires_grad_(False)
