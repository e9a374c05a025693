"""Low-rank factors of one matrix, and the estimate of their loss."""

import pytest
import torch

from phoneprune_edge.calibration.factors import KfacFactors
from phoneprune_edge.compression.low_rank import (
    COST_FRACTIONS,
    compute_rank,
    estimate_truncation_curve,
    quantize_low_rank,
)
from phoneprune_edge.compression.rate_distortion import WeightMetric
from tests.edge.compression.test_rate_distortion import compute_distortion, make_factor


def make_layer(shape):
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = (make_factor(channel_count, generator) for channel_count in shape)
    factors = KfacFactors(inputs, outputs, input_mean=torch.randn(shape[1], generator=generator))
    metric = WeightMetric.from_factors(factors, torch.ones(shape), gradient_scale=1)
    return torch.randn(shape, generator=generator), torch.ones(shape[0]), metric


@pytest.mark.parametrize("shape", [(96, 96), (64, 256), (256, 64)])
@pytest.mark.parametrize("fraction", [0.7, 0.4])
def test_factors_have_the_predicted_loss_and_keep_the_mean_output(shape, fraction):
    weight, bias, metric = make_layer(shape)
    rank = compute_rank(shape, fraction)
    factor, basis = quantize_low_rank(weight, bias, metric, step=0, rank=rank)
    assert (factor.codes.shape, basis.codes.shape) == ((shape[0], rank), (rank, shape[1]))
    product = factor.dequantize() @ basis.dequantize()
    loss = compute_distortion(weight, product, metric)
    expected = estimate_truncation_curve(weight, metric).divergences[COST_FRACTIONS.index(fraction)]
    assert loss == pytest.approx(float(expected), rel=0.02)

    left, singular_values, right = torch.linalg.svd(weight, full_matrices=False)
    plain_svd = left[:, :rank] * singular_values[:rank] @ right[:rank]
    assert loss < 0.6 * compute_distortion(weight, plain_svd.numpy(), metric)
    mean_output = torch.from_numpy(product) @ metric.input_mean + torch.from_numpy(factor.bias)
    torch.testing.assert_close(mean_output, weight @ metric.input_mean + bias, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("weight_scale", "step"), [(0, 0), (1, 1e6)])
def test_factors_that_round_to_zero_leave_the_mean_output_in_the_bias(weight_scale, step):
    weight, bias, metric = make_layer((96, 96))
    factor, basis = quantize_low_rank(weight_scale * weight, bias, metric, step, rank=16)
    assert not (factor.dequantize() @ basis.dequantize()).any()
    expected = weight_scale * weight @ metric.input_mean + bias
    torch.testing.assert_close(torch.from_numpy(factor.bias), expected)


def test_a_rank_of_zero_has_an_infinite_loss():
    weight, _, metric = make_layer((32, 32))
    is_infinite = estimate_truncation_curve(weight, metric).divergences.isinf().tolist()
    assert is_infinite == [compute_rank((32, 32), fraction) == 0 for fraction in COST_FRACTIONS]
    assert any(is_infinite)
