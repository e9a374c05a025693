"""From scores to masks: top-k selection, sampled quantiles, and a global threshold."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_QUANTILE_SAMPLE_SIZE = 1 << 16
_HISTOGRAM_BIN_COUNT = 1 << 16
_MAX_LOG_SCORE = 40


def compute_topk_mask(scores: Tensor, keep_count: int) -> Tensor:
    """Return a mask that is True at the `keep_count` highest `scores`."""
    flat_scores = scores.cpu().numpy().ravel()
    drop_count = flat_scores.size - keep_count
    mask = np.ones(flat_scores.size, bool)
    mask[np.argpartition(flat_scores, max(drop_count - 1, 0))[:drop_count]] = False
    return torch.from_numpy(mask).view(scores.shape).to(scores.device)


def sample_indices(population_size: int, sample_size: int) -> Tensor:
    """Return random indices with replacement, the same ones on every call."""
    return torch.randint(population_size, [sample_size], generator=torch.Generator().manual_seed(0))


def sample_sorted_values(values: Tensor) -> Tensor:
    """Return enough of `values` to estimate their quantiles, in ascending order."""
    indices = sample_indices(values.numel(), _QUANTILE_SAMPLE_SIZE)
    return values.flatten()[indices].cpu().sort().values


def allocate_keep_counts(
    scores: Iterable[tuple[str, Tensor]], sparsity: float, max_layer_sparsity: float = 1
) -> dict[str, int]:
    """Return how many weights of each matrix pass the global threshold that gives `sparsity`.

    Only a histogram of each matrix's log scores is kept in memory.
    """
    cumulative_counts = {}
    for name, score in scores:
        log_score = score.cpu().log().clamp(-_MAX_LOG_SCORE, _MAX_LOG_SCORE).double()
        histogram = torch.histc(log_score, _HISTOGRAM_BIN_COUNT, -_MAX_LOG_SCORE, _MAX_LOG_SCORE)
        cumulative_counts[name] = torch.cat([torch.zeros(1), histogram.cumsum(0)])
    below_edge = torch.stack(list(cumulative_counts.values()))  # [matrices, bin edges]
    weight_counts = below_edge[:, -1]
    removed = below_edge.minimum(weight_counts[:, None] * max_layer_sparsity)
    totals, requested_total = removed.sum(0), sparsity * weight_counts.sum()
    edge = int(torch.searchsorted(totals, requested_total))
    bin_fraction = (requested_total - totals[edge - 1]) / (totals[edge] - totals[edge - 1])
    keep_counts = weight_counts - torch.lerp(removed[:, edge - 1], removed[:, edge], bin_fraction)
    return {name: int(count) for name, count in zip(cumulative_counts, keep_counts, strict=True)}
