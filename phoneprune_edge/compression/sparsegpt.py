"""The `obs` baseline: Optimal Brain Surgeon one column at a time, as SparseGPT applies it."""

import torch
from torch import Tensor

from phoneprune_edge.compression.masks import compute_topk_mask

_DAMPING = 0.01  # a fraction of the mean variance
_EXTRA_DAMPINGS = (0, 0.002, 0.02, 0.2, 2)  # fractions of each variance, tried in order
_BLOCK_SIZE = 128  # columns whose mask is chosen together


def prune_with_sparsegpt(weight: Tensor, hessian: Tensor, sparsity: float) -> Tensor:
    """Return `weight` at `sparsity`, with each removal's error propagated to the later columns.

    `hessian` is the covariance of the layer's inputs.
    """
    inverse_hessian = torch.cholesky_inverse(_compute_damped_cholesky(hessian.cpu().double()))
    upper = torch.linalg.cholesky(inverse_hessian, upper=True).float().to(weight.device)
    columns = weight.T.clone(memory_format=torch.contiguous_format)
    for start in range(0, len(columns), _BLOCK_SIZE):
        end = start + _BLOCK_SIZE
        block, block_upper = columns[start:end], upper[start:end, start:end]
        keep_count = block.numel() - round(sparsity * block.numel())
        mask = compute_topk_mask(block.abs() / block_upper.diagonal()[:, None], keep_count)
        errors = torch.empty_like(block)
        for index, column in enumerate(block):
            errors[index] = column * ~mask[index] / block_upper[index, index]
            block[index + 1 :].addr_(block_upper[index, index + 1 :], errors[index], alpha=-1)
        block *= mask
        columns[end:] -= upper[start:end, end:].T @ errors
    return columns.T.contiguous()


def _compute_damped_cholesky(hessian: Tensor) -> Tensor:
    """Add damping until `hessian` factors: sums of bfloat16 products can be slightly indefinite."""
    variance = hessian.diagonal().clamp(min=0)
    for extra_damping in _EXTRA_DAMPINGS:
        damping = _DAMPING * variance.mean() + extra_damping * variance + 1e-20
        lower, error_code = torch.linalg.cholesky_ex(hessian + damping.diag())
        if not error_code:
            break
    return lower
