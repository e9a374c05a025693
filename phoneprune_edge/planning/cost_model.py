"""The cost model: every choice that a plan has, with its estimated divergence, size and latency."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from phoneprune_edge.calibration.cache import TensorStore
from phoneprune_edge.calibration.factors import KroneckerFactor
from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.compression.embedding import compute_embedding_metric
from phoneprune_edge.compression.kfac_operator import shrink_input_eigenvalues
from phoneprune_edge.compression.low_rank import COST_FRACTIONS, TruncationCurve
from phoneprune_edge.compression.quantization import (
    FREQUENT_TOKEN_COUNT,
    compute_step_sizes,
    select_frequent_tokens,
)
from phoneprune_edge.compression.rate_curves import (
    BIT_WIDTHS,
    STEPS,
    RateCurves,
    estimate_rate_curves,
)
from phoneprune_edge.compression.rate_distortion import list_fused_matrices
from phoneprune_edge.compression.sensitivity import BlockSensitivity, compute_sensitivities
from phoneprune_edge.compression.vocabulary import (
    estimate_token_usage,
    load_or_compute_token_frequencies,
    trim_vocabulary,
)
from phoneprune_edge.model.hardware import get_device
from phoneprune_edge.planning.costs import Cost, CostTable
from phoneprune_edge.planning.divergence import measure_token_merging_divergence
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.quantization import GROUP_SIZE
from phoneprune_export.targets import NATIVE, Target
from phoneprune_export.weight_names import (
    EMBEDDING,
    get_basis_name,
    is_cross_attention,
    is_feed_forward,
    is_in_encoder,
    runs_on_encoder_frames,
)
from phoneprune_runtime.artifact.manifest import read_manifest

_FIXED_COMPONENTS = ("convolutions", "positions", "tokenizer", "voice detector")
_GRAPH_BYTES_PER_BLOCK = 12_000
# Stored bits per weight without entropy coding, by bit width.
_ENCODER_BITS, _DECODER_BITS = {8: 8.1}, {8: 8.3, 4: 4.2}
# With entropy coding: the codes' size over their entropy, and the scales, classes and biases.
_CODING_OVERHEAD, _PACKED_BYTES_PER_CHANNEL = 1.02, 2.5
_PACKED_FIXED_FRACTION = 0.6  # of the size of what no plan changes
# Milliseconds on two x86 cores. Only their proportions matter, because a build times the baseline.
_MS_PER_MATMUL_MAC = 2.6e-9  # one weight, one encoder frame
_MS_PER_ATTENTION_MAC = 1.1e-8  # one channel of a head, one pair of encoder frames
_MS_PER_CONVOLUTION_MAC = 6e-9  # one weight, one encoder frame
_MS_PER_DECODER_BYTE = 2.1e-8  # a decoding step is bound by memory bandwidth
_MS_PER_DECODER_STEP = 0.1  # its fixed overhead
_DECODER_BYTES_PER_WEIGHT = {8: 1, 4: 0.65}  # including the time to unpack it
_SHORTLIST_BYTES_PER_WEIGHT = 0.4  # of the embedding, including the time to rescore
# Of the cross-attention cache, for a key and a value: float32, or int8 with the time to scale it.
_FLOAT_CACHE_BYTES, _INT8_CACHE_BYTES = 8, 4
_LOW_RANK_OVERHEAD = 0.1  # of the matrix's time, for a second operator
_EMBEDDING_SAMPLE_STRIDE = 16


@dataclass(frozen=True)
class Workload:
    """A typical clip."""

    frame_count: float
    token_count: float


@dataclass(frozen=True)
class BlockCosts:
    name: str
    # Matrices that must share a format. Each table's grid is [formats, STEPS]. In the encoder the
    # formats are full rank and then any `COST_FRACTIONS`; in the decoder, the first `BIT_WIDTHS`.
    matrix_groups: list[dict[str, CostTable]]
    unit_counts: NDArray[np.int64]  # how many units it may keep, descending from all of them
    unit_costs: CostTable  # by `unit_counts`: the removal and attention itself, not the matrices

    @property
    def dense_matrix_costs(self) -> dict[str, Cost]:
        return {name: table[0, 0] for group in self.matrix_groups for name, table in group.items()}


@dataclass(frozen=True)
class CostModel:
    blocks: list[BlockCosts]
    embedding: dict[int | None, CostTable]  # by bit width or None for variable rate, then STEPS
    token_merging: dict[float, Cost]  # by the fraction of frame pairs; latency is negative
    fixed: Cost  # what no plan changes
    baseline: Cost  # of the dense artifact
    entropy: float  # of the source's predictions, in nats per token


def build_cost_model(
    statistics: CalibrationStatistics,
    config: PruningConfig,
    workload: Workload,
    target: Target = NATIVE,
) -> CostModel:
    """Estimate the cost of each choice that `target` can take advantage of."""
    checkpoint, sensitivities = statistics.checkpoint, compute_sensitivities(statistics, config)
    dimensions = checkpoint.dimensions
    blocks = [
        _estimate_block_costs(checkpoint, name, sensitivities, workload, target)
        for name in dimensions.blocks
    ]
    fixed = _estimate_fixed_cost(statistics, workload)
    entropy = float(statistics.compute_kfac_factors().load_embedding_statistics().entropy)

    baseline = fixed + _estimate_embedding_cost(checkpoint, dimensions.vocabulary_size, 8, workload)
    for block in blocks:
        baseline += block.unit_costs[0]
        for cost in block.dense_matrix_costs.values():
            baseline += replace(cost, size_bytes=cost.weight_count * _DECODER_BITS[8] / 8)
    if target.supports_compressed_weights:
        fixed = replace(fixed, size_bytes=fixed.size_bytes * _PACKED_FIXED_FRACTION)

    token_merging = {0.0: Cost()}
    if (padding := statistics.padding_compression.config) and target.applies_token_merging:
        # Merging every pair would remove half of the frames that are not representative positions.
        removable_fraction = (1 - padding.representative_count / workload.frame_count) / 2
        max_saving_ms = removable_fraction * _sum_latency_after_merging(checkpoint, blocks)
        for fraction, relative_divergence in measure_token_merging_divergence(statistics).items():
            token_merging[fraction] = Cost(
                divergence=relative_divergence * entropy, latency_ms=-fraction * max_saving_ms
            )
    embedding = _list_embedding_options(statistics, workload, target)
    return CostModel(blocks, embedding, token_merging, fixed, baseline, entropy)


def _list_embedding_options(
    statistics: CalibrationStatistics, workload: Workload, target: Target
) -> dict[int | None, CostTable]:
    checkpoint = statistics.checkpoint
    kept_token_ids = np.flatnonzero(load_or_compute_token_frequencies(statistics))
    hidden_states = statistics.compute_kfac_factors().load_embedding_statistics()
    is_tied = checkpoint.dimensions.has_tied_embedding
    if is_tied and target.supports_compressed_weights:
        trimmed = trim_vocabulary(checkpoint, kept_token_ids)
        token_usage = estimate_token_usage(statistics)[kept_token_ids]
        metric = compute_embedding_metric(trimmed, hidden_states, token_usage)
        table = torch.from_numpy(trimmed.weights[EMBEDDING]).to(get_device())
        (curves,) = estimate_rate_curves([table - table.mean(0)], [metric])
        bytes_read = _SHORTLIST_BYTES_PER_WEIGHT * table.numel() * workload.token_count
        variable_rate = CostTable.from_columns(
            divergence=curves.divergences[0],
            size_bytes=_estimate_packed_bytes(curves, table.shape)[0],
            latency_ms=_MS_PER_DECODER_BYTE * bytes_read,
        )
        return {None: variable_rate}
    costs = {8: _estimate_embedding_cost(checkpoint, len(kept_token_ids), 8, workload)}
    if is_tied and target.has_group_wise_decoder:
        divergence = _estimate_embedding_divergence(statistics, hidden_states.input_factor)
        costs[4] = _estimate_embedding_cost(checkpoint, len(kept_token_ids), 4, workload)
        costs[4] += Cost(divergence=divergence)
    return {bits: CostTable.repeat(cost, len(STEPS)) for bits, cost in costs.items()}


def _estimate_packed_bytes(curves: RateCurves, shape: tuple[int, ...]) -> NDArray[np.float64]:
    code_bytes = _CODING_OVERHEAD * curves.entropy_bits.numpy() / 8
    return code_bytes + _PACKED_BYTES_PER_CHANNEL * sum(shape)


def _estimate_fixed_cost(statistics: CalibrationStatistics, workload: Workload) -> Cost:
    checkpoint = statistics.checkpoint
    component_bytes = read_manifest(statistics.baseline.directory).sizes_bytes
    graph_bytes = _GRAPH_BYTES_PER_BLOCK * len(checkpoint.dimensions.blocks)
    convolution_weights = sum(checkpoint.weights[f"encoder.conv{i}.weight"].size for i in (1, 2))
    convolution_ms = _MS_PER_CONVOLUTION_MAC * convolution_weights * workload.frame_count
    return Cost(
        size_bytes=sum(component_bytes[name] for name in _FIXED_COMPONENTS) + graph_bytes,
        latency_ms=convolution_ms + _MS_PER_DECODER_STEP * workload.token_count,
    )


def _estimate_embedding_cost(
    checkpoint: Checkpoint, vocabulary_size: int, bits: int, workload: Workload
) -> Cost:
    width = checkpoint.dimensions.model_width
    table_count = 1 if checkpoint.dimensions.has_tied_embedding else 2
    residual_rows = min(FREQUENT_TOKEN_COUNT, vocabulary_size) if bits == 4 else 0
    stored_weights = table_count * (vocabulary_size + residual_rows) * width
    bytes_per_step = _DECODER_BYTES_PER_WEIGHT[bits] * vocabulary_size * width
    return Cost(
        size_bytes=stored_weights * _DECODER_BITS[bits] / 8,
        latency_ms=_MS_PER_DECODER_BYTE * bytes_per_step * workload.token_count,
    )


def _estimate_embedding_divergence(
    statistics: CalibrationStatistics, input_factor: KroneckerFactor
) -> float:
    """Return the divergence from the 4-bit rows of the tokens that have no residual."""
    usage = estimate_token_usage(statistics)
    usage[select_frequent_tokens(statistics.checkpoint, usage)] = 0
    table, input_scale = statistics.checkpoint.weights[EMBEDDING], input_factor.scale.cpu()
    rows = torch.from_numpy(table[::_EMBEDDING_SAMPLE_STRIDE] - table.mean(axis=0))
    step_sizes = compute_step_sizes(rows, input_scale)
    logit_variance = (step_sizes * input_scale).square().sum(1).mean() / 12
    # Error compensation leaves the geometric mean of the eigenvalues.
    compensation = shrink_input_eigenvalues(input_factor).log().mean().exp().cpu()
    return float(usage.sum() * logit_variance * compensation / 2)


def _sum_latency_after_merging(checkpoint: Checkpoint, blocks: list[BlockCosts]) -> float:
    """Return the latency that is proportional to the frames after token merging.

    Encoder self-attention is quadratic in them, so it counts twice.
    """
    dimensions, total_ms = checkpoint.dimensions, 0.0
    first_index = dimensions.blocks.index(f"{dimensions.token_merging_layer}.feed") + 1
    for block in blocks[first_index:]:
        total_ms += block.unit_costs[0].latency_ms * (2 if is_in_encoder(block.name) else 1)
        for name, cost in block.dense_matrix_costs.items():
            if runs_on_encoder_frames(name):
                total_ms += cost.latency_ms
    return total_ms


def _estimate_block_costs(
    checkpoint: Checkpoint,
    block: str,
    sensitivities: TensorStore,
    workload: Workload,
    target: Target,
) -> BlockCosts:
    matrix_groups = [
        {
            name: _estimate_matrix_costs(checkpoint, name, sensitivities, workload, target)
            for name in names
        }
        for names in list_fused_matrices(block)
    ]
    full_count = checkpoint.dimensions.unit_counts[block]
    granularity = GROUP_SIZE if is_feed_forward(block) else 1
    unit_counts = np.array([full_count, *reversed(range(0, full_count, granularity))])
    removal_losses = sensitivities.load(block, BlockSensitivity, "cpu").removal_losses
    divergence = np.append(0, removal_losses.double().cumsum(0))[full_count - unit_counts]
    divergence *= 2 - unit_counts / full_count  # a local estimate understates a large change
    attention_width = unit_counts * checkpoint.dimensions.head_size
    latency_ms = np.zeros(len(unit_counts))
    if is_cross_attention(block):
        has_int8_cache = target.applies_token_merging and target.has_group_wise_decoder
        channel_bytes = _INT8_CACHE_BYTES if has_int8_cache else _FLOAT_CACHE_BYTES
        cache_bytes = channel_bytes * attention_width * workload.frame_count
        latency_ms += _MS_PER_DECODER_BYTE * cache_bytes * workload.token_count
    elif is_in_encoder(block) and not is_feed_forward(block):
        latency_ms += _MS_PER_ATTENTION_MAC * attention_width * workload.frame_count**2
    return BlockCosts(
        name=block,
        matrix_groups=matrix_groups,
        unit_counts=unit_counts,
        unit_costs=CostTable.from_columns(divergence=divergence, latency_ms=latency_ms),
    )


def _estimate_matrix_costs(
    checkpoint: Checkpoint,
    name: str,
    sensitivities: TensorStore,
    workload: Workload,
    target: Target,
) -> CostTable:
    curves = sensitivities.load(name, RateCurves, "cpu")
    weight, is_encoder = checkpoint.weights[f"{name}.weight"], runs_on_encoder_frames(name)
    bit_widths = BIT_WIDTHS if target.has_group_wise_decoder and not is_encoder else BIT_WIDTHS[:1]
    if is_encoder:
        ms_per_weight = [_MS_PER_MATMUL_MAC * workload.frame_count]
    else:
        ms_per_byte = _MS_PER_DECODER_BYTE * workload.token_count
        ms_per_weight = [ms_per_byte * _DECODER_BYTES_PER_WEIGHT[bits] for bits in bit_widths]
    if target.supports_compressed_weights:
        size_bytes = _estimate_packed_bytes(curves, weight.shape)[: len(bit_widths)]
    else:
        stored_bits = _ENCODER_BITS if is_encoder else _DECODER_BITS
        size_bytes = np.array([[weight.size * stored_bits[bits] / 8] for bits in bit_widths])
    divergences = curves.divergences.numpy()[: len(bit_widths)].copy()
    weight_counts = curves.nonzero_counts.numpy()[: len(bit_widths)].copy()
    divergences[0, 0], weight_counts[0, 0] = 0, weight.size  # the matrix is left to the export
    if is_in_encoder(name) and target.supports_compressed_weights:
        truncation = sensitivities.load(get_basis_name(name), TruncationCurve, "cpu")
        divergences = divergences + np.append(0, truncation.divergences)[:, None]
        ms_per_weight += [ms_per_weight[0] * (f + _LOW_RANK_OVERHEAD) for f in COST_FRACTIONS]
        fractions = np.append(1, COST_FRACTIONS)[:, None]
        size_bytes = size_bytes * np.sqrt(fractions)  # the discarded components had the fewest bits
        weight_counts = np.minimum(weight_counts, weight.size * fractions)
    return CostTable.from_columns(
        divergence=divergences,
        size_bytes=size_bytes,
        latency_ms=weight.size * np.array(ms_per_weight)[:, None],
        weight_count=weight_counts,
    )
