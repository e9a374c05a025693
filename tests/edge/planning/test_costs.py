"""Arithmetic on costs and on tables of them."""

from dataclasses import fields, replace

import numpy as np
import pytest

from phoneprune_edge.planning.costs import Cost, CostTable


def test_costs_add_by_field():
    assert Cost(1, 2, 3, 4) + Cost(10, 20, 30, 40) == Cost(11, 22, 33, 44)
    assert Cost() + Cost(latency_ms=-3) == Cost(0, 0, -3, 0)


@pytest.mark.parametrize("field_name", [field.name for field in fields(Cost)])
def test_a_cost_exceeds_its_limits_if_any_field_is_greater(field_name):
    limits = Cost(1, 1, 1, 1)
    assert not limits.exceeds(limits)
    assert replace(Cost(), **{field_name: 2}).exceeds(limits)


def test_a_table_broadcasts_its_columns_to_one_grid():
    table = CostTable.from_columns(divergence=[[1], [2]], size_bytes=[10, 20, 30], weight_count=7)
    assert table[0, 0] == Cost(divergence=1, size_bytes=10, latency_ms=0, weight_count=7)
    assert table[1, 2] == Cost(divergence=2, size_bytes=30, latency_ms=0, weight_count=7)


def test_the_objective_weights_each_field_by_its_coefficient():
    table = CostTable.from_columns([[1], [2]], size_bytes=[3, 4], latency_ms=5, weight_count=6)
    coefficients = Cost(divergence=1, size_bytes=10, latency_ms=100, weight_count=1000).to_array()
    assert table.compute_objective(coefficients).tolist() == [[6531, 6541], [6532, 6542]]


def test_add_scaled_uses_one_factor_for_each_entry_and_copies_the_table():
    table = CostTable.from_columns(divergence=[0, 1])
    total = table.add_scaled(Cost(2, 4, 6, 8), factors=np.array([1, 0.5]))
    assert (total[0], total[1]) == (Cost(2, 4, 6, 8), Cost(2, 2, 3, 4))
    assert table[1] == Cost(divergence=1)
