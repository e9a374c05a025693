"""Forward passes that expose each linear layer's input and output gradient."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from phoneprune_edge.model.blocks import BatchContext
from phoneprune_edge.model.hardware import autocast_matmuls
from phoneprune_edge.model.whisper import ModelInput, Whisper, record_activations

# Receives a layer's name, its input and its output's gradient, each [positions, channels].
GradientCallback = Callable[[str, Tensor, Tensor], None]

_MAX_ACCUMULATOR_BYTES = 7 << 29  # 3.5 GiB for one pass over the audio


def run_forward(model: Whisper, batch: Sequence[ModelInput]) -> tuple[Tensor, BatchContext]:
    """Return the logits under teacher forcing, and the context that holds the encoder output."""
    audio, text, context = model.embed(batch)
    with autocast_matmuls():
        context = model.encode(audio.requires_grad_(torch.is_grad_enabled()), context)
        return model.decode(text.requires_grad_(torch.is_grad_enabled()), context), context


def trace_gradients(
    model: Whisper,
    batch: Sequence[ModelInput],
    layers: dict[str, nn.Linear],
    callback: GradientCallback,
) -> tuple[Tensor, BatchContext]:
    """As `run_forward`; a backward pass from its results calls `callback` for each of `layers`."""

    def register_gradient_hook(name: str, inputs: Tensor, outputs: Tensor) -> None:
        saved_inputs = [inputs.detach()]  # popped, or it would live as long as the logits
        outputs.register_hook(lambda gradient: callback(name, saved_inputs.pop(), gradient))

    with record_activations(layers, register_gradient_hook):
        return run_forward(model, batch)


def group_layers_by_memory(model: Whisper) -> Iterator[dict[str, nn.Linear]]:
    """Yield the linear layers in groups whose covariance matrices fit in memory together."""
    group: dict[str, nn.Linear] = {}
    group_bytes = 0
    for name, layer in model.get_linear_layers().items():
        layer_bytes = 4 * (layer.in_features**2 + min(layer.weight.shape) ** 2)
        if group and group_bytes + layer_bytes > _MAX_ACCUMULATOR_BYTES:
            yield group
            group, group_bytes = {}, 0
        group[name] = layer
        group_bytes += layer_bytes
    yield group
