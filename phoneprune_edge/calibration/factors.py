"""The records of K-FAC (Kronecker-factored approximate curvature).

K-FAC approximates the Fisher information of a linear layer, which stands in for the Hessian of the
loss, by H ⊗ G. H is the covariance of the layer's inputs, and G the second moment of the gradients
at its outputs. A weight change D then costs trace(Dᵀ·G·D·H).
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phoneprune_edge.calibration.cache import TensorStore
from phoneprune_export.weight_names import EMBEDDING

# Added to each variance, as a fraction of the median: a channel that is quiet on the calibration
# audio may not be quiet on other audio.
_VARIANCE_FLOOR = 0.05


@dataclass(frozen=True)
class KroneckerFactor:
    """H or G, as diag(scale) · Q · diag(eigenvalues) · Qᵀ · diag(scale)."""

    scale: Tensor  # each channel's standard deviation
    eigenvalues: Tensor  # of the channels' correlation matrix
    eigenvectors: Tensor | None  # Q, in float16; None if the factor is diagonal

    @classmethod
    def from_covariance(cls, covariance: Tensor) -> Self:
        """Decompose a covariance matrix, or a vector of variances for a diagonal factor."""
        is_diagonal = covariance.ndim == 1
        variance = (covariance if is_diagonal else covariance.diagonal()).clamp(min=0)
        scale = (variance + _VARIANCE_FLOOR * variance.median() + 1e-20).sqrt()
        if is_diagonal:
            return cls(scale, torch.ones_like(scale), eigenvectors=None)
        return cls.from_correlation(scale, (covariance / scale.outer(scale)).fill_diagonal_(1))

    @classmethod
    def from_correlation(cls, scale: Tensor, correlation: Tensor) -> Self:
        device = correlation.device
        if correlation.is_mps:  # which has no eigendecomposition
            correlation = correlation.cpu()
        eigenvalues, eigenvectors = torch.linalg.eigh(correlation)
        return cls(scale, eigenvalues.clamp(min=0).to(device), eigenvectors.half().to(device))

    def select_channels(self, channels: Tensor) -> Self:
        """Return the factor of a layer that has only these `channels`."""
        if self.eigenvectors is None:
            return type(self)(self.scale[channels], self.eigenvalues[channels], eigenvectors=None)
        rows = self.eigenvectors[channels].float()
        return self.from_correlation(self.scale[channels], rows * self.eigenvalues @ rows.T)


@dataclass(frozen=True)
class KfacFactors:
    """The factors of one linear layer. H is centered, because the bias absorbs the input mean."""

    input_factor: KroneckerFactor  # H
    output_factor: KroneckerFactor  # G
    input_mean: Tensor


@dataclass(frozen=True)
class EmbeddingStatistics:
    """Statistics of the output projection, which is usually tied to the embedding."""

    input_factor: KroneckerFactor  # H, uncentered: the projection has no bias
    input_mean: Tensor
    token_probabilities: Tensor  # each token's mean predicted probability
    token_count: Tensor  # the weighted number of predictions that every G is summed over
    entropy: Tensor  # of the text tokens, weighted like every G, in nats per token


@dataclass(frozen=True)
class KfacStore:
    """Reads a model's cached K-FAC factors, one layer at a time."""

    store: TensorStore

    def load_factors(self, matrix_name: str, device: str | None = None) -> KfacFactors:
        return self.store.load(matrix_name, KfacFactors, device)

    def load_embedding_statistics(self) -> EmbeddingStatistics:
        return self.store.load(EMBEDDING, EmbeddingStatistics)
