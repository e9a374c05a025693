"""Sensitivity analysis: the loss that each way of compressing each block would add.

Losses are KL divergences in nats per token. K-FAC is a local estimate that takes positions as
independent. The correction factors here were fitted to whisper-base's measured divergence on
held-out calibration speakers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from phoneprune_edge.calibration.cache import TensorStore
from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.calibration.unsupported_languages import find_language_detection_heads
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.low_rank import TruncationCurve, estimate_truncation_curve
from phoneprune_edge.compression.rate_curves import RateCurves, estimate_rate_curves
from phoneprune_edge.compression.rate_distortion import WeightMetric, list_fused_matrices
from phoneprune_edge.compression.saliency import (
    SaliencyStore,
    make_triplet_config,
)
from phoneprune_edge.compression.structured import rank_units
from phoneprune_edge.model.hardware import get_device
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import (
    get_basis_name,
    get_layer_index,
    is_in_encoder,
    runs_on_encoder_frames,
)

# The measured divergence of quantization over the predicted one.
_ENCODER_CORRECTION, _DECODER_CORRECTION = 2.0, 0.95


@dataclass(frozen=True)
class BlockSensitivity:
    """Protected heads, for word timestamps and language detection, have an infinite loss."""

    removal_order: Tensor  # unit indices
    removal_losses: Tensor  # in that order, each with the earlier units already removed
    unit_multipliers: Tensor  # each unit's mean saliency multiplier, by unit index


_StoreEntry = tuple[str, RateCurves | TruncationCurve | BlockSensitivity]


def compute_gradient_scale(matrix_name: str, token_count: float) -> float:
    """Return the factor from the square root of G, a sum over `token_count` tokens, to a mean."""
    correction = _ENCODER_CORRECTION if runs_on_encoder_frames(matrix_name) else _DECODER_CORRECTION
    return (correction / token_count) ** 0.5


def compute_sensitivities(statistics: CalibrationStatistics, config: PruningConfig) -> TensorStore:
    """Return a cached store with each `RateCurves` and `BlockSensitivity`, by name.

    An encoder matrix also has a `TruncationCurve`, under the name of its basis.
    """

    def analyze_model() -> Iterator[_StoreEntry]:
        checkpoint, saliency = statistics.checkpoint, SaliencyStore.compute(statistics, config)
        language_heads = find_language_detection_heads(
            checkpoint, statistics.speech, statistics.padding_compression
        )
        return _analyze_blocks(checkpoint, saliency, language_heads)

    triplet_key = statistics.compute_triplet_key(make_triplet_config(config))
    entry = f"sensitivities-{config.gamma:g}-{triplet_key}"
    return statistics.cache.get_or_compute_tensors(entry, analyze_model)


def _analyze_blocks(
    checkpoint: Checkpoint, saliency: SaliencyStore, language_heads: Mapping[str, list[int]]
) -> Iterator[_StoreEntry]:
    token_count = float(saliency.kfac.load_embedding_statistics().token_count)
    loss_scale = 0.5 / token_count  # KL ≈ ½·Dᵀ·F·D, and G is a sum over the tokens
    for block in track_progress(checkpoint.dimensions.blocks, "Analyzing sensitivity"):
        multipliers = []
        for names in list_fused_matrices(block):
            weights, metrics = [], []
            for name in names:
                weight = torch.from_numpy(checkpoint.weights[f"{name}.weight"]).to(get_device())
                factors, multiplier = saliency.load(name)
                gradient_scale = compute_gradient_scale(name, token_count)
                weights.append(weight)
                multipliers.append(multiplier.expand_as(weight))
                metrics.append(WeightMetric.from_factors(factors, multiplier, gradient_scale))
            yield from zip(names, estimate_rate_curves(weights, metrics), strict=True)
            if is_in_encoder(block):
                # Like a removed unit's, the error of truncation is alike at every frame.
                correction = _get_removal_correction(checkpoint, block) / _ENCODER_CORRECTION
                curve = estimate_truncation_curve(weight, metrics[0])
                yield get_basis_name(name), TruncationCurve(correction * curve.divergences)
        # The last matrix is the output projection, and the one before it produces its input.
        unit_count = checkpoint.dimensions.unit_counts[block]
        row_means = multipliers[-2].reshape(unit_count, -1).mean(1)
        column_means = multipliers[-1].T.reshape(unit_count, -1).mean(1)
        unit_multipliers = (row_means + column_means) / 2
        protected = checkpoint.list_protected_heads(block) + language_heads.get(block, [])
        order, losses = rank_units(weight, factors, unit_multipliers, protected)
        losses = losses * loss_scale * _get_removal_correction(checkpoint, block)
        yield block, BlockSensitivity(order, losses, unit_multipliers)


def _get_removal_correction(checkpoint: Checkpoint, block: str) -> float:
    """Correct for a removed unit's error being alike at every frame, which late layers keep."""
    if not is_in_encoder(block):
        return 1.3
    depth = get_layer_index(block) / max(checkpoint.dimensions.encoder_layer_count - 1, 1)
    return 2 + 13 * depth**4
