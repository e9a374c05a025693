"""Estimate a matrix's rate and distortion at each global step size, from a sample of weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phoneprune_edge.compression.error_feedback import TriangularFactor, round_entries
from phoneprune_edge.compression.masks import sample_indices
from phoneprune_edge.compression.rate_distortion import (
    MAX_CODES,
    PRUNING_THRESHOLD,
    WeightMetric,
    compute_input_scales,
    compute_row_steps,
)

BIT_WIDTHS = (8, 4)
# The step sizes that a plan may have. One step is about 0.06 bits a weight.
STEPS = (0.0, *(2e-6 * 2 ** (np.arange(160) / 16)).tolist())

_SIMULATED_INDICES = (0, *range(1, len(STEPS), 8), len(STEPS) - 1)  # the others are interpolated
_SAMPLE_SIZE = 1 << 15
_VARIANCE_CLASS_COUNT = 8


@dataclass(frozen=True)
class RateCurves:
    """Each field has the shape [BIT_WIDTHS, STEPS], and is a total over the matrix."""

    divergences: Tensor  # in nats per token
    entropy_bits: Tensor
    nonzero_counts: Tensor


def estimate_rate_curves(
    weights: Sequence[Tensor], metrics: Sequence[WeightMetric]
) -> list[RateCurves]:
    """Return the curves of each of `weights`, which share their input scales."""
    input_scales = {bits: compute_input_scales(weights, metrics, bits) for bits in BIT_WIDTHS}
    curves = []
    for weight, metric in zip(weights, metrics, strict=True):
        by_bits = [_simulate_rounding(weight, metric, input_scales[b], b) for b in BIT_WIDTHS]
        curves.append(RateCurves(*map(torch.tensor, np.stack(by_bits, axis=1))))
    return curves


def _simulate_rounding(
    weight: Tensor, metric: WeightMetric, input_scales: Tensor, bits: int
) -> NDArray[np.float64]:
    """Return [fields of `RateCurves`, STEPS]. Gaussian noise represents the error feedback."""
    unit_steps, min_steps = compute_row_steps(weight, metric, input_scales, bits)
    indices = sample_indices(weight.numel(), _SAMPLE_SIZE)
    target = weight / input_scales
    order = _estimate_variances(target / unit_steps[:, None]).flatten()[indices].argsort().cpu()
    rows, columns = indices[order] // weight.shape[1], indices[order] % weight.shape[1]
    costs = metric.outputs.diagonal[rows] * (metric.inputs.diagonal * input_scales)[columns]
    row_gains = _compute_feedback_gains(metric.outputs, unit_steps)
    column_gains = _compute_feedback_gains(metric.inputs, input_scales)
    noise_variances = (row_gains[rows] * column_gains[columns] - 1).clamp(min=0).cpu() / 12
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_SAMPLE_SIZE, generator=generator) * noise_variances.sqrt()
    values, costs = target[rows, columns].cpu(), costs.cpu()
    unit_steps, min_steps = unit_steps[rows].cpu(), min_steps[rows].cpu()

    means = []
    for index in _SIMULATED_INDICES:
        steps = (STEPS[index] * unit_steps).maximum(min_steps)
        targets = values / steps + noise
        codes = round_entries(targets, PRUNING_THRESHOLD, MAX_CODES[bits])
        divergence = ((targets - codes) * steps * costs).square().mean() / 2
        means.append([divergence, _compute_entropy(codes), (codes != 0).float().mean()])
    log_means = np.log(np.array(means, np.float64).T + 1e-30)
    interpolated = [np.interp(range(len(STEPS)), _SIMULATED_INDICES, row) for row in log_means]
    return weight.numel() * np.exp(interpolated)


def _estimate_variances(matrix: Tensor) -> Tensor:
    """Return each entry's variance, as the product of its row's and its column's."""
    squares = matrix.square_()
    row_variances = squares.mean(1, keepdim=True) + 1e-30
    return row_variances * squares.div_(row_variances).mean(0)


def _compute_feedback_gains(factor: TriangularFactor, steps: Tensor) -> Tensor:
    """Return the variance of each channel's total error, as a multiple of one rounding error's."""
    feedback = factor.rescale_feedback(steps)
    return torch.ones_like(steps) if feedback is None else feedback.square().sum(0)


def _compute_entropy(codes: Tensor) -> Tensor:
    """Return the bits per code, for `codes` in order of variance and a table for each class."""
    classes = (codes.long() + MAX_CODES[8]).view(_VARIANCE_CLASS_COUNT, -1)
    counts = torch.zeros(_VARIANCE_CLASS_COUNT, 2 * MAX_CODES[8] + 1)
    counts.scatter_add_(1, classes, torch.ones(classes.shape))
    return torch.special.entr(counts / classes.shape[1]).sum(1).mean() / np.log(2)
