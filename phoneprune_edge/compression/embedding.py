"""Quantize the tied embedding at a variable rate, with more bits for the more frequent tokens."""

from dataclasses import replace

import numpy as np
import torch

from phoneprune_edge.calibration.factors import EmbeddingStatistics, KroneckerFactor
from phoneprune_edge.compression.error_feedback import TriangularFactor
from phoneprune_edge.compression.rate_distortion import (
    WeightMetric,
    compute_input_scales,
    quantize_variable_rate,
    shrink_correlation,
)
from phoneprune_edge.model.hardware import get_device
from phoneprune_export.arrays import FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import DECODER_POSITIONS, EMBEDDING

# A logit's error costs in proportion to the token's usage. The calibration speech and the word
# lists say little about a rare token, so each usage is raised by this multiple of the mean usage.
_USAGE_FLOOR = 0.3
# The usage that a special token counts with: it is an input of every sequence.
_SPECIAL_TOKEN_USAGE = 0.02
# Of the predicted divergence. The floor overstates usage, and the softmax ignores common errors.
_DIVERGENCE_CORRECTION = 0.45
_INPUT_SHRINKAGE = 0.1


def center_embedding(checkpoint: Checkpoint) -> Checkpoint:
    """Move the mean row, which is most of each row's norm, into the position embedding.

    The softmax over the tied output projection is invariant to that.
    """
    weights = dict(checkpoint.weights)
    mean_row = weights[EMBEDDING].mean(axis=0)
    weights[EMBEDDING] = weights[EMBEDDING] - mean_row
    weights[DECODER_POSITIONS] = weights[DECODER_POSITIONS] + mean_row
    return replace(checkpoint, weights=weights)


def compute_embedding_metric(
    checkpoint: Checkpoint, statistics: EmbeddingStatistics, token_usage: FloatArray
) -> WeightMetric:
    """Return the cost of errors in the rows of `checkpoint`, whose tokens have `token_usage`."""
    usage, special_tokens = token_usage + _USAGE_FLOOR / len(token_usage), checkpoint.special_tokens
    special = usage[special_tokens.end : special_tokens.no_timestamps + 1]
    np.maximum(special, _SPECIAL_TOKEN_USAGE, out=special)
    output_scale = torch.from_numpy(_DIVERGENCE_CORRECTION * usage).to(get_device()).sqrt()
    return WeightMetric(
        outputs=TriangularFactor(output_scale, feedback=None),
        inputs=_factor_hidden_states(statistics),
        input_mean=statistics.input_mean,
    )


def quantize_embedding(checkpoint: Checkpoint, metric: WeightMetric, step: float) -> Checkpoint:
    """Return `checkpoint` with its embedding centered and quantized at the global `step`."""
    checkpoint = center_embedding(checkpoint)
    table = torch.from_numpy(checkpoint.weights[EMBEDDING]).to(get_device())
    input_scales = compute_input_scales([table], [metric], bits=8)
    tensor = quantize_variable_rate(table, None, metric, step, 8, input_scales)
    return replace(checkpoint, quantized_tensors=checkpoint.quantized_tensors | {EMBEDDING: tensor})


def _factor_hidden_states(statistics: EmbeddingStatistics) -> TriangularFactor:
    """Factor the uncentered H: no bias absorbs the mean. Only its centered part is shrunk."""
    uncentered, mean = statistics.input_factor, statistics.input_mean
    assert uncentered.eigenvectors is not None
    root = uncentered.scale[:, None] * uncentered.eigenvectors.float()
    covariance = root * uncentered.eigenvalues @ root.T - mean.outer(mean)
    centered = KroneckerFactor.from_covariance(covariance)
    scaled_mean = mean / centered.scale
    correlation = shrink_correlation(centered, _INPUT_SHRINKAGE) + scaled_mean.outer(scaled_mean)
    return TriangularFactor.from_correlation(centered.scale, correlation)
