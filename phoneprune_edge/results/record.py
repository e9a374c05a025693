"""Conversion between result records and JSON values."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import dacite


@dataclass(frozen=True)
class Record:
    """The base class of every result."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, at every depth, as values that `json.dumps` accepts."""
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Return the record that `values` describes. Unknown keys are ignored."""
        return dacite.from_dict(cls, values)


@dataclass(frozen=True)
class ConfidenceInterval(Record):
    """A point estimate and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def format(self, scale: float = 1, unit: str = "", digits: int = 2) -> str:
        """Return text such as `4.10% (3.52 to 4.71)`, with each number multiplied by `scale`."""
        value, low, high = (f"{scale * x:.{digits}f}" for x in (self.value, self.low, self.high))
        return f"{value}{unit} ({low} to {high})"
