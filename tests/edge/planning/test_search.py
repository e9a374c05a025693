"""How the search for a plan responds to each attempt's validation."""

from dataclasses import replace
from math import inf

import pytest

from phoneprune_edge import InfeasiblePlanError
from phoneprune_edge.compression.rate_curves import STEPS
from phoneprune_edge.planning import search
from phoneprune_edge.planning.constraints import BALANCED, SMALL, make_budget
from phoneprune_edge.planning.costs import Cost
from phoneprune_edge.planning.lagrangian import minimize_divergence, minimize_resources
from phoneprune_edge.planning.search import search_plans
from phoneprune_edge.results.build import BuildAttempt


class StubBuilder:
    """Returns `attempts` in order, and records the plans that it is called with."""

    def __init__(self, *attempts):
        self._attempts = iter(attempts)
        self.plans = []

    def __call__(self, plan):
        self.plans.append(plan)
        return next(self._attempts)


def make_attempt(verdict, expected_loss=None, size_bytes=1, mean_loss=None):
    return BuildAttempt(size_bytes, 1, expected_loss, verdict, expected_mean_loss=mean_loss)


def run_search(cost_model, constraints, builder, start_at_limit=True):
    search_plans(cost_model, 1, constraints, builder, start_at_limit)


def compute_size_proxy(plan):
    """Return a number that is larger for a plan that compresses less."""
    unit_count, bit_count = sum(plan.unit_counts.values()), sum(plan.bits.values())
    return unit_count + bit_count - STEPS.index(plan.step)


def test_a_passed_plan_ends_the_search(cost_model):
    builder = StubBuilder(make_attempt("passed"))
    run_search(cost_model, BALANCED, builder)
    assert len(builder.plans) == 1


def test_an_inconclusive_plan_is_followed_by_a_conservative_one(cost_model):
    builder = StubBuilder(make_attempt("inconclusive", 0.06), make_attempt("inconclusive", 0.03))
    run_search(cost_model, BALANCED, builder)
    first, second = builder.plans
    assert compute_size_proxy(first) < compute_size_proxy(second)


@pytest.mark.parametrize(
    ("constraints", "worst_loss", "mean_loss", "attempt_count"),
    [
        (BALANCED, 0.09, 0.049, 1),
        (BALANCED, 0.06, 0.051, 2),
        (BALANCED, 0.11, 0.04, 2),
        (make_budget(max_loss=0.05), 0.06, 0.02, 2),
        (make_budget(max_loss=0.05), 0.03, 0.02, 1),
    ],
)
def test_a_preset_limits_the_mean_over_languages_and_a_budget_the_worst_language(
    cost_model, constraints, worst_loss, mean_loss, attempt_count
):
    attempt = make_attempt("inconclusive", worst_loss, mean_loss=mean_loss)
    builder = StubBuilder(attempt, make_attempt("passed"))
    run_search(cost_model, constraints, builder)
    assert len(builder.plans) == attempt_count


def test_without_start_at_limit_the_first_plan_is_conservative(cost_model):
    builder = StubBuilder(make_attempt("passed"), make_attempt("inconclusive", 0.01))
    run_search(cost_model, make_budget(max_loss=0.016), builder, start_at_limit=True)
    run_search(cost_model, make_budget(max_loss=0.016), builder, start_at_limit=False)
    at_limit, conservative = builder.plans
    assert compute_size_proxy(at_limit) < compute_size_proxy(conservative)


def test_failed_plans_back_off_to_the_uncompressed_model(cost_model):
    builder = StubBuilder(*[make_attempt("failed")] * 4)
    message = r"no plan fits at most 20% more errors.*validation failed"
    with pytest.raises(InfeasiblePlanError, match=message):
        run_search(cost_model, make_budget(max_loss=0.2), builder)
    sizes = [compute_size_proxy(plan) for plan in builder.plans]
    assert len(sizes) > 1 and sizes == sorted(set(sizes))
    assert builder.plans[-1] == minimize_divergence(cost_model, inf, inf).plan


@pytest.mark.parametrize("preset", [BALANCED, SMALL], ids=lambda preset: preset.name)
def test_a_preset_predicted_over_its_limit_fails_after_its_safest_plan(cost_model, preset):
    builder = StubBuilder(*[make_attempt("inconclusive", 1.1 * preset.max_loss)] * 4)
    with pytest.raises(InfeasiblePlanError, match=r"no plan fits .* more errors expected"):
        run_search(cost_model, preset, builder)
    assert builder.plans[-1] == minimize_resources(cost_model, preset, max_divergence=0).plan


@pytest.mark.parametrize(("verdict", "expected_loss"), [("inconclusive", 0.19), ("passed", 0.3)])
def test_the_safest_plan_is_accepted_if_it_passed_or_is_predicted_within_the_limit(
    cost_model, verdict, expected_loss
):
    builder = StubBuilder(make_attempt(verdict, expected_loss))
    run_search(replace(cost_model, entropy=1e-9), SMALL, builder)
    assert builder.plans == [minimize_resources(cost_model, SMALL, max_divergence=0).plan]


def test_an_attempt_over_max_size_is_followed_by_a_smaller_plan(cost_model):
    max_size = 0.99 * minimize_divergence(cost_model, inf, inf).cost.size_bytes
    oversized = make_attempt("passed", expected_loss=0, size_bytes=int(max_size) + 99)
    builder = StubBuilder(oversized, make_attempt("passed"))
    run_search(cost_model, make_budget(max_size=max_size, max_loss=1), builder)
    first, second = builder.plans
    assert compute_size_proxy(second) < compute_size_proxy(first)


@pytest.mark.parametrize(("overhead_bytes", "size_factor"), [(1_500_000, 1), (0, 1.05)])
def test_the_second_attempt_corrects_an_underestimated_size(
    cost_model, monkeypatch, overhead_bytes, size_factor
):
    def compute_real_size(cost):
        return int(overhead_bytes + size_factor * cost.size_bytes)

    estimates, sizes = [], []

    def record_estimate(model, *limits):
        solution = minimize_divergence(model, *limits)
        correction_bytes = model.fixed.size_bytes - cost_model.fixed.size_bytes
        estimates.append(solution.cost + Cost(size_bytes=-correction_bytes))
        return solution

    def build_plan(_):
        sizes.append(compute_real_size(estimates[-1]))
        return make_attempt("passed", size_bytes=sizes[-1])

    monkeypatch.setattr(search, "minimize_divergence", record_estimate)
    max_size = compute_real_size(minimize_divergence(cost_model, inf, inf).cost) - 40_000
    run_search(cost_model, make_budget(max_size=max_size, max_loss=1), build_plan)
    first_size, second_size = sizes
    assert 0.97 * max_size < second_size <= max_size < first_size


@pytest.mark.parametrize(("verdict", "expected_loss"), [("failed", None), ("inconclusive", 0.5)])
def test_an_inaccurate_model_does_not_satisfy_a_budget(cost_model, verdict, expected_loss):
    builder = StubBuilder(make_attempt(verdict, expected_loss))
    with pytest.raises(InfeasiblePlanError, match="nearest is built at"):
        run_search(cost_model, make_budget(max_latency=1e6), builder)
