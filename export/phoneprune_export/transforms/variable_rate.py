"""Changes to the parameters around variable-rate tensors that precede graph construction."""

from dataclasses import replace

import numpy as np

from phoneprune_export.arrays import FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import (
    is_feed_forward,
    is_in_encoder,
    list_input_projections,
    runs_on_encoder_frames,
)

_SIGNIFICAND_BITS = 11  # as in float16, but with the range of float32


def fold_input_scales(checkpoint: Checkpoint) -> Checkpoint:
    """Move the decoder's input scales into the layers that produce those inputs.

    The group-wise kernel has no input scales, so each that remains costs a Mul: those after a
    GELU, and the embedding's. The output of `checkpoint.dequantize()` does not change.
    """
    weights, tensors = dict(checkpoint.weights), dict(checkpoint.quantized_tensors)
    for block in checkpoint.dimensions.blocks:
        if is_in_encoder(block):
            continue
        projections = list_input_projections(block)
        consumers_by_producer = {
            f"{block}.norm": [name for name in projections if not runs_on_encoder_frames(name)]
        }
        if not is_feed_forward(block):
            consumers_by_producer[projections[-1]] = [f"{block}.out"]
        for producer, consumers in consumers_by_producer.items():
            scales = tensors[consumers[0]].input_scales if consumers[0] in tensors else None
            if scales is None:
                continue
            for name in consumers:
                own_scales = tensors[name].input_scales if name in tensors else None
                if own_scales is None or (own_scales != scales).any():
                    raise ValueError(f"{name} must have the input_scales of {consumers[0]}")
                tensors[name] = replace(tensors[name], input_scales=np.ones_like(scales))
            if tensor := tensors.get(producer):
                tensors[producer] = replace(
                    tensor, scales=tensor.scales * scales[:, None], bias=tensor.bias * scales
                )
            else:
                for name in (f"{producer}.weight", f"{producer}.bias"):
                    weights[name] = (weights[name].T * scales).T
    return replace(checkpoint, weights=weights, quantized_tensors=tensors)


def round_vectors(checkpoint: Checkpoint) -> Checkpoint:
    """Zero the low significand bits of biases and layer normalizations, which then compress."""
    weights = {
        name: _round_significands(weight) if weight.ndim == 1 else weight
        for name, weight in checkpoint.weights.items()
    }
    tensors = {
        name: replace(tensor, bias=_round_significands(tensor.bias))
        for name, tensor in checkpoint.quantized_tensors.items()
    }
    return replace(checkpoint, weights=weights, quantized_tensors=tensors)


def _round_significands(values: FloatArray) -> FloatArray:
    significands, exponents = np.frexp(values)
    integers = np.rint(np.ldexp(significands, _SIGNIFICAND_BITS))
    return np.asarray(np.ldexp(integers, exponents - _SIGNIFICAND_BITS), np.float32)
