"""Fit the low-rank output projection that selects which tokens the decoder scores exactly."""

import math
from dataclasses import replace

import torch

from phoneprune_edge.calibration.factors import EmbeddingStatistics
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import (
    EMBEDDING,
    SHORTLIST_STATE_FACTOR,
    SHORTLIST_TAIL_BIAS,
    SHORTLIST_TOKEN_FACTOR,
)

# Of the model's width. With 1 / 4, whisper-base misses the argmax of one token in 1,000.
_RANK_FRACTION = 5 / 16
_RANK_MULTIPLE = 16
# An approximation underestimates the total probability of the tokens outside the shortlist. In
# nats, the shortfall is this multiple of the error's variance: 0.5 is exact for normal errors.
_TAIL_BIAS_PER_VARIANCE = 0.75
_MIN_VOCABULARY_SIZE = 8192  # a smaller one's full-rank projection is about as fast
_SHRINKAGE = 1e-3  # of the hidden states' correlations toward the identity


def add_shortlist(checkpoint: Checkpoint, statistics: EmbeddingStatistics) -> Checkpoint:
    """Return `checkpoint` with the factors that minimize the mean squared error of the logits.

    This is reduced-rank regression. Only a variable-rate embedding with a large vocabulary gets
    the factors: a fixed-rate artifact would have to store the low-rank table in full.
    """
    embedding = checkpoint.quantized_tensors.get(EMBEDDING)
    if not embedding or not embedding.is_variable_rate:
        return checkpoint
    if len(embedding.codes) < _MIN_VOCABULARY_SIZE:
        return checkpoint
    moment = statistics.input_factor
    assert moment.eigenvectors is not None
    deviations = (moment.eigenvalues * (1 - _SHRINKAGE) + _SHRINKAGE).sqrt()
    # root @ root.T is the hidden states' second moment.
    root = (moment.scale[:, None] * moment.eigenvectors * deviations).cpu().double()
    table = torch.from_numpy(embedding.dequantize())
    eigenvalues, eigenvectors = torch.linalg.eigh(root.T @ (table.T @ table).double() @ root)
    rank = _RANK_MULTIPLE * math.ceil(_RANK_FRACTION * len(root) / _RANK_MULTIPLE)
    directions = eigenvectors[:, -rank:].T
    error_variance = eigenvalues[:-rank].sum(0, keepdim=True) / len(table)
    factors = {
        SHORTLIST_TOKEN_FACTOR: directions @ root.T,
        SHORTLIST_STATE_FACTOR: directions @ root.inverse(),
        SHORTLIST_TAIL_BIAS: _TAIL_BIAS_PER_VARIANCE * error_variance,
    }
    arrays = {name: factor.float().contiguous().numpy() for name, factor in factors.items()}
    return replace(checkpoint, weights=checkpoint.weights | arrays)
