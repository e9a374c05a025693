"""Variable-rate quantization of one matrix, and the estimate of its rate and distortion."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_edge.calibration.factors import KfacFactors, KroneckerFactor
from phoneprune_edge.compression.rate_curves import BIT_WIDTHS, STEPS, estimate_rate_curves
from phoneprune_edge.compression.rate_distortion import (
    WeightMetric,
    compute_input_scales,
    quantize_variable_rate,
)
from phoneprune_export.quantization import compute_grid_exponents, compute_grid_scales

SHAPE = (48, 96)


def make_factor(channel_count, generator):
    """Return the factor of correlated channels whose scales vary."""
    samples = torch.randn(2000, channel_count, generator=generator)
    samples = 0.5 * samples + samples[:, :8] @ torch.randn(8, channel_count, generator=generator)
    return KroneckerFactor.from_covariance(
        (samples * torch.logspace(-0.3, 0.3, channel_count)).T.cov()
    )


@pytest.fixture(scope="module")
def factors():
    generator = torch.Generator().manual_seed(0)
    outputs, inputs = (make_factor(channel_count, generator) for channel_count in SHAPE)
    return KfacFactors(inputs, outputs, input_mean=torch.randn(SHAPE[1], generator=generator))


@pytest.fixture(scope="module")
def metric(factors):
    """A metric in which a step of 1e-3 is about the RMS of `weight`."""
    return WeightMetric.from_factors(factors, torch.ones(SHAPE), gradient_scale=5e-4)


@pytest.fixture(scope="module")
def weight():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(1))


def quantize_weight(weight, metric, step, bits=8, bias=None):
    input_scales = compute_input_scales([weight], [metric], bits)
    return quantize_variable_rate(weight, bias, metric, step, bits, input_scales)


def round_to_nearest(weight, tensor):
    """Return `weight` rounded to the grid of `tensor`, without error feedback."""
    step_sizes = replace(tensor, codes=np.ones_like(tensor.codes)).dequantize()
    return np.rint(weight.numpy() / step_sizes) * step_sizes


def compute_distortion(weight, approximation, metric):
    """Return ½·|Bᵀ·D·A|², for the error D of `approximation`."""
    left, right = (
        torch.linalg.inv(factor.feedback) * factor.diagonal
        for factor in (metric.outputs, metric.inputs)
    )
    return float((left.T @ (torch.from_numpy(approximation) - weight) @ right).square().sum() / 2)


def compute_entropy_bits(codes):
    counts = np.unique(codes, return_counts=True)[1]
    return float(-(counts * np.log2(counts / codes.size)).sum())


@pytest.mark.parametrize("bits", BIT_WIDTHS)
def test_error_feedback_lowers_the_loss_of_round_to_nearest(layer, bits):
    metric = WeightMetric.from_factors(layer.factors, torch.ones_like(layer.weight), 1)
    tensor = quantize_weight(layer.weight, metric, step=0, bits=bits)
    loss = layer.compute_loss(torch.from_numpy(tensor.dequantize()))
    assert loss < 0.4 * layer.compute_loss(torch.from_numpy(round_to_nearest(layer.weight, tensor)))


@pytest.mark.parametrize("step", [6e-5, 1.5e-4, 4e-4])
def test_each_weight_adds_a_distortion_of_the_squared_step_over_24(weight, metric, step):
    tensor = quantize_weight(weight, metric, step)
    distortion = compute_distortion(weight, tensor.dequantize(), metric)
    assert distortion == pytest.approx(weight.numel() * step**2 / 24, rel=0.1)
    assert distortion < 0.5 * compute_distortion(weight, round_to_nearest(weight, tensor), metric)


def test_a_larger_step_gives_more_zeros_fewer_bits_and_more_distortion(weight, metric):
    tensors = [quantize_weight(weight, metric, step) for step in (0, 1e-4, 3e-4, 1e-3, 3e-3, 1)]
    assert (np.diff([np.count_nonzero(tensor.codes) for tensor in tensors]) < 0).all()
    assert (np.diff([compute_entropy_bits(tensor.codes) for tensor in tensors]) < 0).all()
    assert (
        np.diff([compute_distortion(weight, t.dequantize(), metric) for t in tensors]) > 0
    ).all()
    assert not tensors[-1].codes.any()


def test_a_higher_saliency_multiplier_protects_weights_from_pruning(weight, factors):
    is_protected = torch.rand(SHAPE, generator=torch.Generator().manual_seed(2)) < 0.5
    metric = WeightMetric.from_factors(factors, torch.where(is_protected, 1.5, 0.5), 5e-4)
    is_pruned = quantize_weight(weight, metric, step=1e-3).codes == 0
    assert 0 < is_pruned[is_protected].mean() < 0.7 * is_pruned[~is_protected].mean()


def test_a_higher_saliency_multiplier_gives_a_row_a_smaller_step(weight, factors, metric):
    multiplier = torch.ones(SHAPE)
    multiplier[7] = 2
    protecting_metric = WeightMetric.from_factors(factors, multiplier, gradient_scale=5e-4)
    scales, protected_scales = (
        quantize_weight(weight, m, step=1e-3).scales for m in (metric, protecting_metric)
    )
    np.testing.assert_allclose(scales / protected_scales, multiplier[:, :1], rtol=1e-6)


@given(
    bits=st.sampled_from(BIT_WIDTHS),
    step=st.sampled_from(STEPS),
    magnitude=st.sampled_from([0, 1e-20, 1e-3, 1, 1e4]),
    outlier_factor=st.sampled_from([0, 1, 1e3]),
)
def test_codes_fit_their_bit_width_and_scales_are_on_the_grid(
    weight, metric, bits, step, magnitude, outlier_factor
):
    weight = magnitude * weight
    weight[3] *= outlier_factor
    weight[:, 5] *= outlier_factor
    tensor = quantize_weight(weight, metric, step, bits)
    assert tensor.is_variable_rate and tensor.bits == bits
    assert np.abs(tensor.codes.astype(int)).max() < 2 ** (bits - 1)
    for scales in (tensor.scales, tensor.input_scales):
        assert np.isfinite(scales).all() and (scales > 0).all()
        exponents = np.rint(compute_grid_exponents(scales))
        np.testing.assert_array_equal(scales, compute_grid_scales(exponents))


def test_the_bias_keeps_the_output_for_the_mean_input(weight, metric):
    bias, mean = torch.ones(SHAPE[0]), metric.input_mean
    tensor = quantize_weight(weight, metric, step=1e-3, bias=bias)
    output = tensor.dequantize() @ mean.numpy() + tensor.bias
    np.testing.assert_allclose(output, weight @ mean + bias, atol=1e-4)
    assert np.abs(tensor.bias - 1).mean() > 0.1


def test_estimated_curves_are_near_the_measured_ones(weight, metric):
    (curves,) = estimate_rate_curves([weight], [metric])
    for bits_index, bits in enumerate(BIT_WIDTHS):
        for step_index in (0, 70, 100, 125, 150):
            tensor = quantize_weight(weight, metric, STEPS[step_index], bits)
            measured = [
                compute_distortion(weight, tensor.dequantize(), metric),
                compute_entropy_bits(tensor.codes),
                np.count_nonzero(tensor.codes),
            ]
            estimated = [float(values[bits_index, step_index]) for values in vars(curves).values()]
            assert estimated == pytest.approx(measured, rel=0.08)
