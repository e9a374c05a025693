"""Unstructured pruning to a given sparsity: PhonePrune, and its baselines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from phoneprune_edge.calibration.covariance import InputMoments
from phoneprune_edge.calibration.focus import FocusScore
from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.compression.admm import prune_matrix
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.masks import allocate_keep_counts, compute_topk_mask
from phoneprune_edge.compression.saliency import (
    SaliencyStore,
    compute_saliency,
    make_triplet_config,
)
from phoneprune_edge.compression.sparsegpt import prune_with_sparsegpt
from phoneprune_edge.model.hardware import get_device
from phoneprune_export.checkpoint import Checkpoint

# Saliency is a second-order estimate, which holds for small changes only. So no matrix is pruned
# beyond this, or beyond halfway from the requested sparsity to 1 if that is more.
_LAYER_SPARSITY_CAP = 0.8


@dataclass(frozen=True)
class _PrunedMatrix:
    name: str
    weight: Tensor
    input_mean: Tensor | None = None  # given if the bias is to compensate for the change


_PrunedMatrices = Iterator[_PrunedMatrix]


def prune_unstructured(statistics: CalibrationStatistics, config: PruningConfig) -> Checkpoint:
    """Return the source pruned by `config.method`. Its matrices and their biases are new arrays."""
    weights, masks = dict(statistics.checkpoint.weights), {}
    for pruned in _METHODS[config.method](statistics, config):
        weight_name, bias_name = f"{pruned.name}.weight", f"{pruned.name}.bias"
        weights[weight_name] = pruned.weight.cpu().numpy()
        masks[weight_name] = weights[weight_name] != 0
        weights[bias_name] = weights[bias_name].copy()
        if pruned.input_mean is not None:
            removed = _get_weight(statistics, pruned.name) - pruned.weight
            weights[bias_name] += (removed @ pruned.input_mean).cpu().numpy()
    return replace(statistics.checkpoint, weights=weights, masks=masks)


def _prune_phoneprune(statistics: CalibrationStatistics, config: PruningConfig) -> _PrunedMatrices:
    """Allocate sparsity by a global threshold on composite saliency, then solve with ADMM."""
    saliency = SaliencyStore.compute(statistics, config)
    scores = (
        (name, compute_saliency(name, _get_weight(statistics, name), *saliency.load(name)))
        for name in statistics.matrix_names
    )
    max_layer_sparsity = max(_LAYER_SPARSITY_CAP, (1 + config.sparsity) / 2)
    keep_counts = allocate_keep_counts(scores, config.sparsity, max_layer_sparsity)
    for name, weight in _iterate_weights(statistics):
        factors, multiplier = saliency.load(name)
        pruned = prune_matrix(weight, factors, multiplier, keep_counts[name])
        yield _PrunedMatrix(name, pruned, factors.input_mean)


def _prune_obs(statistics: CalibrationStatistics, config: PruningConfig) -> _PrunedMatrices:
    store = statistics.compute_input_moments()
    for name, weight in _iterate_weights(statistics):
        moments = store.load(name, InputMoments)
        pruned = prune_with_sparsegpt(weight, moments.covariance, config.sparsity)
        yield _PrunedMatrix(name, pruned, moments.mean)


def _prune_paper(statistics: CalibrationStatistics, config: PruningConfig) -> _PrunedMatrices:
    """Apply the published formula: a global threshold on S = (1 − γ)·|W| + γ·S̃."""
    store = statistics.compute_focus_scores(make_triplet_config(config), is_published_formula=True)

    def compute_score(name: str) -> Tensor:
        magnitude = _get_weight(statistics, name).abs()
        if store is None:
            return magnitude
        return torch.lerp(magnitude, store.load(name, FocusScore).values, config.gamma)

    return _mask_globally(statistics, config.sparsity, compute_score)


def _prune_l0(statistics: CalibrationStatistics, config: PruningConfig) -> _PrunedMatrices:
    """Apply global magnitude pruning, which is the projection onto an L0 ball."""
    return _mask_globally(
        statistics, config.sparsity, lambda name: _get_weight(statistics, name).abs()
    )


def _prune_l1(statistics: CalibrationStatistics, config: PruningConfig) -> _PrunedMatrices:
    """Apply layer-wise magnitude pruning."""
    return _mask_layer_wise(statistics, config.sparsity, torch.abs)


def _prune_random(statistics: CalibrationStatistics, config: PruningConfig) -> _PrunedMatrices:
    generator = torch.Generator().manual_seed(0)
    return _mask_layer_wise(
        statistics, config.sparsity, lambda weight: torch.rand(weight.shape, generator=generator)
    )


def _mask_globally(
    statistics: CalibrationStatistics, sparsity: float, compute_score: Callable[[str], Tensor]
) -> _PrunedMatrices:
    scores = ((name, compute_score(name)) for name in statistics.matrix_names)
    keep_counts = allocate_keep_counts(scores, sparsity)
    for name, weight in _iterate_weights(statistics):
        mask = compute_topk_mask(compute_score(name), keep_counts[name])
        yield _PrunedMatrix(name, weight * mask)


def _mask_layer_wise(
    statistics: CalibrationStatistics, sparsity: float, compute_score: Callable[[Tensor], Tensor]
) -> _PrunedMatrices:
    for name, weight in _iterate_weights(statistics):
        keep_count = weight.numel() - round(sparsity * weight.numel())
        mask = compute_topk_mask(compute_score(weight), keep_count)
        yield _PrunedMatrix(name, weight * mask.to(get_device()))


def _iterate_weights(statistics: CalibrationStatistics) -> Iterator[tuple[str, Tensor]]:
    for name in track_progress(statistics.matrix_names, "Pruning"):
        yield name, _get_weight(statistics, name)


def _get_weight(statistics: CalibrationStatistics, matrix_name: str) -> Tensor:
    return torch.from_numpy(statistics.checkpoint.weights[f"{matrix_name}.weight"]).to(get_device())


_METHODS = {
    "phoneprune": _prune_phoneprune,
    "obs": _prune_obs,
    "paper": _prune_paper,
    "l1": _prune_l1,
    "l0": _prune_l0,
    "random": _prune_random,
}
