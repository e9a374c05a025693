"""Symmetric round-to-nearest weight quantization, in the layouts of ONNX Runtime's kernels.

Per-channel quantization (DynamicQuantizeMatMul) has one scale for each output channel. Group-wise
quantization (MatMulNBits) has one for each group of consecutive inputs of an output channel.
Both represent zero exactly, so they preserve sparsity.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from phoneprune_export.arrays import FloatArray

GROUP_SIZE = 128  # with 64, a 4-bit decoder is 10% slower
GROUP_WISE_4BIT_RANGE = (-8, 7)
# Per-channel codes in this range cannot saturate, whatever the adjacent code is.
# See `quantize_per_channel`.
NON_SATURATING_RANGE = (-64, 64)
# Each scale of a variable-rate tensor is 2 ** (k / SCALES_PER_OCTAVE) for an integer k.
SCALES_PER_OCTAVE = 8


@dataclass(frozen=True)
class QuantizedTensor:
    """A weight matrix as integer codes and scales. The zero point is 0.

    A *variable-rate* tensor has one scale for each output and one for each input. Its codes are
    mostly far smaller than `bits` allows, so its size is that of their entropy coding.
    """

    codes: NDArray[np.int8]  # [outputs, inputs]
    scales: FloatArray  # [outputs, groups]
    bias: FloatArray  # corrected for the quantization error; empty for an embedding
    bits: int  # 4 or 8: every code fits in so many
    group_size: int  # inputs per scale; all of them for per-channel quantization
    input_scales: FloatArray | None = None  # [inputs], only in a variable-rate tensor

    @property
    def is_variable_rate(self) -> bool:
        return self.input_scales is not None

    def dequantize(self) -> FloatArray:
        weight = self.codes * expand_scales(self.scales, self.group_size, self.codes.shape[1])
        return weight if self.input_scales is None else weight * self.input_scales


def quantize_per_channel(weight: FloatArray, bias: FloatArray) -> QuantizedTensor:
    """Quantize `weight` to 8 bits with one scale for each output channel.

    AVX2 without VNNI adds the products of two adjacent inputs in a saturating 16-bit integer.
    With activations up to 255, that is exact while the two codes sum to at most 128. Bounding
    this sum costs far less precision than halving every code.
    """
    scales = compute_per_channel_scales(weight)[:, None]
    codes = np.rint(weight / scales).astype(np.int8)
    return QuantizedTensor(codes, scales, bias, bits=8, group_size=weight.shape[1])


def compute_per_channel_scales(weight: FloatArray) -> FloatArray:
    """Return the smallest scale of each row of `weight` whose codes cannot saturate."""
    padded = np.pad(weight, ((0, 0), (0, weight.shape[1] % 2)))
    max_pair_sums = np.abs(padded[:, ::2] + padded[:, 1::2]).max(axis=1)
    # Rounding adds at most 1 to the sum of a pair of codes, so 127 becomes at most 128.
    return compute_scales(np.maximum(max_pair_sums, np.abs(weight).max(axis=1)))


def quantize_group_wise(weight: FloatArray, bias: FloatArray) -> QuantizedTensor:
    """Quantize `weight` to 8 bits with one scale for each `GROUP_SIZE` inputs."""
    groups = split_groups(weight, GROUP_SIZE)
    scales = compute_scales(np.abs(groups).max(axis=2))
    codes = np.rint(groups / scales[..., None]).astype(np.int8).reshape(len(weight), -1)
    return QuantizedTensor(codes[:, : weight.shape[1]], scales, bias, bits=8, group_size=GROUP_SIZE)


def compute_scales(max_magnitudes: FloatArray) -> FloatArray:
    """Return the scales that map `max_magnitudes` to the code 127; 1 where they are zero."""
    return np.where(max_magnitudes > 1e-30, max_magnitudes / 127, 1).astype(np.float32)


def compute_grid_scales(exponents: NDArray) -> FloatArray:
    """Return the variable-rate scales for the integers `exponents`."""
    return np.exp2(exponents / SCALES_PER_OCTAVE).astype(np.float32)


def compute_grid_exponents(scales: FloatArray) -> NDArray[np.float64]:
    """Invert `compute_grid_scales`, without rounding the result to integers."""
    return np.log2(scales, dtype=np.float64) * SCALES_PER_OCTAVE


def concatenate_outputs(tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Stack the codes and scales of `tensors`, which must agree in everything but their bias."""
    return replace(
        tensors[0],
        codes=np.concatenate([tensor.codes for tensor in tensors]),
        scales=np.concatenate([tensor.scales for tensor in tensors]),
    )


def regroup_scales(tensor: QuantizedTensor) -> QuantizedTensor:
    """Repeat each output's single scale for every `GROUP_SIZE` inputs."""
    group_count = -(-tensor.codes.shape[1] // GROUP_SIZE)
    return replace(tensor, scales=tensor.scales.repeat(group_count, axis=1), group_size=GROUP_SIZE)


def expand_scales(scales: FloatArray, group_size: int, input_count: int) -> FloatArray:
    """Repeat `scales` [outputs, groups] to the weight's shape, [outputs, `input_count`]."""
    return scales.repeat(group_size, axis=1)[:, :input_count]


def split_groups(matrix: NDArray, group_size: int) -> NDArray:
    """Reshape `matrix` to [outputs, groups, `group_size`], padding the last group with zeros."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % group_size)))
    return padded.reshape(len(matrix), -1, group_size)


def pack_codes(tensor: QuantizedTensor) -> NDArray[np.uint8]:
    """Return the codes in MatMulNBits' layout: [outputs, groups, bytes], unsigned.

    With 4 bits, the low nibble holds the first code of each pair.
    """
    zero_point = 2 ** (tensor.bits - 1)
    groups = split_groups(tensor.codes, tensor.group_size).view(np.uint8) + zero_point
    if tensor.bits < 8:
        groups = groups[..., ::2] | groups[..., 1::2] << 4
    return groups.astype(np.uint8)


def build_unpacking_table(bits: int) -> FloatArray:
    """Return the signed codes in each byte value, [256, codes per byte]: `pack_codes` inverted."""
    shifted = np.arange(256)[:, None] >> np.arange(0, 8, bits)
    return (shifted % 2**bits - 2 ** (bits - 1)).astype(np.float32)
