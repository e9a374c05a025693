"""Pruning one matrix with ADMM."""

import torch

from phoneprune_edge.compression.admm import prune_matrix
from phoneprune_edge.compression.sparsegpt import prune_with_sparsegpt


def test_admm_beats_sparsegpt_which_beats_magnitude_pruning(layer):
    weight = layer.weight
    admm = prune_matrix(weight, layer.factors, torch.ones(1), keep_count=1280)
    sparsegpt = prune_with_sparsegpt(weight, layer.inputs.T.cov(), sparsity=0.5)
    magnitude = weight * (weight.abs() > weight.abs().median())
    assert admm.count_nonzero() == sparsegpt.count_nonzero() == 1280
    assert layer.compute_loss(admm) < layer.compute_loss(sparsegpt)
    assert layer.compute_loss(sparsegpt) < 0.5 * layer.compute_loss(magnitude)
