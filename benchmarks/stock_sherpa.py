"""A baseline export for sherpa-onnx: traced from torch, with dynamic int8 on every MatMul.

sherpa-onnx's export script is not a package, so this implements the interface that it documents.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn
from torch.nn import functional

from phoneprune_edge.model.loading import load_model
from phoneprune_export.targets import sherpa

_DYNAMIC_AXES = {
    "mel": {2: "F"},
    "tokens": {1: "n"},
    "cross_keys": {2: "T"},
    "cross_values": {2: "T"},
}


def _compute_attention(
    block: Any, hidden: Tensor, keys: Tensor, values: Tensor, mask: Tensor | float = 0
) -> Tensor:
    def split_heads(tensor: Tensor) -> Tensor:
        return tensor.reshape(1, -1, block.num_heads, block.head_dim).transpose(1, 2)

    queries = split_heads(block.q_proj(hidden) * block.scaling)
    keys, values = split_heads(keys), split_heads(values)
    context = (queries @ keys.transpose(2, 3) + mask).softmax(-1) @ values
    return block.out_proj(context.transpose(1, 2).flatten(2))


def _apply_feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    return hidden + layer.fc2(functional.gelu(layer.fc1(layer.final_layer_norm(hidden))))


def _run_encoder(network: Any, mel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-attention keys and values of every decoder layer."""
    encoder = network.model.encoder
    hidden = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(mel)))).transpose(1, 2)
    hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
    for layer in encoder.layers:
        block, normalized = layer.self_attn, layer.self_attn_layer_norm(hidden)
        keys, values = block.k_proj(normalized), block.v_proj(normalized)
        hidden = hidden + _compute_attention(block, normalized, keys, values)
        hidden = _apply_feed_forward(layer, hidden)
    hidden = encoder.layer_norm(hidden)
    cross_blocks = [layer.encoder_attn for layer in network.model.decoder.layers]
    cross_keys = torch.stack([block.k_proj(hidden) for block in cross_blocks])
    cross_values = torch.stack([block.v_proj(hidden) for block in cross_blocks])
    return cross_keys, cross_values


def _run_decoder(
    network: Any,
    tokens: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    cross_keys: Tensor,
    cross_values: Tensor,
    offset: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, and the KV cache with the entries of `tokens` written at `offset`."""
    decoder = network.model.decoder
    start: Any = offset[0]  # a tensor, so that the trace keeps it dynamic
    end = start + tokens.shape[1]

    def update_cache(cache: Tensor, layer_index: int, entries: Tensor) -> Tensor:
        return torch.cat([cache[layer_index, :, :start], entries, cache[layer_index, :, end:]], 1)

    positions = torch.arange(start, end)
    hidden = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]
    causal_mask = (torch.arange(end) > positions[:, None]) * -1e9
    present_keys, present_values = [], []
    for index, layer in enumerate(decoder.layers):
        block, normalized = layer.self_attn, layer.self_attn_layer_norm(hidden)
        keys = update_cache(past_keys, index, block.k_proj(normalized))
        values = update_cache(past_values, index, block.v_proj(normalized))
        present_keys.append(keys)
        present_values.append(values)
        hidden = hidden + _compute_attention(
            block, normalized, keys[:, :end], values[:, :end], causal_mask
        )
        normalized = layer.encoder_attn_layer_norm(hidden)
        hidden = hidden + _compute_attention(
            layer.encoder_attn, normalized, cross_keys[index], cross_values[index]
        )
        hidden = _apply_feed_forward(layer, hidden)
    logits = network.proj_out(decoder.layer_norm(hidden))
    return logits, torch.stack(present_keys), torch.stack(present_values)


class _TraceableModule(nn.Module):
    """Wraps a function of `network`, so that the tracer exports its weights as initializers."""

    def __init__(self, network: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.network = network
        self._function = function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._function(self.network, *inputs)


def _export_quantized(module: nn.Module, example_inputs: dict[str, Tensor], path: Path) -> None:
    torch.onnx.export(
        module,
        tuple(example_inputs.values()),
        path,
        input_names=list(example_inputs),
        dynamic_axes={name: axes for name, axes in _DYNAMIC_AXES.items() if name in example_inputs},
        opset_version=17,
        dynamo=False,
    )
    quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], weight_type=QuantType.QInt8)


@torch.no_grad()
def export_stock_sherpa(model: str, output_directory: Path) -> None:
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model).eval()
    # A projection that is tied to the embedding would not be quantized.
    network.proj_out.weight = nn.Parameter(network.proj_out.weight.clone())
    config = network.config
    mel = torch.zeros(1, config.num_mel_bins, 200)
    cross_keys, cross_values = _run_encoder(network, mel)
    cache_shape = (config.decoder_layers, 1, config.max_target_positions, config.d_model)
    decoder_inputs = {
        "tokens": torch.tensor([[1, 2]]),
        "keys": torch.zeros(cache_shape),
        "values": torch.zeros(cache_shape),
        "cross_keys": cross_keys,
        "cross_values": cross_values,
        "offset": torch.tensor([1]),
    }
    output_directory.mkdir()
    encoder_path = output_directory / sherpa.ENCODER_FILE
    decoder_path = output_directory / sherpa.DECODER_FILE
    _export_quantized(_TraceableModule(network, _run_encoder), {"mel": mel}, encoder_path)
    _export_quantized(_TraceableModule(network, _run_decoder), decoder_inputs, decoder_path)

    checkpoint = load_model(model)
    encoder = onnx.load(encoder_path)
    metadata = sherpa.build_metadata(checkpoint) | {"n_alignment_heads": "0"}
    onnx.helper.set_model_props(encoder, metadata)
    onnx.save(encoder, encoder_path)
    (output_directory / sherpa.TOKENS_FILE).write_bytes(sherpa.build_token_table(checkpoint))
