"""Integer matrices and scales inside a record, in a form that deflate codes near their entropy.

Deflate has one Huffman code for each block of bytes. To approach the entropy of codes whose
variance differs by row and by column, and which may need less than one bit each:

1. The columns are grouped by magnitude. A *strip* is the part of a row within one column group.
2. The strips are sorted by their expected magnitude, so that a block's codes are alike.
3. A byte holds two nibbles: the length of a run of zeros and the next code where most codes are
   zero, and else a pair of codes. Only the largest codes take a whole byte each.
4. A code that is too large for its nibble is an *outlier*, and is stored in a sparse list.

The record undoes these steps. It derives both orders from a small integer for each row and column.
"""

import numpy as np
from numpy.typing import NDArray

from phoneprune_export.arrays import BoolArray, FloatArray, IntArray
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.quantization import compute_grid_exponents, compute_grid_scales

_MIN_CODED_COUNT = 1 << 13  # fewer codes save less than the decoding nodes take
_COLUMN_GROUP_COUNT = 8
_LEVELS_PER_OCTAVE = 4  # of the mean magnitude of a row or a column group
_MIN_MAGNITUDE = 2.0**-7
_GRID_TOLERANCE = 1e-4  # of an exponent; it allows for float32 rounding in products of scales

_MAX_NIBBLE_MAGNITUDE = 7
_MAX_RUN_LENGTH = 16  # the code after the zeros included
_MAX_RUN_DENSITY = 0.4  # the fraction of nonzero codes above which pairs are smaller
_MAX_OUTLIER_DENSITY = 0.005  # above it, a byte for each code is smaller


def add_codes(record: GraphBuilder, codes: NDArray[np.int8]) -> str:
    """Return a value of `record` that equals the matrix `codes`."""
    if not record.is_packed or codes.size < _MIN_CODED_COUNT:
        return record.add_constant(codes)
    row_count, column_count = codes.shape
    padded = np.pad(codes, ((0, 0), (0, -column_count % _COLUMN_GROUP_COUNT)))
    strip_width = padded.shape[1] // _COLUMN_GROUP_COUNT
    magnitudes = np.abs(padded).view(np.uint8)
    column_magnitudes = magnitudes.mean(axis=0, dtype=np.float32)
    column_groups = column_magnitudes.argsort(kind="stable").argsort() // strip_width
    column_order = column_groups.argsort(kind="stable")
    row_levels = _compute_levels(magnitudes.mean(axis=1, dtype=np.float32))
    group_levels = _compute_levels(column_magnitudes[column_order].reshape(-1, strip_width).mean(1))
    strip_order = (row_levels[:, None] + group_levels).ravel().argsort(kind="stable")
    strips = padded.take(column_order, axis=1).reshape(-1, strip_width)[strip_order]

    row_keys = record.add_node("Unsqueeze", add_integers(record, row_levels), [1])
    strip_keys = record.add_node("Add", row_keys, group_levels.astype(np.int32))
    strip_ranks = _add_ranks(record, record.add_node("Reshape", strip_keys, [-1]), len(strips))
    matrix = record.add_node("Gather", _add_sorted_strips(record, strips), strip_ranks)
    # Gather is much faster along the first axis, even with two transpositions.
    columns = record.add_node("Transpose", record.add_node("Reshape", matrix, [row_count, -1]))
    column_ranks = _add_ranks(record, add_integers(record, column_groups), len(column_groups))
    column_ranks = record.add_node("Slice", column_ranks, [0], [column_count])
    return record.add_node("Transpose", record.add_node("Gather", columns, column_ranks))


def add_integers(record: GraphBuilder, integers: NDArray[np.integer]) -> str:
    """Return an int32 value of `record` that equals `integers`, which are stored as byte planes."""
    minimum = int(integers.min())
    remainders = integers.astype(np.int64) - minimum
    total, plane_weight = record.add_cast(remainders.astype(np.uint8), np.int32), 1
    while (remainders := remainders >> 8).any():
        plane_weight <<= 8
        plane = record.add_cast(remainders.astype(np.uint8), np.int32)
        total = record.add_node("Add", total, record.add_node("Mul", plane, np.int32(plane_weight)))
    return record.add_node("Add", total, np.int32(minimum)) if minimum else total


def add_scales(record: GraphBuilder, scales: FloatArray) -> str:
    """Return a value of `record` with the positive `scales`: by exponent, if they have integers."""
    exact_exponents = compute_grid_exponents(scales)
    exponents = np.rint(exact_exponents)
    if not np.allclose(exponents, exact_exponents, rtol=0, atol=_GRID_TOLERANCE):
        return record.add_constant(scales)
    used_exponents, indices = np.unique(exponents, return_inverse=True)
    table = compute_grid_scales(used_exponents)
    return record.add_node("Gather", table, add_integers(record, indices.reshape(scales.shape)))


def _compute_levels(magnitudes: FloatArray) -> IntArray:
    """Quantize the logarithms of `magnitudes` to integers that start at 0."""
    levels = np.rint(np.log2(magnitudes.clip(min=_MIN_MAGNITUDE)) * _LEVELS_PER_OCTAVE)
    return np.asarray(levels - levels.min(), np.int64)


