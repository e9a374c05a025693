"""The composite saliency."""

import torch

from phoneprune_edge.compression.admm import prune_matrix
from phoneprune_edge.compression.saliency import compute_saliency_multiplier


def test_a_larger_gamma_keeps_more_weights_with_a_high_focus_score(layer):
    is_focused = torch.rand(layer.weight.shape) < 0.2

    def count_kept_focused_weights(gamma):
        multiplier = compute_saliency_multiplier(layer.factors, 0.5 + 3 * is_focused, gamma)
        pruned = prune_matrix(layer.weight, layer.factors, multiplier, keep_count=1280)
        return pruned[is_focused].count_nonzero()

    counts = {gamma: count_kept_focused_weights(gamma) for gamma in (0, 0.5, 1)}
    assert 1.2 * counts[0] < counts[0.5] < counts[1]
