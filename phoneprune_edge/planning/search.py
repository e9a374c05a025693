"""Plan, build and validate, until a model satisfies the constraints or none can."""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import inf

import numpy as np

from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.plan import CompressionPlan
from phoneprune_edge.errors import InfeasiblePlanError
from phoneprune_edge.evaluation.latency import measure_latency, select_timed_clips
from phoneprune_edge.evaluation.validation import AccuracyValidator
from phoneprune_edge.planning.constraints import BuildConstraints
from phoneprune_edge.planning.cost_model import CostModel, Workload, build_cost_model
from phoneprune_edge.planning.costs import Cost
from phoneprune_edge.planning.divergence import ERROR_GROWTH_FACTOR, EXPORT_ERROR_INCREASE
from phoneprune_edge.planning.lagrangian import (
    find_nearest_feasible,
    minimize_divergence,
    minimize_resources,
)
from phoneprune_edge.results.build import BuildAttempt
from phoneprune_export.targets import Target

# Builds and validates a plan, replacing the previous one's output.
PlanBuilder = Callable[[CompressionPlan], BuildAttempt]

_MAX_ATTEMPTS = 4
# Of `max_loss`: the prediction up to which a first plan is conservative enough not to be rebuilt.
_MAX_FIRST_PLAN_FRACTION = 0.75
_MAX_LANGUAGE_FACTOR = 2  # of the limit on the mean over languages, for the worst language
_FAILURE_BACKOFF_FACTOR = 0.6  # applied in addition after a failed validation
_MAX_BACKOFF_FACTOR = 0.75  # of the estimated divergence, from one attempt to the next
_SIZE_MARGIN, _LATENCY_MARGIN = 0.99, 0.95
_logger = logging.getLogger(__name__)


def calibrate_cost_model(
    statistics: CalibrationStatistics,
    config: PruningConfig,
    validator: AccuracyValidator,
    target: Target,
) -> tuple[CostModel, float]:
    """Return the cost model, and this machine's measured milliseconds per estimated one."""
    clips = select_timed_clips(validator.validation_sets) or [
        (utterances[0].samples, language) for language, utterances in statistics.speech.items()
    ]
    baseline = statistics.baseline.create_transcriber()
    select_frames = statistics.padding_compression.select_frames
    frame_counts = [len(select_frames(len(audio))[0]) for audio, _ in clips]
    # Language detection and the end-of-text token each take a step too.
    step_counts = [
        len(baseline.transcribe(audio, language).tokens) + 2 for audio, language in clips
    ]
    workload = Workload(float(np.mean(frame_counts)), float(np.mean(step_counts)))
    cost_model = build_cost_model(statistics, config, workload, target)
    # The cost model describes one decoding pass. Retries count in a built plan's measured latency,
    # from which the search corrects this scale.
    (latency,) = measure_latency(clips, [baseline], include_retried=False)
    return cost_model, latency.total / cost_model.baseline.latency_ms


def search_plans(
    cost_model: CostModel,
    latency_scale: float,
    constraints: BuildConstraints,
    build_plan: PlanBuilder,
    start_at_limit: bool = True,
) -> None:
    """Call `build_plan` until its last result is acceptable, or raise `InfeasiblePlanError`.

    Without `start_at_limit`, the first plan is already a conservative one.
    """
    if constraints.has_resource_limit:
        _search_within_resources(cost_model, latency_scale, constraints, build_plan)
    else:
        _search_within_loss(cost_model, constraints, build_plan, start_at_limit)


