"""Choosing a plan within limits."""

from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_edge.planning.constraints import BALANCED, SMALL
from phoneprune_edge.planning.lagrangian import minimize_divergence, minimize_resources


@pytest.fixture(scope="module")
def smallest_cost(cost_model):
    return minimize_divergence(cost_model, max_bytes=0, max_ms=0).cost


def interpolate(low, high, fraction):
    return low + (high - low) * fraction


@given(size_fraction=st.floats(0, 1), latency_fraction=st.floats(0, 1))
def test_a_plan_satisfies_feasible_limits(
    cost_model, smallest_cost, size_fraction, latency_fraction
):
    largest_cost = minimize_divergence(cost_model, max_bytes=inf, max_ms=inf).cost
    size_bytes = interpolate(smallest_cost.size_bytes, largest_cost.size_bytes, size_fraction)
    latency_ms = interpolate(smallest_cost.latency_ms, largest_cost.latency_ms, latency_fraction)
    max_bytes, max_ms = 1.001 * size_bytes, 1.001 * latency_ms
    cost = minimize_divergence(cost_model, max_bytes, max_ms).cost
    assert cost.size_bytes <= max_bytes and cost.latency_ms <= max_ms
    assert largest_cost.divergence <= cost.divergence <= smallest_cost.divergence


@given(st.floats(0, 0.5))
def test_preset_plans_satisfy_their_constraints(cost_model, relative_divergence):
    max_divergence = relative_divergence * cost_model.entropy
    balanced = minimize_resources(cost_model, BALANCED, max_divergence)
    small = minimize_resources(cost_model, SMALL, max_divergence)
    min_divergence = minimize_divergence(cost_model, max_bytes=inf, max_ms=inf).cost.divergence
    assert balanced.cost.divergence <= max(max_divergence, min_divergence) + 1e-9
    assert small.cost.weight_count <= cost_model.baseline.weight_count / 2
    assert (balanced.plan.min_sparsity, small.plan.min_sparsity) == (0, 0.5)
    fused_names = [f"decoder.layers.0.attention.{name}" for name in ("query", "key", "value")]
    for plan in (balanced.plan, small.plan):
        assert len({plan.bits[name] for name in fused_names}) == 1
        assert plan.unit_counts["decoder.layers.1.cross"] > 0  # it has the alignment heads


def test_the_small_preset_merges_no_tokens(cost_model):
    plan = minimize_resources(cost_model, SMALL, cost_model.entropy).plan
    assert plan.token_merging_fraction == 0
