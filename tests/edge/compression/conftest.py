from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

from phoneprune_edge.calibration.factors import KfacFactors, KroneckerFactor


@dataclass(frozen=True)
class CorrelatedLayer:
    weight: Tensor
    inputs: Tensor
    gradients: Tensor
    factors: KfacFactors

    def compute_loss(self, weight):
        """Return the variance of the loss's first-order change, were `weight` substituted."""
        output_change = self.inputs @ (weight - self.weight).T
        return (output_change * self.gradients).sum(1).var()


@pytest.fixture
def layer():
    """A linear layer whose inputs and gradients are correlated, as a transformer's are."""
    torch.manual_seed(0)
    inputs = torch.randn(4000, 24) @ torch.randn(24, 160) + 0.3 * torch.randn(4000, 160)
    gradients = torch.randn(4000, 4) @ torch.randn(4, 16) + 0.3 * torch.randn(4000, 16)
    factors = KfacFactors(
        input_factor=KroneckerFactor.from_covariance(inputs.T.cov()),
        output_factor=KroneckerFactor.from_covariance(gradients.T.cov()),
        input_mean=inputs.mean(0),
    )
    return CorrelatedLayer(torch.randn(16, 160), inputs, gradients, factors)
