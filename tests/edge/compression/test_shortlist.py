"""The factors of the low-rank output projection."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from phoneprune_edge.calibration.factors import EmbeddingStatistics, KroneckerFactor
from phoneprune_edge.compression.shortlist import add_shortlist
from phoneprune_export.checkpoint_storage import load_checkpoint, save_checkpoint
from phoneprune_export.quantization import quantize_group_wise
from phoneprune_export.weight_names import (
    EMBEDDING,
    SHORTLIST_STATE_FACTOR,
    SHORTLIST_TAIL_BIAS,
    SHORTLIST_TOKEN_FACTOR,
)
from tests.export.variable_rate import NO_BIAS, quantize_variable_rate

WIDTH, TOKEN_COUNT = 32, 9000


@pytest.fixture(scope="module")
def states():
    """Hidden states with a large mean, near a subspace of few dimensions."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(2000, 6)) @ rng.normal(size=(6, WIDTH))
    noise = 0.02 * rng.normal(size=signal.shape)
    return (signal + noise + 5 * rng.normal(size=WIDTH)).astype(np.float32)


@pytest.fixture(scope="module")
def statistics(states):
    return EmbeddingStatistics(
        input_factor=KroneckerFactor.from_covariance(torch.tensor(states.T @ states / len(states))),
        input_mean=torch.tensor(states.mean(axis=0)),
        token_probabilities=torch.full([TOKEN_COUNT], 1 / TOKEN_COUNT),
        token_count=torch.tensor(len(states)),
        entropy=torch.tensor(1.0),
    )


def generate_embedding(token_count):
    table = np.random.default_rng(1).normal(size=(token_count, WIDTH)).astype(np.float32)
    return quantize_variable_rate(table, NO_BIAS, np.ones(WIDTH, np.float32))


def test_factors_reproduce_the_logits_of_calibration_states(
    checkpoint, statistics, states, tmp_path
):
    embedding = generate_embedding(TOKEN_COUNT)
    quantized = replace(checkpoint, quantized_tensors={EMBEDDING: embedding})
    save_checkpoint(add_shortlist(quantized, statistics), tmp_path)
    weights, table = load_checkpoint(tmp_path).weights, embedding.dequantize()
    token_factor, state_factor = weights[SHORTLIST_TOKEN_FACTOR], weights[SHORTLIST_STATE_FACTOR]
    assert len(token_factor) == len(state_factor) < WIDTH
    expected = table @ states[:100].T
    actual = table @ token_factor.T @ state_factor @ states[:100].T
    assert np.std(actual - expected) < 0.02 * np.std(expected)
    error_variance = np.var(actual - expected)
    assert weights[SHORTLIST_TAIL_BIAS] > error_variance / 2


def test_small_or_fixed_rate_embedding_gets_no_factors(checkpoint, statistics):
    fixed_rate = quantize_group_wise(generate_embedding(TOKEN_COUNT).dequantize(), NO_BIAS)
    for tensors in ({}, {EMBEDDING: fixed_rate}, {EMBEDDING: generate_embedding(300)}):
        quantized = replace(checkpoint, quantized_tensors=tensors)
        assert add_shortlist(quantized, statistics).weights.keys() == checkpoint.weights.keys()
