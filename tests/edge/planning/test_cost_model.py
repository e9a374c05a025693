"""The choices that the cost model offers, and their estimated costs."""

from math import inf

import numpy as np
import pytest

from phoneprune_edge.compression.plan import apply_plan
from phoneprune_edge.planning.cost_model import Workload, build_cost_model
from phoneprune_edge.planning.costs import Cost
from phoneprune_edge.planning.lagrangian import minimize_divergence
from phoneprune_export.targets import MOBILE, NATIVE, OPTIMUM, SHERPA, WEB
from phoneprune_export.weight_names import EMBEDDING, is_in_encoder, runs_on_encoder_frames
from phoneprune_runtime.artifact.directories import get_directory_size


def list_4_bit_weights(plan):
    return {name for name, bits in plan.bits.items() if bits == 4}


def test_token_merging_trades_divergence_for_latency(cost_model):
    costs = list(cost_model.token_merging.values())
    assert costs[0] == Cost() and costs[-1].divergence > 0
    assert -costs[-1].latency_ms < cost_model.baseline.latency_ms
    assert (np.diff([cost.latency_ms for cost in costs]) < 0).all()
    assert not any(cost.size_bytes for cost in costs)


@pytest.mark.parametrize(
    ("target", "savings"),
    [
        (NATIVE, {"variable rate", "4-bit decoder", "token merging"}),
        (WEB, {"variable rate", "token merging"}),
        (MOBILE, {"4-bit decoder", "token merging"}),
        (SHERPA, {"4-bit decoder"}),
        (OPTIMUM, set()),
    ],
    ids=["native", "web", "ort-mobile", "sherpa-onnx", "optimum"],
)
def test_a_plan_takes_exactly_the_savings_that_its_target_can_store(
    statistics, pruning_config, target, savings
):
    workload = Workload(frame_count=500, token_count=30)
    cost_model = build_cost_model(statistics, pruning_config, workload, target)
    embedding_options = {4, 8} if "4-bit decoder" in savings else {8}
    assert set(cost_model.embedding) == (
        {None} if "variable rate" in savings else embedding_options
    )
    storable = {
        name
        for name in statistics.matrix_names
        if "4-bit decoder" in savings and not runs_on_encoder_frames(name)
    }

    # An unreachable limit makes the planner take every saving.
    smallest = minimize_divergence(cost_model, max_bytes=0, max_ms=inf).plan
    assert list_4_bit_weights(smallest) - {EMBEDDING} <= storable
    assert (smallest.step > 0) == (EMBEDDING not in smallest.bits) == ("variable rate" in savings)
    fastest = minimize_divergence(cost_model, max_bytes=inf, max_ms=0).plan
    assert list_4_bit_weights(fastest) - {EMBEDDING} == storable
    assert bool(fastest.low_rank_fractions) == ("variable rate" in savings)
    assert all(map(is_in_encoder, fastest.low_rank_fractions))
    assert (fastest.token_merging_fraction > 0) == ("token merging" in savings)

    dense_bytes = minimize_divergence(cost_model, max_bytes=inf, max_ms=inf).cost.size_bytes
    moderate = minimize_divergence(cost_model, max_bytes=0.9 * dense_bytes, max_ms=inf).plan
    assert list_4_bit_weights(moderate) - {EMBEDDING} <= storable
    assert (moderate.step > 0) == ("variable rate" in savings)


@pytest.mark.parametrize("target", [NATIVE, WEB], ids=lambda target: target.name)
def test_estimated_savings_are_near_those_of_the_packed_artifact(
    statistics, pruning_config, tmp_path, target
):
    workload = Workload(frame_count=500, token_count=30)
    cost_model = build_cost_model(statistics, pruning_config, workload, target)
    max_bytes = minimize_divergence(cost_model, max_bytes=inf, max_ms=inf).cost.size_bytes
    larger, smaller = (
        minimize_divergence(cost_model, max_bytes - n, inf) for n in (15_000, 50_000)
    )

    def measure_size(solution):
        compressed = apply_plan(statistics, pruning_config, solution.plan)
        target.write_artifact(compressed, tmp_path, statistics.padding_compression)
        return get_directory_size(tmp_path)

    estimated_bytes = larger.cost.size_bytes - smaller.cost.size_bytes
    assert measure_size(larger) - measure_size(smaller) == pytest.approx(estimated_bytes, rel=0.2)
