"""Ranking and removing heads and neurons."""

import pytest
import torch

from phoneprune_edge.calibration.factors import KfacFactors, KroneckerFactor
from phoneprune_edge.compression.structured import (
    rank_units,
    slice_input_factors,
    solve_kept_columns,
)


def make_redundant_layer():
    """Return a weight, inputs whose channels 8 to 15 nearly repeat 0 to 7, and the factors."""
    torch.manual_seed(0)
    inputs, weight = torch.randn(4000, 64), torch.randn(16, 64)
    inputs[:, 8:16] = inputs[:, :8] + 0.05 * torch.randn(4000, 8)
    factors = KfacFactors(
        input_factor=KroneckerFactor.from_covariance(inputs.T.cov()),
        output_factor=KroneckerFactor.from_covariance(torch.ones(16)),
        input_mean=inputs.mean(0),
    )
    return weight, inputs, factors


@pytest.mark.parametrize("unit_size", [1, 8])
def test_a_redundant_unit_is_removed_first_unless_protected_or_salient(unit_size):
    weight, _, factors = make_redundant_layer()
    unit_count = 64 // unit_size
    multipliers = torch.ones(unit_count)
    order, _ = rank_units(weight, factors, multipliers, protected_units=[])
    assert sorted(order.tolist()) == list(range(unit_count))
    redundant_unit = int(order[0])
    assert redundant_unit * unit_size < 16

    order, _ = rank_units(weight, factors, multipliers, protected_units=[redundant_unit])
    assert order[-1] == redundant_unit
    multipliers[redundant_unit] = 100
    order, _ = rank_units(weight, factors, multipliers, protected_units=[])
    assert order[-1] == redundant_unit


def test_refitted_columns_compensate_for_removed_redundant_ones():
    weight, inputs, factors = make_redundant_layer()
    kept_channels = torch.arange(8, 64)
    refitted = solve_kept_columns(weight, factors, kept_channels)
    error = inputs[:, kept_channels] @ refitted.T - inputs @ weight.T
    uncompensated_error = inputs[:, :8] @ weight[:, :8].T
    assert error.var() < 0.02 * uncompensated_error.var()


def test_sliced_factors_equal_those_of_the_kept_inputs(layer):
    channels = torch.arange(0, 160, 3)
    sliced = slice_input_factors(layer.factors, channels).input_factor
    expected = KroneckerFactor.from_covariance(layer.inputs[:, channels].T.cov())
    torch.testing.assert_close(sliced.eigenvalues, expected.eigenvalues, atol=0.02, rtol=0.05)
