"""The K-FAC factors and saliency of a model's layers after SmoothQuant and structured pruning."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phoneprune_edge.calibration.factors import KfacFactors
from phoneprune_edge.compression.saliency import SaliencyStore
from phoneprune_edge.compression.structured import slice_input_factors, slice_output_factors
from phoneprune_edge.model.hardware import get_device
from phoneprune_export.transforms.smoothquant import ChannelTransform
from phoneprune_export.weight_names import get_block_name, is_output_projection


@dataclass(frozen=True)
class LayerStatistics:
    """Converts the source's statistics to those of a transformed model, one layer at a time."""

    saliency: SaliencyStore
    transforms: list[ChannelTransform]
    kept_channels: dict[str, Tensor]  # of each block that has lost units

    def load_unsliced_factors(self, name: str) -> KfacFactors:
        """Return the factors of the matrix `name` before structured pruning."""
        factors = self.saliency.kfac.load_factors(name)
        for transform in self.transforms:
            factors = _transform_factors(factors, name, transform)
        return factors

    def load_factors(self, name: str) -> KfacFactors:
        """Return the factors of the matrix `name`. Slicing them takes an eigendecomposition."""
        factors = self.load_unsliced_factors(name)
        channels = self.kept_channels.get(get_block_name(name))
        if channels is None:
            return factors
        if is_output_projection(name):
            return slice_input_factors(factors, channels)
        return slice_output_factors(factors, channels)

    def load_saliency_multiplier(self, name: str) -> Tensor:
        factors, multiplier = self.saliency.load(name)
        multiplier = multiplier.expand(-1, len(factors.input_mean))
        channels = self.kept_channels.get(get_block_name(name))
        if channels is None:
            return multiplier
        return multiplier[:, channels] if is_output_projection(name) else multiplier[channels]


def _transform_factors(factors: KfacFactors, name: str, transform: ChannelTransform) -> KfacFactors:
    """Return the factors that the layer `name` has after SmoothQuant's `transform`."""
    if name != transform.producer and name not in transform.consumers:
        return factors
    inputs, outputs = factors.input_factor, factors.output_factor
    shift = torch.from_numpy(transform.shift).to(get_device())
    scale = torch.from_numpy(transform.scale).to(get_device())
    if name == transform.producer:
        return replace(factors, output_factor=replace(outputs, scale=outputs.scale * scale))
    input_mean = (factors.input_mean - shift) / scale
    return KfacFactors(replace(inputs, scale=inputs.scale / scale), outputs, input_mean)
