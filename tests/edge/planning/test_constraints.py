"""The limits of a budget."""

import pytest

from phoneprune_edge.cli.parameter_types import QuantityType
from phoneprune_edge.common.quantities import BYTES, FRACTION, MILLISECONDS


@pytest.mark.parametrize(
    ("quantity", "text", "expected"),
    [
        (BYTES, "40", 40e6),
        (BYTES, " 1.5 MiB", 1.5 * 2**20),
        (MILLISECONDS, "0.2S", 200),
        (MILLISECONDS, "80ms", 80),
        (FRACTION, "5 %", 0.05),
        (FRACTION, ".1", 0.1),
    ],
)
def test_budget_options_accept_units(quantity, text, expected):
    assert QuantityType(quantity).convert(text, param=None, ctx=None) == pytest.approx(expected)