def _search_within_loss(
    cost_model: CostModel,
    constraints: BuildConstraints,
    build_plan: PlanBuilder,
    start_at_limit: bool,
) -> None:
    nats_per_loss, max_loss = cost_model.entropy / ERROR_GROWTH_FACTOR, constraints.max_loss
    first_plan_fraction = _MAX_FIRST_PLAN_FRACTION
    if constraints.averages_languages:  # a mean is less noisy than the worst language
        first_plan_fraction, start_at_limit = 1, False
    conservative_loss = max(constraints.target_fraction * max_loss - EXPORT_ERROR_INCREASE, 0)
    first_loss = max_loss - EXPORT_ERROR_INCREASE if start_at_limit else conservative_loss
    solution = minimize_resources(cost_model, constraints, first_loss * nats_per_loss)
    safest = minimize_resources(cost_model, constraints, max_divergence=0)
    for attempt_number in range(1, _MAX_ATTEMPTS + 1):
        attempt = build_plan(solution.plan)
        estimated_loss = solution.cost.divergence / nats_per_loss + EXPORT_ERROR_INCREASE
        expected_loss = _get_expected_loss(attempt, constraints) or estimated_loss
        tolerated_loss = max_loss * (first_plan_fraction if attempt_number == 1 else 1)
        if attempt.verdict == "passed":
            return
        if attempt.verdict == "inconclusive" and expected_loss <= tolerated_loss:
            return
        is_acceptable = attempt.verdict != "failed" and expected_loss <= max_loss

        pruning_loss = max(expected_loss - EXPORT_ERROR_INCREASE, 1e-9)
        backoff_factor = min(conservative_loss / pruning_loss, _MAX_BACKOFF_FACTOR)
        if attempt.verdict == "failed":
            backoff_factor *= _FAILURE_BACKOFF_FACTOR
        floor = safest.cost.divergence  # which `min_sparsity` costs in any case
        next_divergence = floor + (solution.cost.divergence - floor) * backoff_factor
        if attempt_number >= _MAX_ATTEMPTS - 1:  # the last attempt is the safest plan
            next_divergence = 0
        previous_plan = solution.plan
        solution = minimize_resources(cost_model, constraints, next_divergence)
        if solution.plan == previous_plan and not is_acceptable:
            solution = safest
        if solution.plan == previous_plan:
            break
        _logger.info("Built %s. Trying a more conservative plan.", attempt)
    if not is_acceptable:
        raise _make_infeasible_error(constraints, f"the most conservative one, built at {attempt}")


def _get_expected_loss(attempt: BuildAttempt, constraints: BuildConstraints) -> float | None:
    """Return the prediction that `constraints.max_loss` applies to."""
    worst_loss, mean_loss = attempt.expected_loss, attempt.expected_mean_loss
    if constraints.averages_languages and worst_loss and mean_loss:
        return max(mean_loss, worst_loss / _MAX_LANGUAGE_FACTOR)
    return worst_loss


def _search_within_resources(
    cost_model: CostModel,
    latency_scale: float,
    constraints: BuildConstraints,
    build_plan: PlanBuilder,
) -> None:
    """Each missed limit corrects its own estimate: latency by a factor, and size by an offset.

    A factor would undercorrect the size, because its error does not shrink with the weights.
    """
    max_bytes = constraints.max_size_bytes * _SIZE_MARGIN
    max_divergence = constraints.max_loss * cost_model.entropy / ERROR_GROWTH_FACTOR
    for attempt_number in range(1, _MAX_ATTEMPTS + 1):
        max_ms = constraints.max_latency_ms * _LATENCY_MARGIN / latency_scale
        solution = minimize_divergence(cost_model, max_bytes, max_ms)
        if solution.cost.exceeds(Cost(max_divergence, max_bytes, max_ms, weight_count=inf)):
            nearest = find_nearest_feasible(cost_model, max_bytes, max_ms, max_divergence).cost
            ms = nearest.latency_ms * latency_scale
            estimate = f"estimated at {nearest.size_bytes / 2**20:.1f} MiB and {ms:.0f} ms"
            raise _make_infeasible_error(constraints, estimate)
        attempt = build_plan(solution.plan)
        is_over_loss = (attempt.expected_loss or 0) > constraints.max_loss
        if attempt.verdict == "failed" or (attempt.verdict == "inconclusive" and is_over_loss):
            break
        latency_ms = attempt.latency_ms or 0
        is_too_large = attempt.size_bytes > constraints.max_size_bytes
        is_too_slow = latency_ms > constraints.max_latency_ms
        if not is_too_large and not is_too_slow:
            return
        if is_too_large:
            size_error = Cost(size_bytes=attempt.size_bytes - solution.cost.size_bytes)
            cost_model = replace(cost_model, fixed=cost_model.fixed + size_error)
        if is_too_slow:
            latency_scale = latency_ms / solution.cost.latency_ms
        if attempt_number < _MAX_ATTEMPTS:
            _logger.info("Built %s. That exceeds the budget, so planning again.", attempt)
    raise _make_infeasible_error(constraints, f"built at {attempt}")


def _make_infeasible_error(constraints: BuildConstraints, nearest: str) -> InfeasiblePlanError:
    requirements = []
    if constraints.min_sparsity:
        requirements.append(f"{constraints.min_sparsity:.0%} sparsity")
    if constraints.max_size_bytes < inf:
        requirements.append(f"{constraints.max_size_bytes / 2**20:.1f} MiB")
    if constraints.max_latency_ms < inf:
        requirements.append(f"{constraints.max_latency_ms:g} ms")
    requirements.append(f"at most {constraints.max_loss:.0%} more errors")
    return InfeasiblePlanError(
        f"no plan fits {' and '.join(requirements)}. The nearest is {nearest}. Relax the limits, "
        "give more calibration speech, or start from a smaller model"
    )
