"""Structured pruning: remove whole heads and neurons, by Optimal Brain Surgeon on column groups.

A unit is an attention head or a feed-forward neuron. It is a group of columns of its block's output
projection, and a group of rows of the block's input projections.
"""

from dataclasses import replace

import torch
from torch import Tensor

from phoneprune_edge.calibration.factors import KfacFactors
from phoneprune_edge.compression.kfac_operator import (
    shrink_input_eigenvalues,
    shrink_output_eigenvalues,
    shrink_output_scale,
)

_NEURONS_PER_STEP = 32


def rank_units(
    weight: Tensor, factors: KfacFactors, unit_multipliers: Tensor, protected_units: list[int]
) -> tuple[Tensor, Tensor]:
    """Return the units in their order of removal, and the loss that each then adds.

    `weight` is the output projection. A unit's loss is what remains after the other columns are
    refitted, times the square of its multiplier. `protected_units` come last, at an infinite loss.
    """
    unit_size = weight.shape[1] // len(unit_multipliers)
    units_per_step = _NEURONS_PER_STEP if unit_size == 1 else 1
    columns = _whiten_outputs(weight, factors).T.cpu()
    inverse_root = _compute_input_root(factors, exponent=-1)
    inverse_hessian = (inverse_root @ inverse_root.T).cpu()
    loss_weights, remaining_units = (
        unit_multipliers.cpu().square(),
        torch.arange(len(unit_multipliers)),
    )
    loss_weights[protected_units] = torch.inf
    order, losses = [], []
    while len(remaining_units):
        individual_losses = _compute_individual_losses(columns, inverse_hessian, unit_size)
        ranking = (individual_losses * loss_weights[remaining_units]).argsort()
        removed, kept = ranking[:units_per_step], ranking[units_per_step:].sort().values
        removed_channels = expand_to_channels(removed, unit_size)
        kept_channels = expand_to_channels(kept, unit_size)
        removed_block = inverse_hessian[removed_channels][:, removed_channels]
        cross_block = inverse_hessian[removed_channels][:, kept_channels]
        removed_columns = columns[removed_channels]
        # The step's joint loss is divided among its units in proportion to their individual losses.
        joint_loss = (torch.linalg.solve(removed_block, removed_columns) * removed_columns).sum()
        fractions = individual_losses[removed] / individual_losses[removed].sum()
        order.append(remaining_units[removed])
        losses.append((joint_loss + 1e-30) * fractions * loss_weights[order[-1]])
        # The OBS update of the weights, and the Schur complement of the inverse Hessian.
        update = torch.linalg.solve(removed_block, cross_block)
        columns = columns[kept_channels].addmm_(update.T, removed_columns, alpha=-1)
        inverse_hessian = inverse_hessian[kept_channels][:, kept_channels]
        inverse_hessian.addmm_(cross_block.T, update, alpha=-1)
        remaining_units = remaining_units[kept]
    return torch.cat(order), torch.cat(losses)


def expand_to_channels(units: Tensor, unit_size: int) -> Tensor:
    """Return the channel indices of `units`."""
    return (units[:, None] * unit_size + torch.arange(unit_size)).flatten()


def solve_kept_columns(weight: Tensor, factors: KfacFactors, kept_channels: Tensor) -> Tensor:
    """Return the columns on `kept_channels` that best reproduce `weight`, by least squares."""
    root, scale = _compute_input_root(factors, exponent=1), factors.input_factor.scale
    right_hand_side = root[kept_channels] @ (root.T @ (weight * scale).T)
    kept_correlation = root[kept_channels] @ root[kept_channels].T
    solution = torch.linalg.solve(kept_correlation.cpu(), right_hand_side.cpu())
    return solution.T.to(weight.device).contiguous() / scale[kept_channels]


def slice_input_factors(factors: KfacFactors, channels: Tensor) -> KfacFactors:
    """Return the factors of a layer that has only these input `channels`."""
    input_factor = factors.input_factor.select_channels(channels)
    return replace(factors, input_factor=input_factor, input_mean=factors.input_mean[channels])


def slice_output_factors(factors: KfacFactors, channels: Tensor) -> KfacFactors:
    """Return the factors of a layer that has only these output `channels`."""
    return replace(factors, output_factor=factors.output_factor.select_channels(channels))


def _compute_individual_losses(columns: Tensor, inverse_hessian: Tensor, unit_size: int) -> Tensor:
    """Return each unit's OBS saliency, trace([H⁻¹]ᵤᵤ⁻¹ · Wᵤ·Wᵤᵀ), were it removed alone."""
    unit_columns = columns.unflatten(0, (-1, unit_size))
    blocks = inverse_hessian.view(len(unit_columns), unit_size, -1, unit_size)
    diagonal_blocks = blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    solution = torch.linalg.solve(diagonal_blocks, unit_columns @ unit_columns.mT)
    return solution.diagonal(dim1=1, dim2=2).sum(1) + 1e-30


def _whiten_outputs(weight: Tensor, factors: KfacFactors) -> Tensor:
    """Return `weight` in coordinates where G is the identity and H has a unit diagonal."""
    outputs = factors.output_factor
    scaled = weight * factors.input_factor.scale * shrink_output_scale(outputs)
    if outputs.eigenvectors is None:
        return scaled
    return (outputs.eigenvectors.float() * shrink_output_eigenvalues(outputs) ** 0.5).T @ scaled


def _compute_input_root(factors: KfacFactors, exponent: int) -> Tensor:
    """Return R, where R·Rᵀ is the inputs' correlation matrix to the power `exponent`."""
    inputs = factors.input_factor
    assert inputs.eigenvectors is not None
    return inputs.eigenvectors.float() * shrink_input_eigenvalues(inputs) ** (exponent / 2)
