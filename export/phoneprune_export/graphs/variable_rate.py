"""Records that expand variable-rate tensors into the layouts of ONNX Runtime's kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from phoneprune_export.arrays import FloatArray
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.entropy_coding import add_codes, add_scales
from phoneprune_export.quantization import (
    GROUP_SIZE,
    QuantizedTensor,
    compute_grid_exponents,
    compute_grid_scales,
    compute_per_channel_scales,
)

_MAX_FLOAT_COUNT = 1 << 20  # larger matrices are requantized in chunks, to bound the peak memory


def expand_per_channel(tensors: Sequence[QuantizedTensor], record: GraphBuilder) -> list[str]:
    """Return the int8 codes [inputs, outputs] and the scales [outputs] of the fused `tensors`."""
    chunks, scales = [], []
    for tensor in tensors:
        codes, output_scales = add_codes(record, tensor.codes), tensor.scales[:, 0]
        if tensor.input_scales is None:
            chunks.append(codes)
        else:
            multipliers = _compute_multipliers(tensor.codes, tensor.input_scales)
            chunks += _requantize(record, codes, tensor.input_scales, multipliers)
            output_scales = output_scales / multipliers
        scales.append(add_scales(record, output_scales))
    matrix = record.add_node("Transpose", record.add_node("Concat", *chunks, axis=0))
    return [matrix, record.add_node("Concat", *scales, axis=0)]


def expand_group_wise(tensor: QuantizedTensor, record: GraphBuilder) -> list[str]:
    """Return the codes in the layout of `pack_codes`, and the float32 scales [outputs, groups].

    The input scales are not applied.
    """
    output_count, input_count = tensor.codes.shape
    group_count = -(-input_count // GROUP_SIZE)
    codes = record.add_cast(add_codes(record, tensor.codes), np.uint8)
    if padding := -input_count % GROUP_SIZE:
        codes = record.add_node("Pad", codes, [0, 0, 0, padding])
    if tensor.bits == 4:
        # Split is much faster along the first axis, even with the transposition.
        pairs = record.add_node("Transpose", record.add_node("Reshape", codes, [-1, 2]))
        low, high = record.add_multi_output_node("Split", 2, pairs, num_outputs=2)
        low = record.add_node("BitwiseAnd", low, np.uint8(0x0F))
        high = record.add_node("BitShift", high, np.uint8(4), direction="LEFT")
        codes = record.add_node("BitwiseOr", low, high)
    # Inverting the sign bit of a two's complement code adds the zero point.
    codes = record.add_node("BitwiseXor", codes, np.uint8(0x88 if tensor.bits == 4 else 0x80))
    return [
        record.add_node("Reshape", codes, [output_count, group_count, -1]),
        record.add_node("Expand", add_scales(record, tensor.scales), [1, group_count]),
    ]


def _count_chunk_rows(input_count: int) -> int:
    return max(_MAX_FLOAT_COUNT // input_count, 1)


def _compute_multipliers(codes: NDArray[np.int8], input_scales: FloatArray) -> FloatArray:
    """Return each row's largest factor on the scale grid with which no codes saturate."""
    chunk_rows = _count_chunk_rows(len(input_scales))
    chunks = np.split(codes, range(chunk_rows, len(codes), chunk_rows))
    steps = [compute_per_channel_scales(chunk * input_scales) for chunk in chunks]
    return compute_grid_scales(np.floor(-compute_grid_exponents(np.concatenate(steps))))


def _requantize(
    record: GraphBuilder, codes: str, input_scales: FloatArray, multipliers: FloatArray
) -> list[str]:
    """Return round(`codes` * `input_scales` * `multipliers`) as int8, in chunks of rows."""
    column_factors = add_scales(record, input_scales)
    row_factors = add_scales(record, multipliers[:, None])
    chunk_rows, chunks = _count_chunk_rows(len(input_scales)), []
    for start in range(0, len(multipliers), chunk_rows):
        bounds = [start], [start + chunk_rows]
        chunk = record.add_cast(record.add_node("Slice", codes, *bounds), np.float32)
        chunk = record.add_node("Mul", chunk, column_factors)
        chunk = record.add_node("Mul", chunk, record.add_node("Slice", row_factors, *bounds))
        chunks.append(record.add_node("QuantizeLinear", chunk, 1.0, np.int8(0)))
    return chunks
