"""The four quantities that the planner trades against each other."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Cost:
    """What a plan, or one choice within it, is estimated to cost.

    The same record holds a limit, or a Lagrange multiplier, for each quantity.
    """

    divergence: float = 0  # KL divergence from the source model, in nats per token
    size_bytes: float = 0
    latency_ms: float = 0  # for a typical clip
    weight_count: float = 0  # kept attention and feed-forward weights

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.divergence + other.divergence,
            self.size_bytes + other.size_bytes,
            self.latency_ms + other.latency_ms,
            self.weight_count + other.weight_count,
        )

    def exceeds(self, limits: Self) -> bool:
        return bool((self.to_array() > limits.to_array()).any())

    def to_array(self) -> NDArray[np.float64]:
        return np.array([self.divergence, self.size_bytes, self.latency_ms, self.weight_count])


@dataclass(frozen=True)
class CostTable:
    """The costs of a grid of alternatives, stored so that they are compared in one product."""

    _values: NDArray[np.float64]  # [*grid, field of Cost]

    @classmethod
    def from_columns(
        cls,
        divergence: ArrayLike = 0,
        size_bytes: ArrayLike = 0,
        latency_ms: ArrayLike = 0,
        weight_count: ArrayLike = 0,
    ) -> Self:
        """Broadcast the four quantities to one grid."""
        columns = np.broadcast_arrays(divergence, size_bytes, latency_ms, weight_count)
        return cls(np.stack(columns, axis=-1).astype(np.float64))

    @classmethod
    def repeat(cls, cost: Cost, count: int) -> Self:
        """Return a one-dimensional table of `count` equal entries."""
        return cls(np.tile(cost.to_array(), (count, 1)))

    def __getitem__(self, index: int | tuple[int, int]) -> Cost:
        return Cost(*self._values[index].tolist())

    def add_scaled(self, cost: Cost, factors: NDArray[np.float64]) -> Self:
        """Return this one-dimensional table with `factors[i]` times `cost` added to entry i."""
        return type(self)(self._values + np.outer(factors, cost.to_array()))

    def compute_objective(self, coefficients: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each entry's weighted sum. `coefficients` comes from `Cost.to_array`."""
        return self._values @ coefficients
