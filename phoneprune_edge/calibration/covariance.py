"""The mean and covariance of linear layers' inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from phoneprune_edge.calibration.examples import CalibrationExample, make_batches
from phoneprune_edge.calibration.tracing import group_layers_by_memory, run_forward
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.model.hardware import get_device, get_matmul_dtype
from phoneprune_edge.model.whisper import Whisper, record_activations
from phoneprune_export.weight_names import runs_on_encoder_frames
from phoneprune_runtime.audio.constants import SAMPLES_PER_ENCODER_FRAME

_SUFFICIENT_FRAME_COUNT = 100_000  # with a multiple of this, encoder frames are subsampled


@dataclass(frozen=True)
class InputMoments:
    mean: Tensor
    covariance: Tensor


class CovarianceAccumulator:
    """Weighted sums of input vectors.

    They are taken about the first batch's mean, so that bfloat16 products are precise enough.
    """

    def __init__(
        self, matrix_name: str, width: int, examples: Sequence[CalibrationExample]
    ) -> None:
        self._stride = 1
        if runs_on_encoder_frames(matrix_name):
            sample_count = sum(len(example.samples) for example in examples)
            frame_count = sample_count // SAMPLES_PER_ENCODER_FRAME
            self._stride = max(frame_count // _SUFFICIENT_FRAME_COUNT, 1)
        self._center: Tensor | None = None
        self._sum = torch.zeros(width, device=get_device())
        self._gram_matrix = torch.zeros(width, width, device=get_device())
        self.total_weight = torch.zeros((), device=get_device())

    def add(self, inputs: Tensor, weights: Tensor) -> None:
        """Add `inputs` of shape [positions, width], with one weight for each position."""
        dtype = get_matmul_dtype()
        inputs, weights = inputs[:: self._stride].to(dtype), weights[:: self._stride]
        root_weights = weights.sqrt().to(dtype)
        if self._center is None:
            self._center = (weights @ inputs.float() / weights.sum()).to(dtype)
        weighted_inputs = (inputs - self._center).mul_(root_weights[:, None])
        self.total_weight += weights.sum()
        self._sum += root_weights @ weighted_inputs
        self._gram_matrix += weighted_inputs.T @ weighted_inputs

    def compute_moments(self) -> InputMoments:
        assert self._center is not None
        offset = self._sum / self.total_weight
        covariance = self._gram_matrix / self.total_weight - offset.outer(offset)
        return InputMoments(self._center + offset, covariance)


@torch.no_grad()
def compute_input_moments(
    model: Whisper, examples: Sequence[CalibrationExample]
) -> Iterator[tuple[str, InputMoments]]:
    """Yield each linear layer's unweighted input moments: the layer-wise Hessian of SparseGPT."""

    def accumulate_inputs(
        accumulators: dict[str, CovarianceAccumulator], name: str, inputs: Tensor, _outputs: Tensor
    ) -> None:
        accumulators[name].add(inputs, torch.ones(len(inputs), device=get_device()))

    for layers in group_layers_by_memory(model):
        accumulators = {
            name: CovarianceAccumulator(name, layer.in_features, examples)
            for name, layer in layers.items()
        }
        with record_activations(layers, partial(accumulate_inputs, accumulators)):
            for batch in track_progress(make_batches(examples), "Accumulating input covariances"):
                run_forward(model, batch)
        for name in layers:
            yield name, accumulators.pop(name).compute_moments()
