"""Two-sided error feedback, against its definition."""

import pytest
import torch

from phoneprune_edge.compression.error_feedback import TriangularFactor, round_with_error_feedback


def make_covariance(size, generator):
    samples = torch.randn(size, size, generator=generator) * torch.logspace(0, -1, size)
    return samples @ samples.T + 0.1 * torch.eye(size)


def factor_covariance(covariance):
    scale = covariance.diagonal().sqrt()
    return TriangularFactor.from_correlation(scale, covariance / scale.outer(scale))


@pytest.mark.parametrize("is_diagonal", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (5, 70), (64, 64), (100, 33)])
def test_every_whitened_error_is_within_half_a_step(shape, is_diagonal):
    generator = torch.Generator().manual_seed(0)
    target = 5 * torch.randn(shape, generator=generator)
    outputs, inputs = (make_covariance(size, generator) for size in shape)
    if is_diagonal:
        outputs = outputs.diagonal().diag()
    row_feedback = None if is_diagonal else factor_covariance(outputs).feedback
    codes = round_with_error_feedback(
        target, row_feedback, factor_covariance(inputs).feedback, torch.zeros(shape), max_code=127
    )
    left, right = torch.linalg.cholesky(outputs), torch.linalg.cholesky(inputs)
    whitened = (left / left.diagonal()).T @ (codes - target) @ (right / right.diagonal())
    assert torch.equal(codes, codes.round())
    assert whitened.abs().max() <= 0.501


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_thresholds_and_the_code_limit_apply_to_each_entry(is_diagonal):
    generator = torch.Generator().manual_seed(0)
    target = 5 * torch.randn(40, 40, generator=generator)
    feedback = factor_covariance(make_covariance(40, generator)).feedback
    thresholds = 1e9 * (torch.rand(40, 40, generator=generator) < 0.5)
    codes = round_with_error_feedback(
        target, None if is_diagonal else feedback, feedback, thresholds, 7
    )
    assert not codes[thresholds > 0].any()
    assert codes.abs().max() == 7
