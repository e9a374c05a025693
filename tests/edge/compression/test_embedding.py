"""Variable-rate quantization of the tied embedding."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from phoneprune_edge.compression.embedding import (
    center_embedding,
    compute_embedding_metric,
    quantize_embedding,
)
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.weight_names import EMBEDDING

FREQUENT_TOKENS, RARE_TOKENS = slice(0, 20), slice(20, 256)


def quantize_with_frequent_tokens(statistics, step):
    checkpoint = statistics.checkpoint
    usage = np.zeros(checkpoint.dimensions.vocabulary_size, np.float32)
    usage[FREQUENT_TOKENS] = 1 / 20
    hidden_states = statistics.compute_kfac_factors().load_embedding_statistics()
    metric = compute_embedding_metric(checkpoint, hidden_states, usage)
    return quantize_embedding(checkpoint, metric, step)


def compute_logprobs(checkpoint, statistics, samples):
    tokens = checkpoint.special_tokens.build_sot_sequence("en") + list(range(12))
    logits = Whisper(checkpoint).compute_logits(samples, tokens, statistics.padding_compression)
    return logits.log_softmax(-1)


def test_centering_changes_no_prediction(statistics, samples):
    weights = statistics.checkpoint.weights
    source = replace(
        statistics.checkpoint,
        weights=weights | {EMBEDDING: weights[EMBEDDING] + weights[EMBEDDING][0]},
    )
    centered = center_embedding(source)
    np.testing.assert_allclose(centered.weights[EMBEDDING].mean(axis=0), 0, atol=1e-5)
    actual, expected = (compute_logprobs(c, statistics, samples) for c in (centered, source))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_frequent_and_special_tokens_get_smaller_errors_than_rare_ones(statistics):
    quantized = quantize_with_frequent_tokens(statistics, step=3e-4)
    tensor, special_tokens = quantized.quantized_tensors[EMBEDDING], quantized.special_tokens
    assert tensor.is_variable_rate and tensor.bits == 8 and tensor.bias.size == 0
    errors = (tensor.dequantize() - quantized.weights[EMBEDDING]).std(axis=1)
    max_error = 0.2 * errors[RARE_TOKENS].min()
    assert errors[RARE_TOKENS].max() < quantized.weights[EMBEDDING].std()  # despite a usage of 0
    assert errors[FREQUENT_TOKENS].max() < max_error
    assert errors[special_tokens.end : special_tokens.no_timestamps + 1].max() < 1.5 * max_error


def test_the_divergence_is_quadratic_in_the_step(statistics, samples):
    expected = compute_logprobs(statistics.checkpoint, statistics, samples)

    def measure_divergence(step):
        quantized = quantize_with_frequent_tokens(statistics, step).dequantize()
        actual = compute_logprobs(quantized, statistics, samples)
        return float((expected.exp() * (expected - actual)).sum(-1).mean())

    assert measure_divergence(4e-4) == pytest.approx(4 * measure_divergence(2e-4), rel=0.25)
