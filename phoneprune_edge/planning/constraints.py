"""What a build must achieve: a preset, a budget or a fixed sparsity."""

from dataclasses import dataclass
from math import inf

from phoneprune_edge.errors import OptionError

_DEFAULT_BUDGET_MAX_LOSS = 0.3


@dataclass(frozen=True)
class BuildConstraints:
    name: str
    max_loss: float  # the relative increase in WER or CER over the source model
    max_size_bytes: float = inf
    max_latency_ms: float = inf
    min_sparsity: float = 0
    is_size_only: bool = False  # latency does not count
    # Plans aim at `max_loss` as the mean over languages, and allow a single language twice as much.
    averages_languages: bool = False
    # The fraction of `max_loss` that a plan aims at, for when validation is inconclusive.
    target_fraction: float = 0.6

    @property
    def has_resource_limit(self) -> bool:
        """Whether to minimize loss within a size or latency, and not the reverse."""
        return min(self.max_size_bytes, self.max_latency_ms) < inf


DENSE = BuildConstraints("dense", max_loss=0.05)
BALANCED = BuildConstraints(
    "balanced", max_loss=0.05, averages_languages=True, target_fraction=0.95
)
SMALL = BuildConstraints(
    "small", max_loss=0.2, min_sparsity=0.5, is_size_only=True, averages_languages=True
)
PRESETS = {preset.name: preset for preset in (DENSE, BALANCED, SMALL)}
# `PruningConfig.sparsity` applies, and the model is written whatever its verdict.
FIXED_SPARSITY = BuildConstraints("sparsity", max_loss=0.05)


def make_budget(
    max_size: float | None = None, max_latency: float | None = None, max_loss: float | None = None
) -> BuildConstraints:
    """Return constraints on bytes, milliseconds and relative error. None leaves one open."""
    for name, value in (("max_size", max_size), ("max_latency", max_latency)):
        if value is not None and not 0 < value < inf:
            raise OptionError(f"{name} must be > 0, got {value:g}")
    if max_loss is not None and not 0 < max_loss <= 1:
        raise OptionError(
            f"max_loss must be > 0 and <= 1, got {max_loss:g}: "
            "for 1.05 times the errors, write 5% or 0.05"
        )
    return BuildConstraints(
        "budget",
        max_loss=max_loss or _DEFAULT_BUDGET_MAX_LOSS,
        max_size_bytes=max_size or inf,
        max_latency_ms=max_latency or inf,
    )
