"""The statistics of layers after SmoothQuant and structured pruning."""

import pytest
import torch

from phoneprune_edge.compression.layers import LayerStatistics
from phoneprune_edge.compression.saliency import SaliencyStore
from phoneprune_export.transforms.smoothquant import apply_smoothquant

BLOCK = "encoder.layers.0.feed"
KEPT_CHANNELS = torch.tensor([1, 2, 5, 30, 47])


@pytest.fixture(scope="module")
def saliency(statistics, pruning_config):
    return SaliencyStore.compute(statistics, pruning_config)


def compute_covariance(factor):
    if factor.eigenvectors is None:
        return factor.scale.square().diag()
    root = factor.scale[:, None] * factor.eigenvectors.float()
    return root * factor.eigenvalues @ root.T


def compute_invariants(checkpoint, name, factors):
    """Return the mean and the deviation of each output, in units of the loss."""
    weight, bias = (torch.from_numpy(checkpoint.weights[f"{name}.{p}"]) for p in ("weight", "bias"))
    deviations = (weight @ compute_covariance(factors.input_factor) @ weight.T).diagonal().sqrt()
    return weight @ factors.input_mean + bias, deviations * factors.output_factor.scale


def test_factors_follow_the_transforms_of_smoothquant(statistics, saliency):
    source = statistics.checkpoint
    smoothed, transforms = apply_smoothquant(source, statistics.measure_activation_ranges())
    layers = LayerStatistics(saliency, transforms, kept_channels={})
    producers = {transform.producer for transform in transforms}
    assert producers.intersection(statistics.matrix_names)
    for name in statistics.matrix_names:
        means, deviations = compute_invariants(smoothed, name, layers.load_factors(name))
        expected = compute_invariants(source, name, saliency.kfac.load_factors(name))
        torch.testing.assert_close(deviations, expected[1], rtol=1e-3, atol=0)
        if name not in producers:  # whose outputs are shifted and scaled
            torch.testing.assert_close(means, expected[0], rtol=0, atol=1e-4)


def test_statistics_cover_only_the_kept_channels(saliency):
    unpruned = LayerStatistics(saliency, transforms=[], kept_channels={})
    pruned = LayerStatistics(saliency, transforms=[], kept_channels={BLOCK: KEPT_CHANNELS})
    for matrix, side, axis in (("up", "output_factor", 0), ("out", "input_factor", 1)):
        name = f"{BLOCK}.{matrix}"
        actual, full = (
            compute_covariance(getattr(layers.load_factors(name), side))
            for layers in (pruned, unpruned)
        )
        expected = full[KEPT_CHANNELS][:, KEPT_CHANNELS]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.01 * float(expected.max()))
        multiplier = unpruned.load_saliency_multiplier(name).index_select(axis, KEPT_CHANNELS)
        assert torch.equal(pruned.load_saliency_multiplier(name), multiplier)
    assert pruned.load_saliency_multiplier("encoder.layers.1.feed.up").shape == (48, 32)
