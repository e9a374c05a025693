"""Choose a plan by Lagrangian relaxation, with one multiplier for each constraint.

For given multipliers and step size the objective separates, so each block takes its best option
independently. Bisection then finds the multipliers that satisfy the constraints.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import numpy as np

from phoneprune_edge.compression.low_rank import COST_FRACTIONS
from phoneprune_edge.compression.plan import CompressionPlan
from phoneprune_edge.compression.rate_curves import BIT_WIDTHS, STEPS
from phoneprune_edge.planning.constraints import BuildConstraints
from phoneprune_edge.planning.cost_model import CostModel
from phoneprune_edge.planning.costs import Cost
from phoneprune_export.weight_names import EMBEDDING, is_in_encoder

_RESOURCES = ("size_bytes", "latency_ms", "weight_count")  # the fields of Cost that have limits
_LATENCY_PRIORITY = 2  # a fraction of the latency is worth twice that fraction of the size
# In nats per token, for the amount of a resource that the baseline takes.
_MIN_MULTIPLIER, _MAX_MULTIPLIER = 1e-6, 1e4
_WEIGHT_COUNT_MARGIN = 0.95  # the estimate misses that the units which remain are the densest
_BISECTION_STEPS = 14
_COORDINATE_ASCENT_ROUNDS = 3


@dataclass(frozen=True)
class Solution:
    plan: CompressionPlan
    cost: Cost


def minimize_resources(
    cost_model: CostModel, constraints: BuildConstraints, max_divergence: float
) -> Solution:
    """Return the plan of minimum size and latency whose divergence is at most `max_divergence`.

    `constraints.min_sparsity` takes precedence over that limit.
    """
    baseline = cost_model.baseline
    latency_priority = 0 if constraints.is_size_only else _LATENCY_PRIORITY
    limits = Cost(inf, inf, inf, inf)
    if constraints.min_sparsity:
        max_fraction = (1 - constraints.min_sparsity) * _WEIGHT_COUNT_MARGIN
        limits = replace(limits, weight_count=max_fraction * baseline.weight_count)

    def solve_for_embedding(model: CostModel) -> Solution:
        def solve(multiplier: float) -> Solution:
            multipliers = Cost(size_bytes=multiplier, latency_ms=multiplier * latency_priority)
            return _solve_within_limits(model, limits, multipliers)

        multiplier, _ = _bisect(lambda value: solve(value).cost.divergence > max_divergence)
        return solve(multiplier)

    def rank_solution(solution: Solution) -> tuple[float, float]:
        relative_size = solution.cost.size_bytes / baseline.size_bytes
        relative_latency = solution.cost.latency_ms / baseline.latency_ms
        resource_use = relative_size + latency_priority * relative_latency
        return max(solution.cost.divergence, max_divergence), resource_use

    best = min(map(solve_for_embedding, _split_by_embedding(cost_model)), key=rank_solution)
    return replace(best, plan=replace(best.plan, min_sparsity=constraints.min_sparsity))


def minimize_divergence(cost_model: CostModel, max_bytes: float, max_ms: float) -> Solution:
    """Return the plan of minimum divergence within the limits, or else one that exceeds them."""
    limits = Cost(divergence=inf, size_bytes=max_bytes, latency_ms=max_ms, weight_count=inf)
    solutions = (
        _solve_within_limits(model, limits, Cost()) for model in _split_by_embedding(cost_model)
    )
    return min(solutions, key=lambda s: (s.cost.exceeds(limits), s.cost.divergence))


def find_nearest_feasible(
    cost_model: CostModel, max_bytes: float, max_ms: float, max_divergence: float
) -> Solution:
    """Return the plan within `max_divergence` that exceeds the other limits by the least factor."""

    def solve(slack: float) -> Solution:
        return minimize_divergence(cost_model, max_bytes * (1 + slack), max_ms * (1 + slack))

    _, slack = _bisect(lambda value: solve(value).cost.divergence <= max_divergence)
    solution = solve(slack)
    if solution.cost.divergence <= max_divergence:
        return solution
    return minimize_divergence(cost_model, inf, inf)


def solve_lagrangian(cost_model: CostModel, multipliers: Cost) -> Solution:
    """Return the plan that minimizes divergence plus each relative resource times its multiplier.

    `cost_model` has one embedding option.
    """
    baseline = cost_model.baseline
    coefficients = Cost(
        divergence=1,
        size_bytes=multipliers.size_bytes / baseline.size_bytes,
        latency_ms=multipliers.latency_ms / baseline.latency_ms,
        weight_count=multipliers.weight_count / baseline.weight_count,
    ).to_array()
    ((embedding_bits, embedding_costs),) = cost_model.embedding.items()
    merging_fraction, merging_cost = min(
        cost_model.token_merging.items(), key=lambda item: item[1].to_array() @ coefficients
    )
    objectives = {  # of each group, by its first matrix: [formats, STEPS]
        next(iter(group)): sum(table.compute_objective(coefficients) for table in group.values())
        for block in cost_model.blocks
        for group in block.matrix_groups
    }
    step_objective = embedding_costs.compute_objective(coefficients)
    step_objective += np.sum([np.min(values, axis=0) for values in objectives.values()], axis=0)
    # Without a price on size or sparsity, a larger step cannot pay.
    has_price = multipliers.size_bytes or multipliers.weight_count
    step_index = int(step_objective.argmin()) if has_price else 0

    total = cost_model.fixed + embedding_costs[step_index] + merging_cost
    unit_counts, bits = {}, {EMBEDDING: embedding_bits} if embedding_bits else {}
    low_rank_fractions = {}
    for block in cost_model.blocks:
        matrix_cost = Cost()
        for group in block.matrix_groups:
            format_index = int(np.argmin(objectives[next(iter(group))], axis=0)[step_index])
            for name, matrix_costs in group.items():
                bits[name] = BIT_WIDTHS[0 if is_in_encoder(name) else format_index]
                if format_index and is_in_encoder(name):
                    low_rank_fractions[name] = COST_FRACTIONS[format_index - 1]
                matrix_cost += matrix_costs[format_index, step_index]
        # The matrices shrink in proportion to the units that the block keeps.
        table = block.unit_costs.add_scaled(matrix_cost, block.unit_counts / block.unit_counts[0])
        index = int(table.compute_objective(coefficients).argmin())
        unit_counts[block.name] = int(block.unit_counts[index])
        total += table[index]
    step = STEPS[step_index]
    plan = CompressionPlan(unit_counts, step, bits, merging_fraction, low_rank_fractions)
    return Solution(plan, total)


def _split_by_embedding(cost_model: CostModel) -> Iterator[CostModel]:
    """Yield a model for each embedding option, which is too large a step for a multiplier."""
    for bits, cost in cost_model.embedding.items():
        yield replace(cost_model, embedding={bits: cost})


def _solve_within_limits(cost_model: CostModel, limits: Cost, base_multipliers: Cost) -> Solution:
    """Raise each limited resource's multiplier over `base_multipliers` until its limit holds."""
    limited_resources = [name for name in _RESOURCES if getattr(limits, name) < inf]
    increments = dict.fromkeys(limited_resources, 0.0)

    def solve(candidate_increments: dict[str, float]) -> Solution:
        multipliers = base_multipliers + Cost(**candidate_increments)
        return solve_lagrangian(cost_model, multipliers)

    def is_within_limit(resource: str, increment: float) -> bool:
        cost = solve(increments | {resource: increment}).cost
        return getattr(cost, resource) <= getattr(limits, resource)

    for round_index in range(_COORDINATE_ASCENT_ROUNDS if len(limited_resources) > 1 else 1):
        for resource in limited_resources:
            # The last round never lowers a multiplier, so that it breaks no limit that holds.
            if round_index < _COORDINATE_ASCENT_ROUNDS - 1:
                increments[resource] = 0
            if not is_within_limit(resource, increments[resource]):
                _, increments[resource] = _bisect(partial(is_within_limit, resource))
    return solve(increments)


def _bisect(predicate: Callable[[float], bool]) -> tuple[float, float]:
    """Return values on either side of where `predicate` becomes true. The lower one may be 0."""
    low, high = _MIN_MULTIPLIER, _MAX_MULTIPLIER
    for _ in range(_BISECTION_STEPS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return low if low > _MIN_MULTIPLIER else 0, high
