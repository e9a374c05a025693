"""The composite saliency S = (1 − γ)·G + γ·S̃ of each weight.

G is the general saliency from K-FAC, and S̃ is its counterpart from the focus score. Both are the
weight's magnitude, times its input's scale, times a gradient scale. So they share one unit: the
square of either estimates the loss that removing the weight would add.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from phoneprune_edge.calibration.cache import TensorStore
from phoneprune_edge.calibration.factors import KfacFactors, KfacStore
from phoneprune_edge.calibration.focus import FocusScore
from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.calibration.triplets import TripletConfig
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.kfac_operator import (
    shrink_input_eigenvalues,
    shrink_output_eigenvalues,
    shrink_output_scale,
)
from phoneprune_export.weight_names import is_in_encoder

# K-FAC takes positions as independent, but the errors of adjacent encoder frames are correlated.
_ENCODER_CORRECTION = 1.25
_REDUNDANCY_EXPONENT = 0.5
_MAX_FOCUS_RATIO = 4


@dataclass(frozen=True)
class SaliencyStore:
    """Reads each layer's K-FAC factors and saliency multiplier."""

    kfac: KfacStore
    focus_scores: TensorStore | None  # None without triplets
    gamma: float

    @classmethod
    def compute(cls, statistics: CalibrationStatistics, config: PruningConfig) -> Self:
        """Run the K-FAC and focus-score passes, unless they are cached."""
        kfac = statistics.compute_kfac_factors()
        return cls(kfac, statistics.compute_focus_scores(make_triplet_config(config)), config.gamma)

    def load(self, matrix_name: str) -> tuple[KfacFactors, Tensor]:
        """Return the factors and the saliency multiplier of `matrix_name`."""
        factors = self.kfac.load_factors(matrix_name)
        if self.focus_scores is None:
            return factors, torch.ones_like(factors.output_factor.scale[:, None])
        focus = self.focus_scores.load(matrix_name, FocusScore).values
        return factors, compute_saliency_multiplier(factors, focus, self.gamma)


def make_triplet_config(config: PruningConfig) -> TripletConfig | None:
    """Return the triplets that `config` asks for, or None if it uses none."""
    if not config.uses_triplets:
        return None
    return TripletConfig(config.triplet_count, config.contrast_paths, config.use_random_phones)


def compute_saliency_multiplier(factors: KfacFactors, focus: Tensor, gamma: float) -> Tensor:
    """Return S ÷ G for each weight."""
    general_scale = shrink_output_scale(factors.output_factor)
    # A few hundred phones measure the focus, and they leave idle whole heads that other inputs
    # need. So its ratio to the general gradient is clipped, and then square-rooted.
    ratio = focus.float() * (general_scale.mean() / general_scale)
    log_ratio = ratio.clamp_(1 / _MAX_FOCUS_RATIO, _MAX_FOCUS_RATIO).log_()
    tempered_ratio = log_ratio.sub_(log_ratio.mean()).div_(2).exp_()
    return tempered_ratio.mul_(gamma).add_(1 - gamma)


def compute_saliency(
    matrix_name: str, weight: Tensor, factors: KfacFactors, saliency_multiplier: Tensor
) -> Tensor:
    """Return S for each weight, on a scale that all matrices share."""
    # The more correlated a layer's channels are, the more its other weights can compensate for a
    # removal. The geometric mean of the eigenvalues measures that.
    mean_log_eigenvalue = (
        shrink_input_eigenvalues(factors.input_factor).log().mean()
        + shrink_output_eigenvalues(factors.output_factor).log().mean()
    )
    layer_scale = torch.exp(mean_log_eigenvalue * _REDUNDANCY_EXPONENT)
    if is_in_encoder(matrix_name):
        layer_scale *= _ENCODER_CORRECTION
    gradient_scale = shrink_output_scale(factors.output_factor) * layer_scale
    return weight.abs() * factors.input_factor.scale * gradient_scale * saliency_multiplier
