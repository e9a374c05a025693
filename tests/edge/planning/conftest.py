from dataclasses import replace
from math import inf

import pytest

from phoneprune_edge.planning.cost_model import Workload, build_cost_model
from phoneprune_edge.planning.lagrangian import minimize_divergence


@pytest.fixture(scope="session")
def cost_model(statistics, pruning_config):
    """The tiny model's, scaled so that removing everything about doubles the error rate."""
    model = build_cost_model(statistics, pruning_config, Workload(frame_count=500, token_count=30))
    smallest = minimize_divergence(model, max_bytes=0, max_ms=inf)
    return replace(model, entropy=smallest.cost.divergence)
