"""Replace an encoder matrix by two thinner ones: its truncated SVD in the K-FAC metric.

With H = A·Aᵀ and G = B·Bᵀ, the best matrix of a given rank keeps the leading singular vectors of
Bᵀ·W·A, and it adds half of each discarded squared singular value to the KL divergence.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phoneprune_edge.compression.error_feedback import TriangularFactor
from phoneprune_edge.compression.rate_distortion import (
    WeightMetric,
    compute_input_scales,
    quantize_variable_rate,
)
from phoneprune_export.quantization import QuantizedTensor

# What the two factors may cost, as a fraction of the matrix's multiplications.
COST_FRACTIONS = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)

_RANK_MULTIPLE = 16  # the 8-bit kernels' block of output channels
_MIN_SINGULAR_VALUE = 1e-4  # relative to the largest
_DAMPING = 1e-3  # of the basis outputs' correlation matrix


@dataclass(frozen=True)
class TruncationCurve:
    divergences: Tensor  # in nats per token, by `COST_FRACTIONS`; infinite if the rank would be 0


def compute_rank(shape: tuple[int, ...], cost_fraction: float) -> int:
    """Return the rank at which a matrix of `shape` takes `cost_fraction` of its multiplications."""
    output_count, input_count = shape
    rank = cost_fraction * output_count * input_count / (output_count + input_count)
    return min(round(rank / _RANK_MULTIPLE) * _RANK_MULTIPLE, *shape)


def estimate_truncation_curve(weight: Tensor, metric: WeightMetric) -> TruncationCurve:
    whitened = _whiten_matrix(weight, metric)
    tall = whitened if len(whitened) > whitened.shape[1] else whitened.T
    losses = torch.linalg.eigvalsh(tall.T @ tall).clamp(min=0).flip(0) / 2
    ranks = [compute_rank(weight.shape, fraction) for fraction in COST_FRACTIONS]
    return TruncationCurve(torch.tensor([losses[r:].sum() if r else torch.inf for r in ranks]))


def quantize_low_rank(
    weight: Tensor, bias: Tensor, metric: WeightMetric, step: float, rank: int
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Return the [outputs, rank] factor and the [rank, inputs] basis, at the global `step`.

    The first factor is fitted to the quantized basis, and its bias corrects both mean errors.
    """
    device = weight.device
    _, singular_values, directions = torch.linalg.svd(_whiten_matrix(weight, metric), False)
    # Each factor takes the square root of the singular values. All of them in the basis would
    # waste the 8-bit range of its outputs, and all in the other factor that of its weights.
    largest = singular_values[0].clamp(min=1e-20)
    gains = (singular_values[:rank] / largest).clamp(min=_MIN_SINGULAR_VALUE).sqrt()
    assert metric.inputs.feedback is not None
    inverse_root = metric.inputs.feedback / metric.inputs.diagonal[:, None]
    basis_metric = replace(
        metric,
        outputs=TriangularFactor((largest * gains).to(device), feedback=None),
        saliency_multiplier=1,
    )
    basis_weight = (gains[:, None] * directions[:rank]).to(device) @ inverse_root
    basis = _quantize_factor(basis_weight, None, basis_metric, step)

    rounded_basis = torch.from_numpy(basis.dequantize())
    # A row that was rounded to zeros stays harmless, because of the damping.
    unit_basis = _multiply_by_root(rounded_basis, metric.inputs) / gains[:, None]
    correlation = unit_basis @ unit_basis.T + _DAMPING * torch.eye(rank)
    products = unit_basis @ _multiply_by_root(weight, metric.inputs).T
    factor = (torch.linalg.solve(correlation, products).T / gains).to(device).contiguous()
    basis_mean = rounded_basis.to(device) @ metric.input_mean
    factor_metric = WeightMetric(
        outputs=metric.outputs,
        inputs=TriangularFactor.from_correlation(gains.to(device), correlation.to(device)),
        input_mean=basis_mean,
    )
    bias = bias + weight @ metric.input_mean - factor @ basis_mean
    return _quantize_factor(factor, bias, factor_metric, step), basis


def _quantize_factor(
    weight: Tensor, bias: Tensor | None, metric: WeightMetric, step: float
) -> QuantizedTensor:
    input_scales = compute_input_scales([weight], [metric], bits=8)
    return quantize_variable_rate(weight, bias, metric, step, 8, input_scales)


def _whiten_matrix(weight: Tensor, metric: WeightMetric) -> Tensor:
    """Return Bᵀ·W·A, on the CPU."""
    return _multiply_by_root(_multiply_by_root(weight, metric.inputs).T, metric.outputs).T


def _multiply_by_root(matrix: Tensor, factor: TriangularFactor) -> Tensor:
    """Return `matrix` times the lower triangular root of `factor`, on the CPU."""
    matrix = matrix.cpu()
    if factor.feedback is not None:
        feedback = factor.feedback.cpu()
        matrix = torch.linalg.solve_triangular(feedback, matrix, upper=False, left=False)
    return matrix * factor.diagonal.cpu()
