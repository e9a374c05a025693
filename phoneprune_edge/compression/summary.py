"""Summarize what pruning removed from each block, and which weights the focus score rescued.

A weight is rescued if it was kept, although both its magnitude and its general saliency are below
the threshold.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.masks import sample_sorted_values
from phoneprune_edge.compression.saliency import (
    SaliencyStore,
    compute_saliency,
    make_triplet_config,
)
from phoneprune_edge.compression.sensitivity import BlockSensitivity, compute_sensitivities
from phoneprune_edge.compression.structured import expand_to_channels
from phoneprune_edge.results.pruning import BlockReport
from phoneprune_export.arrays import BoolArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import (
    get_basis_name,
    is_feed_forward,
    is_output_projection,
    list_block_matrices,
)


@dataclass(frozen=True)
class _Rescue:
    weight_count: int
    max_multiplier: float
    location: str  # of the weight or unit with that multiplier


def summarize_blocks(
    statistics: CalibrationStatistics, config: PruningConfig, pruned: Checkpoint
) -> list[BlockReport]:
    source, reports = statistics.checkpoint, []
    triplet_count = statistics.summarize_triplets(make_triplet_config(config)).count
    for block in source.dimensions.blocks:
        rescues: list[_Rescue] = []
        if config.method == "phoneprune" and triplet_count:
            saliency = SaliencyStore.compute(statistics, config)
            rescues += _find_rescued_weights(source, pruned, block, saliency)
            if block in pruned.kept_unit_indices:
                store = compute_sensitivities(statistics, config)
                sensitivity = store.load(block, BlockSensitivity, "cpu")
                rescues += _find_rescued_units(source, pruned, block, sensitivity)
        reports.append(_build_block_report(source, pruned, block, rescues))
    return reports


def count_kept_weights(checkpoint: Checkpoint) -> int:
    """Return the number of weights that remain in the attention and feed-forward matrices."""
    return sum(_count_weights(checkpoint, block) for block in checkpoint.dimensions.blocks)


def _build_block_report(
    source: Checkpoint, pruned: Checkpoint, block: str, rescues: list[_Rescue]
) -> BlockReport:
    largest = max(rescues, key=lambda rescue: rescue.max_multiplier, default=None)
    return BlockReport(
        name=block,
        source_units=source.dimensions.unit_counts[block],
        kept_units=pruned.dimensions.unit_counts[block],
        source_weights=_count_weights(source, block),
        kept_weights=_count_weights(pruned, block),
        bits=[pruned.get_bit_width(name) for name in list_block_matrices(block)],
        rescued=sum(rescue.weight_count for rescue in rescues),
        most_lifted=f"{largest.location}, {largest.max_multiplier:.2f}x" if largest else None,
    )


def _count_weights(checkpoint: Checkpoint, block: str) -> int:
    """Return the number of weights that remain in the matrices of `block`."""
    names = list_block_matrices(block)
    names += [get_basis_name(name) for name in names if checkpoint.get_basis(name)]
    masks = {name: _get_mask(checkpoint, name) for name in names}
    return sum(
        checkpoint.weights[f"{name}.weight"].size if mask is None else int(mask.sum())
        for name, mask in masks.items()
    )


def _get_mask(checkpoint: Checkpoint, name: str) -> BoolArray | None:
    """Return which weights of the matrix `name` are kept. A code of 0 is a pruned weight."""
    if tensor := checkpoint.quantized_tensors.get(name):
        return tensor.codes != 0
    return checkpoint.masks.get(f"{name}.weight")


def _find_rescued_weights(
    source: Checkpoint, pruned: Checkpoint, block: str, saliency: SaliencyStore
) -> Iterator[_Rescue]:
    kept_units = torch.tensor(pruned.get_source_unit_indices(block), dtype=torch.long)
    kept_channels = expand_to_channels(kept_units, pruned.dimensions.get_unit_size(block))
    for name in list_block_matrices(block):
        if (kept := _get_mask(pruned, name)) is None or pruned.get_basis(name):
            continue
        weight = torch.from_numpy(source.weights[f"{name}.weight"])
        mask = torch.from_numpy(kept)
        sparsity = 1 - float(mask.float().mean())
        is_kept = torch.zeros(weight.shape, dtype=torch.bool)
        is_kept.index_copy_(1 if is_output_projection(name) else 0, kept_channels, mask)
        multiplier = saliency.load(name)[1].cpu().expand_as(weight)
        general = compute_saliency(
            name, weight, saliency.kfac.load_factors(name, "cpu"), torch.ones(1)
        )
        is_rescued = (
            is_kept
            & _is_below_quantile(weight.abs(), sparsity)
            & _is_below_quantile(general, sparsity)
            & ~_is_below_quantile(general * multiplier, sparsity)
        )
        if is_rescued.any():
            row, column = divmod(int((multiplier * is_rescued).argmax()), weight.shape[1])
            location = f"{name.rpartition('.')[2]}[{row}, {column}]"
            yield _Rescue(int(is_rescued.sum()), float(multiplier[row, column]), location)


def _is_below_quantile(scores: Tensor, fraction: float) -> Tensor:
    return scores < sample_sorted_values(scores).quantile(fraction)


def _find_rescued_units(
    source: Checkpoint, pruned: Checkpoint, block: str, sensitivity: BlockSensitivity
) -> Iterator[_Rescue]:
    unit_count = source.dimensions.unit_counts[block]
    removed_count = unit_count - pruned.dimensions.unit_counts[block]
    if removed_count == unit_count:
        return
    kept_units = sensitivity.removal_order[removed_count:]
    kept_losses = sensitivity.removal_losses[removed_count:]
    threshold = sensitivity.removal_losses[:removed_count].max()
    multipliers = sensitivity.unit_multipliers[kept_units]
    output_projection = torch.from_numpy(source.weights[f"{block}.out.weight"])
    norms = output_projection.T.reshape(unit_count, -1).norm(dim=1)
    is_rescued = (
        (kept_losses >= threshold)
        & (kept_losses < threshold * multipliers.square())
        & (norms[kept_units] < norms.median())
    )
    if is_rescued.any():
        index = int((multipliers * is_rescued).argmax())
        location = f"{'neuron' if is_feed_forward(block) else 'head'} {int(kept_units[index])}"
        weights_per_unit = _count_weights(source, block) // unit_count
        yield _Rescue(int(is_rescued.sum()) * weights_per_unit, float(multipliers[index]), location)
