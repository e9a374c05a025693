"""The result of a build."""

from dataclasses import dataclass, fields

from phoneprune_edge.results.export import ExportReport
from phoneprune_edge.results.pruning import PruningReport
from phoneprune_edge.results.record import Record
from phoneprune_edge.results.validation import (
    StoredValidation,
    ValidationReport,
    ValidationSummary,
    Verdict,
)


@dataclass(frozen=True)
class BuildAttempt(Record):
    """One compression plan that was built and validated."""

    size_bytes: int
    latency_ms: float | None
    # The relative increase in error rate that KL divergence predicts, in the worst language.
    expected_loss: float | None
    verdict: Verdict
    expected_mean_loss: float | None = None  # as `expected_loss`, but the mean over languages

    def __str__(self) -> str:
        parts = [f"{self.size_bytes / 2**20:.1f} MiB"]
        if self.latency_ms is not None:
            parts.append(f"{self.latency_ms:.0f} ms")
        if self.expected_loss is not None:
            parts.append(f"about {self.expected_loss:.1%} more errors expected")
        return f"{', '.join(parts)}; validation {self.verdict}"


@dataclass(frozen=True)
class BuildReport(Record):
    """The last attempt of a build, stage by stage."""

    goal: str  # a preset's name, "budget" or "sparsity"
    pruning: PruningReport | None  # None for the `dense` preset
    export: ExportReport
    check: ValidationReport
    attempts: list[BuildAttempt]  # in order
    page: str | None  # the path of the HTML report; None if the build wrote nothing

    def to_stored_validation(self) -> StoredValidation:
        """Return what the manifest records of this build's validation."""
        shared = {
            field.name: getattr(self.check, field.name) for field in fields(ValidationSummary)
        }
        *earlier_attempts, last_attempt = self.attempts
        return StoredValidation(
            **shared,
            goal=self.goal,
            expected_loss=last_attempt.expected_loss,
            earlier_attempts=[str(attempt) for attempt in earlier_attempts],
        )
