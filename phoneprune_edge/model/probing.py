"""Measurements on a few clips for padding compression and SmoothQuant."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from phoneprune_edge.model.blocks import Attention
from phoneprune_edge.model.whisper import ModelInput, Whisper, record_activations
from phoneprune_export.transforms.padding_compression import PaddingProfile
from phoneprune_export.transforms.smoothquant import ChannelRange
from phoneprune_export.weight_names import is_feed_forward
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_PROBE_SAMPLES = 3 * SAMPLE_RATE // 2  # short, so that nearly every position holds padding
_PROBE_CLIP_COUNT = 2
_PROBE_TOKEN_COUNT = 5
_ENCODER_QUERY_STRIDE = 4


@torch.no_grad()
def profile_padding(
    model: Whisper, clips: Sequence[Samples], sot_sequence: list[int]
) -> PaddingProfile:
    """Measure each position's hidden states, and the attention that it receives, as padding."""
    clip_states, encoder_attention, cross_attention = [], [], []
    for clip in clips[:_PROBE_CLIP_COUNT]:
        probe = ModelInput(clip[:_PROBE_SAMPLES], sot_sequence, padding_compression=None)
        encoder_output, states, attention_by_block = _probe_encoder(model, probe)
        clip_states.append(states)
        encoder_attention += attention_by_block
        cross_attention += _probe_decoder(model, probe, encoder_output)
    states = torch.stack(clip_states).mean(0)
    attention = torch.stack(cross_attention).mean(0)
    if encoder_attention:
        attention += torch.stack(encoder_attention).mean(0)
    distances = torch.cdist(states, states).square().fill_diagonal_(0) / states.shape[1]
    return PaddingProfile(distances.numpy(), attention.numpy())


@torch.no_grad()
def measure_activation_ranges(model: Whisper, clips: Sequence[Samples]) -> dict[str, ChannelRange]:
    """Return the range of each input channel of each matrix on `clips`, by matrix name.

    The decoder gets a dummy token, so only the matrices that run on encoder frames are valid.
    """
    linear_layers = model.get_linear_layers()
    extrema: dict[str, list[Tensor]] = {name: [] for name in linear_layers}

    def record_extrema(name: str, inputs: Tensor, _: Tensor) -> None:
        extrema[name] += [inputs.amin(0), inputs.amax(0)]

    with record_activations(linear_layers, record_extrema):
        for samples in clips:
            model.compute_logits(samples, [0])
    ranges = {}
    for name, tensors in extrema.items():
        stacked = torch.stack(tensors)
        ranges[name] = ChannelRange(low=stacked.amin(0).numpy(), high=stacked.amax(0).numpy())
    return ranges


def _probe_encoder(model: Whisper, probe: ModelInput) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the output, all layers' normalized states concatenated, and each block's attention."""
    hidden, _, context = model.embed([probe])
    layer_states, attention_by_block = [], []
    for name, block in model.encoder.items():
        if isinstance(block, Attention):
            normalized = block.norm(hidden)
            query_input = normalized[::_ENCODER_QUERY_STRIDE]
            attention_by_block.append(_compute_mean_attention(block, query_input, normalized))
        hidden = block(hidden, context)
        if is_feed_forward(name):
            layer_states.append(functional.layer_norm(hidden, hidden.shape[1:]))
    return model.encoder_norm(hidden), torch.cat(layer_states, dim=1), attention_by_block


def _probe_decoder(model: Whisper, probe: ModelInput, encoder_output: Tensor) -> list[Tensor]:
    """Decode a few tokens greedily, and return each cross-attention block's mean attention."""
    hidden, context = model.embed([probe])[1:]
    for _ in range(_PROBE_TOKEN_COUNT):
        logits = model.decode(hidden, replace(context, encoder_output=encoder_output))
        probe = replace(probe, tokens=[*probe.tokens, int(logits[-1].argmax())])
        hidden, context = model.embed([probe])[1:]
    context = replace(context, encoder_output=encoder_output)
    attention_by_block = []
    for block in model.decoder.values():
        if isinstance(block, Attention) and block.is_cross_attention:
            attention = _compute_mean_attention(block, block.norm(hidden), encoder_output)
            attention_by_block.append(attention)
        hidden = block(hidden, context)
    return attention_by_block


def _compute_mean_attention(block: Attention, query_input: Tensor, key_input: Tensor) -> Tensor:
    """Return the attention weight of each key, averaged over heads and queries."""
    queries = block.split_heads(block.query(query_input))
    keys = block.split_heads(block.key(key_input))
    return (queries @ keys.mT * block.head_size**-0.5).softmax(-1).mean((0, 1, 2))
