"""The parity checks' divergence, which tolerates a shortlist's approximate tail and no more."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from phoneprune_edge import ParityError
from phoneprune_edge.conversion.convert import convert_checkpoint
from phoneprune_edge.conversion.parity import compute_pooled_divergence
from phoneprune_export.graphs import shortlist
from phoneprune_export.weight_names import EMBEDDING, SHORTLIST_TAIL_BIAS
from tests.export.variable_rate import NO_BIAS, quantize_variable_rate

HEAD_PROBABILITIES = [0.6, 0.3]
TAIL_LENGTH = 1000


def make_logprobs(head_probabilities, tail_logits):
    tail = (1 - sum(head_probabilities)) * tail_logits.softmax(-1)
    return torch.cat([torch.tensor(head_probabilities), tail]).log()


def compute_divergence(expected, actual):
    return torch.nn.functional.kl_div(actual, expected, reduction="sum", log_target=True)


def test_errors_within_the_tail_are_ignored():
    noise = 2 * torch.randn(TAIL_LENGTH, generator=torch.Generator().manual_seed(0))
    expected = make_logprobs(HEAD_PROBABILITIES, torch.zeros(TAIL_LENGTH))
    actual = make_logprobs(HEAD_PROBABILITIES, noise)
    assert compute_divergence(expected, actual) > 0.1
    assert compute_pooled_divergence(expected, actual).abs() < 1e-5


@pytest.mark.parametrize("head_probabilities", [[0.899, 0.001], [0.3, 0.15]], ids=["head", "tail"])
def test_errors_in_a_probable_token_or_in_the_tail_total_count_in_full(head_probabilities):
    expected = make_logprobs(HEAD_PROBABILITIES, torch.zeros(TAIL_LENGTH))
    actual = make_logprobs(head_probabilities, torch.zeros(TAIL_LENGTH))
    torch.testing.assert_close(
        compute_pooled_divergence(expected, actual), compute_divergence(expected, actual)
    )


def test_a_flat_distribution_is_not_pooled():
    logits = torch.rand(2, TAIL_LENGTH, generator=torch.Generator().manual_seed(0))
    expected, actual = logits.log_softmax(-1)
    torch.testing.assert_close(
        compute_pooled_divergence(expected, actual), compute_divergence(expected, actual)
    )


@pytest.mark.usefixtures("quick_pipeline")
def test_only_a_broken_shortlist_fails_the_export(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(shortlist, "SHORTLIST_LENGTH", 32)
    table = checkpoint.weights[EMBEDDING]
    embedding = quantize_variable_rate(table, NO_BIAS, np.ones(table.shape[1], np.float32))
    intact = replace(checkpoint, quantized_tensors={EMBEDDING: embedding}, languages=["en"])
    broken = replace(intact, weights=intact.weights | {SHORTLIST_TAIL_BIAS: np.float32([5])})
    conversion = convert_checkpoint(intact, tmp_path, tmp_path, compress_padding=False)
    assert conversion.report.agreement.divergence < 0.01
    with pytest.raises(ParityError, match="changes the predictions"):
        convert_checkpoint(broken, tmp_path, tmp_path, compress_padding=False)
