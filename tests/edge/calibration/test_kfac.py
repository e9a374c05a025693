"""Measuring K-FAC factors."""

from dataclasses import asdict

import torch

from phoneprune_edge.calibration import tracing
from phoneprune_edge.calibration.kfac import compute_kfac_factors
from phoneprune_edge.model.hardware import create_calibration_model


def test_factors_do_not_depend_on_the_number_of_passes(statistics, monkeypatch):
    model = create_calibration_model(statistics.checkpoint)
    examples = statistics.build_examples()[:3]

    def compute_factors():
        return {name: asdict(record) for name, record in compute_kfac_factors(model, examples)}

    assert len(list(tracing.group_layers_by_memory(model))) == 1
    expected = compute_factors()
    monkeypatch.setattr(tracing, "_MAX_ACCUMULATOR_BYTES", 100_000)
    assert len(list(tracing.group_layers_by_memory(model))) > 2
    torch.testing.assert_close(compute_factors(), expected)
