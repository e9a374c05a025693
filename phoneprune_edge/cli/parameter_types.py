"""click parameter types."""

from pathlib import Path
from typing import Any

import click

from phoneprune_edge.common.quantities import Quantity

PATH = click.Path(path_type=Path, readable=False)  # the code that opens it reports the error


class QuantityType(click.ParamType):
    """A number with an optional unit, converted to the quantity's base unit."""

    def __init__(self, quantity: Quantity) -> None:
        self.name, self._quantity = quantity.name, quantity

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        try:
            return self._quantity.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class TemperatureList(click.ParamType):
    name = "t,t,..."

    def convert(self, value: Any, param: Any, ctx: Any) -> list[float]:
        try:
            return [float(part) for part in str(value).split(",")]
        except ValueError:
            self.fail(f"{value!r} is not a list like 0,0.4,0.8", param, ctx)
