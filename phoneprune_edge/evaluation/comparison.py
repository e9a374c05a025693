"""The paired comparison of two models on the same clips, for `build`, `evaluate` and `verify`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from phoneprune_edge.evaluation.error_rates import ErrorCounts, count_errors
from phoneprune_edge.evaluation.resampling import bootstrap_mean_ratio
from phoneprune_edge.results.record import ConfidenceInterval


@dataclass(frozen=True)
class PairedComparison:
    model: ErrorCounts
    baseline: ErrorCounts

    @cached_property
    def model_rate(self) -> ConfidenceInterval:
        return self.model.compute_rate()

    @cached_property
    def baseline_rate(self) -> ConfidenceInterval:
        return self.baseline.compute_rate()

    @cached_property
    def error_ratio(self) -> ConfidenceInterval | None:
        """The model's errors ÷ the baseline's, or None if the baseline makes none."""
        return compute_mean_error_ratio([self]) if self.baseline.edits.any() else None


def compare_hypotheses(
    references: Sequence[str],
    model_hypotheses: Sequence[str],
    baseline_hypotheses: Sequence[str],
    language: str,
) -> PairedComparison | None:
    """Score both models against `references`. Return None if those have no words."""
    model = count_errors(references, model_hypotheses, language)
    if not model.lengths.any():
        return None
    return PairedComparison(model, count_errors(references, baseline_hypotheses, language))


def compute_mean_error_ratio(comparisons: Sequence[PairedComparison]) -> ConfidenceInterval:
    """Return the mean error ratio over several test sets, with a paired interval."""
    return bootstrap_mean_ratio([(pair.model.edits, pair.baseline.edits) for pair in comparisons])
