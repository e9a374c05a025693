"""Unstructured pruning by PhonePrune and by its baselines."""

from dataclasses import replace

import numpy as np
import pytest

from phoneprune_edge.calibration.focus import FocusScore
from phoneprune_edge.compression.config import METHODS
from phoneprune_edge.compression.pipeline import compress_model
from phoneprune_edge.compression.saliency import make_triplet_config
from phoneprune_edge.compression.unstructured import prune_unstructured


@pytest.mark.parametrize("method", METHODS)
def test_every_method_reaches_the_requested_sparsity(statistics, pruning_config, method):
    config = replace(pruning_config, method=method, sparsity=0.6)
    pruned, report = compress_model(statistics, config)
    assert report.sparsity == pytest.approx(0.6, abs=0.002)
    assert report.triplets.count == (3 if method in ("phoneprune", "paper") else 0)
    is_only_masked = all(
        np.array_equal(pruned.weights[name], statistics.checkpoint.weights[name] * mask)
        for name, mask in pruned.masks.items()
    )
    assert is_only_masked == (method not in ("phoneprune", "obs"))
    is_uniform = np.ptp([mask.mean() for mask in pruned.masks.values()]) < 0.002
    assert is_uniform == (method in ("obs", "l1", "random"))


def test_the_paper_method_thresholds_the_published_formula(statistics, pruning_config):
    config = replace(pruning_config, method="paper", gamma=0.25)
    pruned = prune_unstructured(statistics, config)
    store = statistics.compute_focus_scores(make_triplet_config(config), is_published_formula=True)
    kept_scores, removed_scores = [], []
    for name in statistics.matrix_names:
        focus = store.load(name, FocusScore, "cpu").values.numpy()
        assert (focus.min(), focus.max()) == (0, 1)
        scores = 0.75 * np.abs(statistics.checkpoint.weights[f"{name}.weight"]) + 0.25 * focus
        mask = pruned.masks[f"{name}.weight"]
        kept_scores += scores[mask].tolist()
        removed_scores += scores[~mask].tolist()
    assert max(removed_scores) < 1.005 * min(kept_scores)
