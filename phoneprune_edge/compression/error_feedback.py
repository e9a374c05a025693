"""Round a matrix to integers with error feedback on both sides: Babai's nearest-plane algorithm.

It is GPTQ for the Hessian H ⊗ G. Each entry's rounding error is subtracted from the entries that
are not rounded yet, along its row by H's feedback matrix and along its column by G's. Rounding runs
from the last row and column to the first, and the entries of an anti-diagonal are independent.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

_TILE_SIZE = 32
_COLUMN_BLOCK_SIZE = 32


@dataclass(frozen=True)
class TriangularFactor:
    """H or G as A·Aᵀ, where A is lower triangular."""

    diagonal: Tensor  # of A: the square root of each channel's cost after error feedback
    feedback: Tensor | None  # diag(A)·A⁻¹, which is unit lower triangular; None if A is diagonal

    @classmethod
    def from_correlation(cls, scale: Tensor, correlation: Tensor) -> Self:
        """Factor diag(`scale`)·`correlation`·diag(`scale`)."""
        device = scale.device
        if correlation.is_mps:  # which has no triangular solver
            scale, correlation = scale.cpu(), correlation.cpu()
        lower = torch.linalg.cholesky(correlation)
        diagonal = lower.diagonal()
        feedback = torch.linalg.solve_triangular(lower, diagonal.diag(), upper=False, left=False)
        return cls((diagonal * scale).to(device), (feedback * scale[:, None] / scale).to(device))

    def rescale_feedback(self, steps: Tensor) -> Tensor | None:
        """Return the feedback matrix for values that are divided by `steps`."""
        return None if self.feedback is None else self.feedback * steps[:, None] / steps


def round_with_error_feedback(
    target: Tensor,
    row_feedback: Tensor | None,
    column_feedback: Tensor,
    thresholds: Tensor,
    max_code: int,
) -> Tensor:
    """Return integer-valued codes of at most `max_code` in magnitude that approximate `target`.

    An entry is pruned if its magnitude, with the errors that it has received, is below its element
    of `thresholds`. `row_feedback` is G's feedback matrix, and `column_feedback` is H's.
    """
    if row_feedback is None:
        return _round_columns(target, column_feedback, thresholds, max_code)
    row_count, column_count = target.shape
    row_padding, column_padding = -row_count % _TILE_SIZE, -column_count % _TILE_SIZE
    padding = (0, column_padding, 0, row_padding)
    # With the rows reversed, the anti-diagonals become diagonals, which torch has views of.
    codes = _round_tiles(
        functional.pad(target.flip(0), padding),
        functional.pad(row_feedback.flip(0, 1), (0, row_padding) * 2),
        functional.pad(column_feedback, (0, column_padding) * 2),
        functional.pad(thresholds.flip(0), padding),
        max_code,
    )
    return codes[:row_count, :column_count].flip(0)


def round_entries(values: Tensor, thresholds: Tensor | float, max_code: int) -> Tensor:
    """Round to the nearest code, or to 0 where the magnitude is below `thresholds`."""
    return values.round().clamp_(-max_code, max_code).mul_(values.abs() >= thresholds)


def _round_columns(target: Tensor, feedback: Tensor, thresholds: Tensor, max_code: int) -> Tensor:
    """Round independent rows, a column at a time, and update earlier blocks in one product."""
    columns = target.T.clone(memory_format=torch.contiguous_format)
    thresholds = thresholds.T.contiguous()
    for end in range(len(columns), 0, -_COLUMN_BLOCK_SIZE):
        start = max(end - _COLUMN_BLOCK_SIZE, 0)
        errors = torch.zeros_like(columns[start:end])
        for index in reversed(range(start, end)):
            column = columns[index].addmv(errors.T, feedback[start:end, index], alpha=-1)
            columns[index] = round_entries(column, thresholds[index], max_code)
            errors[index - start] = column - columns[index]
        columns[:start].addmm_(feedback[start:end, :start].T, errors, alpha=-1)
    return columns.T.contiguous()


def _round_tiles(
    target: Tensor, row_feedback: Tensor, column_feedback: Tensor, thresholds: Tensor, max_code: int
) -> Tensor:
    """Round from the top right corner, with each diagonal of tiles as one batch."""
    row_count, column_count = target.shape
    codes = torch.empty_like(target)
    row_errors = torch.zeros_like(target)  # the errors so far, times `column_feedback`
    for offset in range(column_count // _TILE_SIZE - 1, -(row_count // _TILE_SIZE), -1):
        tiles = _get_tiles(target, offset)
        size = len(tiles) * _TILE_SIZE
        rows = slice(max(-offset, 0) * _TILE_SIZE, max(-offset, 0) * _TILE_SIZE + size)
        columns = slice(max(offset, 0) * _TILE_SIZE, max(offset, 0) * _TILE_SIZE + size)
        incoming = row_feedback[: rows.stop, rows].unflatten(1, (-1, _TILE_SIZE)).permute(1, 2, 0)
        earlier = row_errors[: rows.stop, columns].unflatten(1, (-1, _TILE_SIZE)).transpose(0, 1)
        tiles = torch.baddbmm(tiles, incoming, earlier, alpha=-1)
        errors = _round_within_tiles(
            tiles,
            _get_tiles(row_feedback[rows, rows], 0).contiguous(),
            _get_tiles(column_feedback[columns, columns], 0).contiguous(),
            _get_tiles(thresholds, offset),
            max_code,
        )
        # Each code is a value minus its error, which is inexact for a value far beyond `max_code`.
        _get_tiles(codes, offset).copy_(tiles.round_().clamp_(-max_code, max_code))
        outgoing = column_feedback[columns, : columns.stop].unflatten(0, (-1, _TILE_SIZE))
        row_errors[rows, : columns.stop] += (errors @ outgoing).flatten(0, 1)
    return codes


def _round_within_tiles(
    tiles: Tensor, row_feedback: Tensor, column_feedback: Tensor, thresholds: Tensor, max_code: int
) -> Tensor:
    """Turn `tiles` into their codes in place, and return each entry's rounding error."""
    errors = torch.empty_like(tiles)
    for offset in range(_TILE_SIZE - 1, -_TILE_SIZE, -1):
        values, error = tiles.diagonal(offset, 1, 2), errors.diagonal(offset, 1, 2)
        rounded = round_entries(values, thresholds.diagonal(offset, 1, 2), max_code)
        torch.sub(values, rounded, out=error)
        length = values.shape[1]
        left = row_feedback.narrow(1, max(-offset, 0), length) * error[..., None]
        tiles.baddbmm_(left.mT, column_feedback.narrow(1, max(offset, 0), length), alpha=-1)
    return errors


def _get_tiles(matrix: Tensor, offset: int) -> Tensor:
    """Return a view of one diagonal of tiles, as [tiles, rows, columns]."""
    grid = matrix.unflatten(1, (-1, _TILE_SIZE)).unflatten(0, (-1, _TILE_SIZE))
    return grid.diagonal(offset, 0, 2).permute(2, 0, 1)
