"""Numbers with units, as users write them: `40MB`, `80ms`, `5%`."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Quantity:
    name: str
    example: str
    units: dict[str, float]  # each suffix in lower case, in base units

    def parse(self, text: str) -> float:
        """Return `text` in base units, or raise `ValueError`."""
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(\D*)", text.strip().lower())
        if not match or match[2] not in self.units:
            raise ValueError(f"{text!r} is not a {self.name} like {self.example}")
        return float(match[1]) * self.units[match[2]]


_BYTE_UNITS = {"kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# A size without a unit takes the smaller megabyte, so that the result fits whichever was meant.
BYTES = Quantity("size", "40MB or 40MiB", _BYTE_UNITS | {"": 1e6, "m": 1e6, "g": 1e9})
MILLISECONDS = Quantity("time", "80ms or 0.5s", {"": 1, "ms": 1, "s": 1000})
SECONDS = Quantity("duration", "90s, 30min or 2h", {"": 1, "s": 1, "min": 60, "h": 3600})
FRACTION = Quantity("fraction", "5% or 0.05", {"": 1, "%": 0.01})
