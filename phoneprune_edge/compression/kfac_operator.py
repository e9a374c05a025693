"""Regularized K-FAC factors, and multiplication by functions of the Hessian that they define."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phoneprune_edge.calibration.factors import KfacFactors, KroneckerFactor
from phoneprune_edge.model.hardware import get_matmul_dtype

# Little audio measures the correlations, so they are shrunk toward the identity by these fractions.
_INPUT_SHRINKAGE, _OUTPUT_SHRINKAGE = 0.02, 0.15
_OUTPUT_SCALE_SHRINKAGE = 0.2  # of each output channel's gradient scale, toward the layer's mean


def shrink_input_eigenvalues(factor: KroneckerFactor) -> Tensor:
    return factor.eigenvalues * (1 - _INPUT_SHRINKAGE) + _INPUT_SHRINKAGE


def shrink_output_eigenvalues(factor: KroneckerFactor) -> Tensor:
    return factor.eigenvalues * (1 - _OUTPUT_SHRINKAGE) + _OUTPUT_SHRINKAGE


def shrink_output_scale(factor: KroneckerFactor) -> Tensor:
    """Return the gradient scale of each output channel, with shape [outputs, 1]."""
    scale = factor.scale[:, None]
    return torch.lerp(scale, scale.mean(), _OUTPUT_SCALE_SHRINKAGE)


@dataclass(frozen=True)
class KfacOperator:
    """One layer's Hessian in normalized coordinates, where its diagonal is 1.

    A weight matrix is normalized by multiplying it with `compute_weight_scale()`.
    """

    output_scale: Tensor  # [outputs, 1]
    input_scale: Tensor  # [inputs]
    output_eigenvalues: Tensor  # [outputs, 1]
    input_eigenvalues: Tensor  # [inputs]
    output_eigenvectors: Tensor | None  # None if G is diagonal
    input_eigenvectors: Tensor

    @classmethod
    def from_factors(cls, factors: KfacFactors) -> Self:
        inputs, outputs, dtype = factors.input_factor, factors.output_factor, get_matmul_dtype()
        assert inputs.eigenvectors is not None
        output_scale, output_eigenvectors = shrink_output_scale(outputs), outputs.eigenvectors
        return cls(
            output_scale=output_scale / output_scale.mean(),
            input_scale=inputs.scale,
            output_eigenvalues=shrink_output_eigenvalues(outputs)[:, None],
            input_eigenvalues=shrink_input_eigenvalues(inputs),
            output_eigenvectors=None
            if output_eigenvectors is None
            else output_eigenvectors.to(dtype),
            input_eigenvectors=inputs.eigenvectors.to(dtype),
        )

    def compute_weight_scale(self) -> Tensor:
        return self.output_scale * self.input_scale

    def compute_eigenvalues(self) -> Tensor:
        """Return the eigenvalues of H ⊗ G, as a new tensor of the weight's shape."""
        return self.output_eigenvalues * self.input_eigenvalues

    def apply(self, matrix: Tensor, gains: Tensor) -> Tensor:
        """Multiply `matrix` by `gains` in the eigenbasis of H ⊗ G.

        With the eigenvalues as `gains` this is a Hessian-vector product, and with their reciprocals
        a product with the inverse Hessian.
        """
        rotated = matrix.to(get_matmul_dtype()) @ self.input_eigenvectors
        return (self.apply_to_outputs(rotated, gains) @ self.input_eigenvectors.T).float()

    def apply_to_outputs(self, matrix: Tensor, gains: Tensor) -> Tensor:
        """Multiply `matrix` by `gains` in the eigenbasis of G alone. It may be modified."""
        if self.output_eigenvectors is None:
            return matrix.mul_(gains)
        return self.output_eigenvectors @ (self.output_eigenvectors.T @ matrix).mul_(gains)
