"""Prune or quantize one matrix with ADMM, minimizing the loss that its K-FAC factors predict."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from phoneprune_edge.calibration.factors import KfacFactors
from phoneprune_edge.compression.kfac_operator import KfacOperator
from phoneprune_edge.compression.masks import compute_topk_mask, sample_indices

# The ADMM penalty ρ at each step.
_PRUNING_PENALTIES = np.geomspace(0.015, 1, 45).tolist()
_QUANTIZATION_PENALTIES = np.geomspace(0.03, 1, 30).tolist()
_CONJUGATE_GRADIENT_STEPS = 10
_THRESHOLD_SAMPLE_SIZE = 1 << 15  # enough for a threshold that the last step corrects


def prune_matrix(
    weight: Tensor, factors: KfacFactors, saliency_multiplier: Tensor, keep_count: int
) -> Tensor:
    """Return `weight` with `keep_count` non-zero entries, refitted to compensate for the rest.

    `saliency_multiplier` turns each weight's general saliency into its composite saliency.
    """
    operator = KfacOperator.from_factors(factors)
    weight_scale = operator.compute_weight_scale()
    original = weight * weight_scale
    sparse = _find_sparse_weights(original, operator, saliency_multiplier, keep_count)
    return solve_conjugate_gradient(original, operator, sparse) / weight_scale


def quantize_matrix(
    weight: Tensor, factors: KfacFactors, scales: Tensor, code_range: tuple[int, int]
) -> Tensor:
    """Return integer codes whose product with `scales` approximates `weight`.

    As in GPTQ, the quantization errors compensate for one another. Zeros stay zero.
    """
    operator = KfacOperator.from_factors(factors)
    weight_scale, mask = operator.compute_weight_scale(), weight != 0
    step_sizes = scales * weight_scale

    def round_to_nearest(candidate: Tensor, _step: int) -> Tensor:
        return candidate.div_(step_sizes).round_().clamp_(*code_range).mul_(mask).mul_(step_sizes)

    quantized = run_admm(weight * weight_scale, operator, _QUANTIZATION_PENALTIES, round_to_nearest)
    return quantized.div_(step_sizes).round_()


def run_admm(
    original: Tensor,
    operator: KfacOperator,
    penalties: Sequence[float],
    project: Callable[[Tensor, int], Tensor],
) -> Tensor:
    """Return the matrix in a constraint set that is nearest to `original` under `operator`.

    This is the alternating direction method of multipliers, with one step for each of `penalties`.
    `project(candidate, step)` projects onto the set, and may modify `candidate`.
    `step` counts from 1.
    """
    constrained, dual = original, torch.zeros_like(original)
    for step, penalty in enumerate(penalties, start=1):
        right_hand_side = (constrained - original).mul_(penalty).sub_(dual)
        inverse_eigenvalues = operator.compute_eigenvalues().add_(penalty).reciprocal_()
        unconstrained = operator.apply(right_hand_side, inverse_eigenvalues).add_(original)
        constrained = project(unconstrained.add(dual, alpha=1 / penalty), step)
        dual.add_(unconstrained.sub_(constrained), alpha=penalty)
    return constrained


def solve_conjugate_gradient(original: Tensor, operator: KfacOperator, weight: Tensor) -> Tensor:
    """Refit the non-zero entries of `weight` toward `original`, under `operator`."""
    mask, eigenvalues = weight != 0, operator.compute_eigenvalues()
    residual = direction = operator.apply(original - weight, eigenvalues) * mask
    squared_norm = residual.square().sum()
    for _ in range(_CONJUGATE_GRADIENT_STEPS):
        hessian_product = operator.apply(direction, eigenvalues) * mask
        step_size = squared_norm / (direction * hessian_product).sum().clamp(min=1e-30)
        weight = weight + step_size * direction
        residual = residual - step_size * hessian_product
        previous_squared_norm, squared_norm = squared_norm, residual.square().sum()
        direction = residual + squared_norm / previous_squared_norm.clamp(min=1e-30) * direction
    return weight


def _find_sparse_weights(
    original: Tensor, operator: KfacOperator, saliency_multiplier: Tensor, keep_count: int
) -> Tensor:
    """Prune gradually, so that a weight is scored after the others have compensated for removals.

    That is the correction which Optimal Brain Surgeon makes for one weight at a time.
    """
    step_count, drop_count = len(_PRUNING_PENALTIES), original.numel() - keep_count
    indices = sample_indices(original.numel(), _THRESHOLD_SAMPLE_SIZE)

    def apply_threshold(candidate: Tensor, step: int) -> Tensor:
        scores = candidate.abs().mul_(saliency_multiplier)
        if step == step_count:
            return candidate.mul_(compute_topk_mask(scores, keep_count))
        # A cubic schedule, which reaches the final sparsity at half of the steps.
        schedule = 1 - max(1 - 2 * step / step_count, 0) ** 3
        sparsity = schedule * drop_count / original.numel()
        threshold = float(np.quantile(scores.flatten()[indices].cpu().numpy(), sparsity))
        return candidate.mul_(scores >= threshold)

    return run_admm(original, operator, _PRUNING_PENALTIES, apply_threshold)
