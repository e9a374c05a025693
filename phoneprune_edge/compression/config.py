"""The pruning options, with their defaults and limits. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from phoneprune_edge.errors import OptionError

METHODS = ("phoneprune", "obs", "paper", "l1", "l0", "random")
DEFAULT_TEACHER_EPOCHS = 2.0
_MAX_SPARSITY = 0.9
_MAX_TRIPLETS = 4096
_MAX_DISTILLATION_EPOCHS = 100


@dataclass(frozen=True)
class PruningConfig:
    """Error messages use the public names of these fields, which are those of the flags."""

    sparsity: float = 0.5
    method: str = "phoneprune"
    gamma: float = 0.5  # the weight of the focus score against the general saliency
    triplet_count: int = 128
    distillation_epochs: float = 0.0
    teacher: str | None = None  # the hub name or directory that distillation learns from
    contrast_paths: tuple[Path, ...] = ()  # tables that extend the built-in ones
    use_random_phones: bool = False  # in place of triplets, as an experimental control

    def __post_init__(self) -> None:
        if not 0 < self.sparsity <= _MAX_SPARSITY:
            raise OptionError(f"sparsity must be > 0 and <= {_MAX_SPARSITY}, got {self.sparsity:g}")
        if self.method not in METHODS:
            raise OptionError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}")
        if not 0 <= self.gamma <= 1:
            raise OptionError(f"gamma must be from 0 to 1, got {self.gamma:g}")
        if not 1 <= self.triplet_count <= _MAX_TRIPLETS:
            raise OptionError(
                f"triplets must be from 1 to {_MAX_TRIPLETS}, got {self.triplet_count}"
            )
        if not 0 <= self.distillation_epochs <= _MAX_DISTILLATION_EPOCHS:
            raise OptionError(
                f"recovery must be from 0 to {_MAX_DISTILLATION_EPOCHS} epochs, "
                f"got {self.distillation_epochs:g}"
            )
        if self.teacher and not self.distillation_epochs:
            raise OptionError("teacher needs recovery > 0, got 0")

    @property
    def uses_triplets(self) -> bool:
        return self.method in ("phoneprune", "paper") and self.gamma > 0
