"""Joint pruning and quantization: entropy-coded rounding with one step size for the whole model.

With H = A·Aᵀ and G = B·Bᵀ, weight (i, j) gets the step Δ ÷ (Bᵢᵢ·Aⱼⱼ), so after error feedback every
rounding error costs the same. That is reverse water-filling: a weight gets as many bits as its
magnitude exceeds its step, and one below half a step is pruned. Each weight adds about Δ² ÷ 24 to
the KL divergence, in nats per token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phoneprune_edge.calibration.factors import KfacFactors, KroneckerFactor
from phoneprune_edge.compression.error_feedback import TriangularFactor, round_with_error_feedback
from phoneprune_edge.compression.kfac_operator import shrink_output_scale
from phoneprune_export.quantization import SCALES_PER_OCTAVE, QuantizedTensor, compute_grid_scales
from phoneprune_export.weight_names import is_decoder_self_attention, list_block_matrices

MAX_CODES = {8: 127, 4: 7}  # by bit width
# A weight below this many steps, divided by its saliency multiplier, is pruned. Rounding every
# weight toward zero saves more bits, but it attenuates the layer, which costs more than they buy.
PRUNING_THRESHOLD = 0.55
# The code of a row's largest weight is at most this before error feedback.
_PEAK_CODES = {8: 110, 4: 7.5}
# Error feedback exploits every correlation, so it needs them shrunk further than ADMM does.
_INPUT_SHRINKAGE, _OUTPUT_SHRINKAGE = 0.06, 0.3


@dataclass(frozen=True)
class WeightMetric:
    """The cost of an error D in one matrix: ½·|Bᵀ·D·A|² nats per token."""

    outputs: TriangularFactor  # B
    inputs: TriangularFactor  # A
    input_mean: Tensor
    # The composite saliency over the general one. It weights each error in the decision to prune.
    saliency_multiplier: Tensor | float = 1

    @classmethod
    def from_factors(
        cls, factors: KfacFactors, saliency_multiplier: Tensor, gradient_scale: float
    ) -> Self:
        """`gradient_scale` converts the square root of G to nats per token."""
        inputs, outputs = factors.input_factor, factors.output_factor
        row_multipliers = saliency_multiplier.mean(1)
        output_scale = shrink_output_scale(outputs)[:, 0] * row_multipliers * gradient_scale
        return cls(
            outputs=_factor_triangular(outputs, output_scale, _OUTPUT_SHRINKAGE),
            inputs=_factor_triangular(inputs, inputs.scale, _INPUT_SHRINKAGE),
            input_mean=factors.input_mean,
            saliency_multiplier=saliency_multiplier / row_multipliers[:, None],
        )


def list_fused_matrices(block: str) -> list[list[str]]:
    """Group the matrices of `block` that must share their bit width and input scales."""
    *input_names, output_name = names = list_block_matrices(block)
    if is_decoder_self_attention(block):  # its query, key and value are one product
        return [input_names, [output_name]]
    return [[name] for name in names]


def shrink_correlation(factor: KroneckerFactor, shrinkage: float) -> Tensor:
    """Return the correlation matrix of `factor`, moved toward the identity by `shrinkage`."""
    assert factor.eigenvectors is not None
    root = factor.eigenvectors.float() * (factor.eigenvalues * (1 - shrinkage) + shrinkage).sqrt()
    return root @ root.T


def compute_input_scales(
    weights: Sequence[Tensor], metrics: Sequence[WeightMetric], bits: int
) -> Tensor:
    """Return the column steps that `weights` can share. Their median is near 1.

    At 4 bits a column of large codes gets a larger step, or it would set the step of every row.
    """
    scales = (-torch.stack([metric.inputs.diagonal.log() for metric in metrics]).mean(0)).exp()
    if bits < 8:
        targets = torch.cat(list(weights)) / scales
        targets /= targets.square().mean(1, keepdim=True).sqrt() + 1e-30
        magnitudes = torch.linalg.vector_norm(targets, ord=4, dim=0) + 1e-30
        scales = scales * (magnitudes / magnitudes.median()).clamp(min=1)
    return _round_scales(scales / scales.median())


def compute_row_steps(
    weight: Tensor, metric: WeightMetric, input_scales: Tensor, bits: int
) -> tuple[Tensor, Tensor]:
    """Return each row's step at a global step of 1, and the least step that fits it in `bits`."""
    column_cost = (metric.inputs.diagonal * input_scales).square().mean().sqrt()
    peaks = (weight / input_scales).abs_().amax(1)
    return 1 / (metric.outputs.diagonal * column_cost), peaks.clamp(min=1e-6) / _PEAK_CODES[bits]


def quantize_variable_rate(
    weight: Tensor,
    bias: Tensor | None,
    metric: WeightMetric,
    step: float,
    bits: int,
    input_scales: Tensor,
) -> QuantizedTensor:
    """Return `weight` at the global `step` Δ, with `bias` corrected for the mean error.

    A row's step is larger only if its codes would not fit in `bits`.
    """
    unit_steps, min_steps = compute_row_steps(weight, metric, input_scales, bits)
    scales = _round_scales((step * unit_steps).maximum(min_steps))
    target = weight / input_scales / scales[:, None]
    column_feedback = metric.inputs.rescale_feedback(input_scales)
    assert column_feedback is not None
    codes = round_with_error_feedback(
        target,
        metric.outputs.rescale_feedback(scales),
        column_feedback,
        torch.full_like(target, PRUNING_THRESHOLD).div_(metric.saliency_multiplier),
        MAX_CODES[bits],
    )
    if bias is None:
        bias = torch.zeros(0)
    else:
        bias = bias + scales * ((target - codes) @ (metric.input_mean * input_scales))
    return QuantizedTensor(
        codes=codes.to(torch.int8).cpu().numpy(),
        scales=scales[:, None].cpu().numpy(),
        bias=bias.cpu().numpy(),
        bits=bits,
        group_size=weight.shape[1],
        input_scales=input_scales.cpu().numpy(),
    )


def _factor_triangular(
    factor: KroneckerFactor, scale: Tensor, shrinkage: float
) -> TriangularFactor:
    if factor.eigenvectors is None:
        return TriangularFactor(scale, feedback=None)
    return TriangularFactor.from_correlation(scale, shrink_correlation(factor, shrinkage))


def _round_scales(scales: Tensor) -> Tensor:
    exponents = (scales.log2() * SCALES_PER_OCTAVE).round().cpu().double().numpy()
    return torch.from_numpy(compute_grid_scales(exponents)).to(scales.device)
