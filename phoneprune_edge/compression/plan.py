"""Apply a compression plan: structured pruning, distillation, then low rank and quantization."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.distillation import run_distillation
from phoneprune_edge.compression.embedding import compute_embedding_metric, quantize_embedding
from phoneprune_edge.compression.layers import LayerStatistics
from phoneprune_edge.compression.low_rank import compute_rank, quantize_low_rank
from phoneprune_edge.compression.quantization import quantize_embedding_to_4_bits
from phoneprune_edge.compression.rate_curves import STEPS
from phoneprune_edge.compression.rate_distortion import (
    WeightMetric,
    compute_input_scales,
    list_fused_matrices,
    quantize_variable_rate,
)
from phoneprune_edge.compression.saliency import SaliencyStore
from phoneprune_edge.compression.sensitivity import (
    BlockSensitivity,
    compute_gradient_scale,
    compute_sensitivities,
)
from phoneprune_edge.compression.shortlist import add_shortlist
from phoneprune_edge.compression.structured import expand_to_channels, solve_kept_columns
from phoneprune_edge.compression.summary import count_kept_weights
from phoneprune_edge.compression.vocabulary import (
    estimate_token_usage,
    load_or_compute_token_frequencies,
    trim_vocabulary,
)
from phoneprune_edge.model.hardware import get_device
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.quantization import QuantizedTensor
from phoneprune_export.transforms.smoothquant import apply_smoothquant
from phoneprune_export.weight_names import (
    EMBEDDING,
    get_basis_name,
    list_block_matrices,
)

_STEP_GROWTH = 1.03  # at least, for each repeated quantization


@dataclass(frozen=True)
class CompressionPlan:
    unit_counts: dict[str, int]  # the heads or neurons that each block keeps
    # The global step size of variable-rate quantization. At 0, only 4-bit matrices are quantized.
    step: float
    # The width of each matrix's kernel, 4 or 8. The embedding is absent if it is variable-rate.
    bits: dict[str, int]
    token_merging_fraction: float = 0
    # For each low-rank encoder matrix, the fraction of its multiplications that remains.
    low_rank_fractions: dict[str, float] = field(default_factory=dict)
    min_sparsity: float = 0  # the matrices' step is raised if it does not reach this


def apply_plan(
    statistics: CalibrationStatistics,
    config: PruningConfig,
    plan: CompressionPlan,
    teacher_statistics: CalibrationStatistics | None = None,
) -> Checkpoint:
    """Return the source compressed by `plan`, with its vocabulary trimmed."""
    pruned, layers = _prune_units(statistics, config, plan)
    if config.distillation_epochs:
        pruned = run_distillation(
            pruned, statistics, layers.load_factors, config.distillation_epochs, teacher_statistics
        )
    max_weight_count = (1 - plan.min_sparsity) * count_kept_weights(statistics.checkpoint)
    quantized, step = _quantize_matrices(pruned, layers, plan), plan.step or STEPS[1]
    while plan.min_sparsity and count_kept_weights(quantized) > max_weight_count:
        step *= _STEP_GROWTH * (count_kept_weights(quantized) / max_weight_count) ** 2
        quantized = _quantize_matrices(pruned, layers, replace(plan, step=step))
    return _compress_embedding(quantized, statistics, plan)


def _prune_units(
    statistics: CalibrationStatistics, config: PruningConfig, plan: CompressionPlan
) -> tuple[Checkpoint, LayerStatistics]:
    """Return the source with the structure of `plan`, and the statistics of its layers."""
    sensitivities = compute_sensitivities(statistics, config)
    # SmoothQuant comes first, because quantized codes cannot be rescaled.
    ranges = statistics.measure_activation_ranges()
    source, transforms = apply_smoothquant(statistics.checkpoint, ranges)
    kept_unit_indices, kept_channels = {}, {}
    for block, unit_count in source.dimensions.unit_counts.items():
        if removed_count := unit_count - plan.unit_counts[block]:
            order = sensitivities.load(block, BlockSensitivity, "cpu").removal_order
            units = order[removed_count:].sort().values
            kept_unit_indices[block] = units.tolist()
            kept_channels[block] = expand_to_channels(units, source.dimensions.get_unit_size(block))
    layers = LayerStatistics(SaliencyStore.compute(statistics, config), transforms, kept_channels)

    weights = dict(source.weights)
    for block, channels in kept_channels.items():
        *input_names, output_name = list_block_matrices(block)
        for name in (f"{name}.{part}" for name in input_names for part in ("weight", "bias")):
            weights[name] = weights[name][channels.numpy()]
        weight, bias = _load_parameters(source, output_name)
        factors = layers.load_unsliced_factors(output_name)
        refitted, mean = solve_kept_columns(weight, factors, channels), factors.input_mean
        bias = bias + weight @ mean - refitted @ mean[channels]
        weights[f"{output_name}.weight"] = refitted.cpu().numpy()
        weights[f"{output_name}.bias"] = bias.cpu().numpy()
    pruned = replace(
        source,
        weights=weights,
        kept_unit_indices=kept_unit_indices,
        token_merging_fraction=plan.token_merging_fraction,
    )
    return pruned, layers


def _quantize_matrices(
    checkpoint: Checkpoint, layers: LayerStatistics, plan: CompressionPlan
) -> Checkpoint:
    groups = [
        names
        for block, unit_count in checkpoint.dimensions.unit_counts.items()
        for names in list_fused_matrices(block)
        if unit_count
        and (plan.step or plan.bits[names[0]] < 8 or names[0] in plan.low_rank_fractions)
    ]
    token_count = float(layers.saliency.kfac.load_embedding_statistics().token_count)
    tensors: dict[str, QuantizedTensor] = {}
    for names in track_progress(groups, "Pruning and quantizing"):
        metrics = [
            WeightMetric.from_factors(
                layers.load_factors(name),
                layers.load_saliency_multiplier(name),
                compute_gradient_scale(name, token_count),
            )
            for name in names
        ]
        weights, biases = zip(*(_load_parameters(checkpoint, name) for name in names), strict=True)
        name, bits = names[0], plan.bits[names[0]]
        if rank := compute_rank(weights[0].shape, plan.low_rank_fractions.get(name, 0)):
            tensors[name], tensors[get_basis_name(name)] = quantize_low_rank(
                weights[0], biases[0], metrics[0], plan.step, rank
            )
            continue
        input_scales = compute_input_scales(weights, metrics, bits)
        for name, weight, bias, metric in zip(names, weights, biases, metrics, strict=True):
            tensors[name] = quantize_variable_rate(
                weight, bias, metric, plan.step, bits, input_scales
            )
    return replace(checkpoint, quantized_tensors=tensors)


def _compress_embedding(
    checkpoint: Checkpoint, statistics: CalibrationStatistics, plan: CompressionPlan
) -> Checkpoint:
    """Trim the vocabulary, quantize the embedding, and add the output projection's shortlist."""
    kept_token_ids = np.flatnonzero(load_or_compute_token_frequencies(statistics))
    checkpoint = trim_vocabulary(checkpoint, kept_token_ids)
    hidden_states = statistics.compute_kfac_factors().load_embedding_statistics()
    token_usage = estimate_token_usage(statistics)[kept_token_ids]
    if EMBEDDING not in plan.bits:
        metric = compute_embedding_metric(checkpoint, hidden_states, token_usage)
        checkpoint = quantize_embedding(checkpoint, metric, plan.step)
    elif plan.bits[EMBEDDING] == 4:
        input_factor = hidden_states.input_factor
        checkpoint = quantize_embedding_to_4_bits(checkpoint, input_factor, token_usage)
    return add_shortlist(checkpoint, hidden_states)


def _load_parameters(checkpoint: Checkpoint, name: str) -> tuple[Tensor, Tensor]:
    weight, bias = (
        torch.from_numpy(checkpoint.weights[f"{name}.{part}"]).to(get_device()).contiguous()
        for part in ("weight", "bias")
    )
    return weight, bias
