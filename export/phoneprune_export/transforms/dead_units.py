"""Removal of dead units: heads and neurons whose input or output weights are all masked."""

import math
from dataclasses import replace

import numpy as np

from phoneprune_export.arrays import BoolArray, FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import is_feed_forward, list_input_projections


def remove_dead_units(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` without its dead units. The model's output does not change."""
    if checkpoint.quantized_tensors:  # from a compression plan, which removes units itself
        return checkpoint
    weights, masks = dict(checkpoint.weights), dict(checkpoint.masks)
    kept_unit_indices = dict(checkpoint.kept_unit_indices)
    for block in checkpoint.dimensions.blocks:
        if f"{block}.out.weight" not in masks:
            continue
        is_kept = _find_live_units(checkpoint, block)
        is_kept[checkpoint.list_protected_heads(block)] = True
        channel_mask = is_kept.repeat(checkpoint.dimensions.get_unit_size(block))
        _slice_block(weights, masks, block, channel_mask)
        source_indices = checkpoint.get_source_unit_indices(block)
        kept_unit_indices[block] = np.compress(is_kept, source_indices).tolist()
    return replace(checkpoint, weights=weights, masks=masks, kept_unit_indices=kept_unit_indices)


def _find_live_units(checkpoint: Checkpoint, block: str) -> BoolArray:
    """Return whether each unit of `block` has both a nonzero input and a nonzero output weight."""
    unit_size = checkpoint.dimensions.get_unit_size(block)
    input_weight = checkpoint.weights[f"{list_input_projections(block)[-1]}.weight"]
    output_weight = checkpoint.weights[f"{block}.out.weight"]
    has_input = input_weight.any(axis=1).reshape(-1, unit_size).any(axis=1)
    has_output = output_weight.any(axis=0).reshape(-1, unit_size).any(axis=1)
    return np.array(has_input & has_output)


def _slice_block(
    weights: dict[str, FloatArray], masks: dict[str, BoolArray], block: str, channel_mask: BoolArray
) -> None:
    """Replace the entries of `block` in `weights` and `masks` by the channels in `channel_mask`."""
    projections = list_input_projections(block)
    weight_name, bias_name = f"{block}.out.weight", f"{block}.out.bias"
    # A unit without input weights still outputs a constant, which moves into the output bias.
    constants = weights[f"{projections[-1]}.bias"][~channel_mask]
    if is_feed_forward(block):
        constants = _apply_gelu(constants)
    weights[bias_name] = weights[bias_name] + weights[weight_name][:, ~channel_mask] @ constants
    weights[weight_name] = weights[weight_name][:, channel_mask]
    masks[weight_name] = masks[weight_name][:, channel_mask]
    for projection in projections:
        for name in (f"{projection}.weight", f"{projection}.bias"):
            weights[name] = weights[name][channel_mask]
            if name in masks:
                masks[name] = masks[name][channel_mask]


def _apply_gelu(values: FloatArray) -> FloatArray:
    return np.array([x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in values], np.float32)
