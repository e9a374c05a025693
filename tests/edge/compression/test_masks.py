"""Allocating sparsity among matrices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_edge.compression.masks import allocate_keep_counts


@given(st.floats(0.01, 0.9))
def test_the_global_threshold_gives_the_requested_sparsity(sparsity):
    torch.manual_seed(0)
    scores = {"low": torch.rand(50, 40), "high": 3 * torch.rand(100, 30)}
    keep_counts = allocate_keep_counts(scores.items(), sparsity, max_layer_sparsity=0.95)
    assert 1 - sum(keep_counts.values()) / 5000 == pytest.approx(sparsity, abs=0.002)
    assert 0.049 < keep_counts["low"] / 2000 < keep_counts["high"] / 3000