def _add_ranks(record: GraphBuilder, keys: str, key_count: int) -> str:
    """Return the index that each of `keys` has after a stable sort."""
    indices = record.add_node("Range", 0, key_count, 1)
    scaled_keys = record.add_node("Mul", record.add_cast(keys, np.int64), key_count)
    unique_keys = record.add_node("Add", scaled_keys, indices)  # so that no host breaks a tie
    _, order = record.add_multi_output_node("TopK", 2, unique_keys, [key_count], largest=0)
    return record.add_node("ScatterElements", indices, order, indices)


def _add_sorted_strips(record: GraphBuilder, strips: NDArray[np.int8]) -> str:
    """Return a value that equals `strips`, whose magnitudes tend to increase from row to row."""
    codes, is_large = strips.ravel(), np.abs(strips).view(np.uint8) > _MAX_NIBBLE_MAGNITUDE
    runs_end = _find_sparse_prefix(strips != 0, _MAX_RUN_DENSITY)
    pair_count = max(_find_sparse_prefix(is_large, _MAX_OUTLIER_DENSITY) - runs_end, 0) // 2
    pairs_end = runs_end + 2 * pair_count
    is_outlier = is_large.ravel()[:pairs_end]
    inliers = codes[:pairs_end] * ~is_outlier
    segments = []
    if runs_end:
        segments.append(_add_runs(record, inliers[:runs_end]))
    if pair_count:
        segments += _add_pairs(record, inliers[runs_end:])
    if pairs_end < len(codes):
        segments.append(record.add_constant(codes[pairs_end:]))
    value = record.add_node("Concat", *segments, axis=0)
    if (indices := np.flatnonzero(is_outlier)).size:
        gaps = add_integers(record, np.diff(indices, prepend=0))
        decoded_indices = record.add_node("CumSum", gaps, 0)
        value = record.add_node("ScatterElements", value, decoded_indices, codes[indices])
    return record.add_node("Reshape", value, strips.shape)


def _find_sparse_prefix(mask: BoolArray, max_density: float) -> int:
    """Return the size of the leading rows of `mask`, up to where it exceeds `max_density`."""
    row_length = mask.shape[1]
    excess_counts = np.count_nonzero(mask, axis=1) - max_density * row_length
    return int(np.append(0, excess_counts.cumsum()).argmin()) * row_length


def _add_runs(record: GraphBuilder, codes: NDArray[np.int8]) -> str:
    """Return a value that equals the vector `codes`, with a byte for each nonzero code."""
    indices = np.append(np.flatnonzero(codes[:-1]), len(codes) - 1)
    # A gap that is too long for one run is preceded by runs of the maximum length that end in zero.
    filler_counts, zero_counts = np.divmod(np.diff(indices, prepend=-1) - 1, _MAX_RUN_LENGTH)
    run_indices = (filler_counts + 1).cumsum() - 1
    run_zero_counts = np.full(run_indices[-1] + 1, _MAX_RUN_LENGTH - 1, np.int8)
    run_codes = np.zeros_like(run_zero_counts)
    run_zero_counts[run_indices], run_codes[run_indices] = zero_counts, codes[indices]

    decoded_counts, nibbles = _add_nibbles(
        record, run_zero_counts, run_codes + _MAX_NIBBLE_MAGNITUDE
    )
    lengths = record.add_node("Add", record.add_cast(decoded_counts, np.int32), np.int32(1))
    decoded_indices = record.add_node("Sub", record.add_node("CumSum", lengths, 0), np.int32(1))
    zeros = record.add_node("Expand", np.int8(0), codes.shape)
    return record.add_node(
        "ScatterElements", zeros, decoded_indices, _subtract_offset(record, nibbles)
    )


def _add_pairs(record: GraphBuilder, codes: NDArray[np.int8]) -> list[str]:
    """Return the two halves of the vector `codes`. Each byte holds one code of each half."""
    first_half, second_half = np.split(codes + _MAX_NIBBLE_MAGNITUDE, 2)
    return [
        _subtract_offset(record, half) for half in _add_nibbles(record, first_half, second_half)
    ]


def _add_nibbles(
    record: GraphBuilder, high: NDArray[np.int8], low: NDArray[np.int8]
) -> tuple[str, str]:
    """Return uint8 values that equal `high` and `low`, whose elements are in the range 0 to 15."""
    packed = record.add_constant((high << 4 | low).astype(np.uint8))
    return (
        record.add_node("BitShift", packed, np.uint8(4), direction="RIGHT"),
        record.add_node("BitwiseAnd", packed, np.uint8(0x0F)),
    )


def _subtract_offset(record: GraphBuilder, nibbles: str) -> str:
    """Return the int8 codes that `nibbles` hold with an offset of `_MAX_NIBBLE_MAGNITUDE`."""
    return record.add_node("Sub", record.add_cast(nibbles, np.int8), np.int8(_MAX_NIBBLE_MAGNITUDE))
