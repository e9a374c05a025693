"""Quantize the embedding to 4 bits, for the targets that cannot expand entropy-coded weights."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from phoneprune_edge.calibration.factors import KfacFactors, KroneckerFactor
from phoneprune_edge.compression.admm import quantize_matrix
from phoneprune_edge.compression.embedding import center_embedding
from phoneprune_edge.model.hardware import get_device
from phoneprune_export.arrays import FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.quantization import GROUP_SIZE, GROUP_WISE_4BIT_RANGE, QuantizedTensor
from phoneprune_export.weight_names import EMBEDDING, EMBEDDING_RESIDUAL

FREQUENT_TOKEN_COUNT = 16384  # their embedding rows get a 4-bit residual
_CLIPPING_RATIOS = (1, 0.93, 0.86, 0.8, 0.74)
_EMBEDDING_BATCH_SIZE = 1024


def compute_step_sizes(rows: Tensor, importance: Tensor) -> Tensor:
    """Return the quantization step that each weight of `rows` has at 4 bits."""
    scales = _search_group_wise_scales(rows, importance)
    return scales.repeat_interleave(GROUP_SIZE, 1)[:, : rows.shape[1]]


def select_frequent_tokens(checkpoint: Checkpoint, frequencies: FloatArray) -> NDArray[np.intp]:
    """Return the special tokens, which every sequence depends on, then the most frequent ones."""
    priorities, special_tokens = frequencies.copy(), checkpoint.special_tokens
    priorities[special_tokens.end : special_tokens.no_timestamps + 1] = np.inf
    return np.argsort(-priorities, kind="stable")[:FREQUENT_TOKEN_COUNT]


def quantize_embedding_to_4_bits(
    checkpoint: Checkpoint, input_factor: KroneckerFactor, frequencies: FloatArray
) -> Checkpoint:
    """Return `checkpoint` with a 4-bit embedding, and a 4-bit residual for its frequent tokens."""
    checkpoint = center_embedding(checkpoint)
    centered = checkpoint.weights[EMBEDDING]
    base = _quantize_embedding_rows(centered, input_factor)
    frequent = select_frequent_tokens(checkpoint, frequencies)
    refinement = _quantize_embedding_rows((centered - base.dequantize())[frequent], input_factor)
    codes, scales = np.zeros_like(base.codes), np.zeros_like(base.scales)
    codes[frequent], scales[frequent] = refinement.codes, refinement.scales
    residual = replace(refinement, codes=codes, scales=scales)
    quantized = checkpoint.quantized_tensors | {EMBEDDING: base, EMBEDDING_RESIDUAL: residual}
    return replace(checkpoint, quantized_tensors=quantized)


def _search_group_wise_scales(weight: Tensor, importance: Tensor) -> Tensor:
    """Return, for each group, the clipped scale with the least importance-weighted error."""
    groups, group_importance = _split_groups(weight), _split_groups(importance.expand_as(weight))
    # The scale is signed, so that the largest weight gets the one code without an opposite, -8.
    peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    unclipped = peaks / GROUP_WISE_4BIT_RANGE[0]
    candidates = torch.stack([unclipped * ratio for ratio in _CLIPPING_RATIOS]).half().float()
    candidates = candidates.where(candidates != 0, torch.finfo(torch.half).tiny)
    errors = []
    for scales in candidates:
        dequantized = (groups / scales).round_().clamp_(*GROUP_WISE_4BIT_RANGE).mul_(scales)
        weighted_error = dequantized.sub_(groups).mul_(group_importance)
        errors.append(weighted_error.square_().sum(2, keepdim=True))
    best_indices = torch.stack(errors).min(0, keepdim=True).indices
    return candidates.gather(0, best_indices)[0, ..., 0]


def _quantize_embedding_rows(table: FloatArray, input_factor: KroneckerFactor) -> QuantizedTensor:
    """Quantize each row independently of the others, so G is the identity."""
    codes, scales = [], []
    for rows in torch.from_numpy(table).to(get_device()).split(_EMBEDDING_BATCH_SIZE):
        ones = torch.ones_like(rows[:, 0])
        identity = KroneckerFactor(scale=ones, eigenvalues=ones, eigenvectors=None)
        factors = KfacFactors(input_factor, identity, input_mean=torch.zeros_like(rows[0]))
        step_sizes = compute_step_sizes(rows, input_factor.scale)
        codes.append(quantize_matrix(rows, factors, step_sizes, GROUP_WISE_4BIT_RANGE))
        scales.append(step_sizes[:, ::GROUP_SIZE])
    return QuantizedTensor(
        codes=torch.cat(codes).to(torch.int8).cpu().numpy(),
        scales=torch.cat(scales).cpu().numpy(),
        bias=np.zeros(0, np.float32),
        bits=4,
        group_size=GROUP_SIZE,
    )


def _split_groups(matrix: Tensor) -> Tensor:
    padded = functional.pad(matrix, (0, -matrix.shape[1] % GROUP_SIZE))
    return padded.unflatten(1, (-1, GROUP_SIZE))
