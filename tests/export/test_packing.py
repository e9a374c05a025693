"""Records, entropy coding and the expansion of variable-rate tensors."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.entropy_coding import add_codes
from phoneprune_export.graphs.storage import open_packed_weights
from phoneprune_export.graphs.variable_rate import expand_group_wise, expand_per_channel
from phoneprune_export.quantization import (
    QuantizedTensor,
    compute_grid_scales,
    pack_codes,
    regroup_scales,
)
from phoneprune_runtime.inference.expansion import expand_weights, iterate_tensors
from tests.export.variable_rate import NO_BIAS


def expand_record(directory, build):
    """Store the record of `build`. Return the bytes of its values, and the file's size."""
    path = directory / "weights.gz"
    with open_packed_weights(path) as packed_file:
        GraphBuilder(directory / "graph.onnx", packed_file).add_derived_constants(build)
    tensors = iterate_tensors(path, packed_file.expanded_size_bytes)
    return [bytes(data) for _, data in tensors], path.stat().st_size


def generate_codes(generator, shape, deviation):
    """Laplace-distributed codes whose deviation differs by row and by column."""
    row_factors, column_factors = (generator.lognormal(0, 0.35, length) for length in shape)
    values = generator.laplace(0, deviation / 2**0.5, shape) * row_factors[:, None] * column_factors
    return np.rint(values).clip(-127, 127).astype(np.int8)


def generate_tensor(generator, shape, bits):
    codes = generate_codes(generator, shape, 3).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    scales = compute_grid_scales(generator.integers(-70, -40, (shape[0], 1)))
    input_scales = compute_grid_scales(generator.integers(-8, 8, shape[1]))
    return QuantizedTensor(codes, scales, NO_BIAS, bits, shape[1], input_scales)


def compute_ideal_bytes(codes, class_count=12):
    """The entropy of `codes`, given their quantile of row RMS times column RMS."""
    squares = codes.astype(np.float32) ** 2
    variances = np.outer(squares.mean(axis=1), squares.mean(axis=0))
    total_bits = 0
    for members in np.array_split(codes.ravel()[variances.argsort(axis=None)], class_count):
        counts = np.unique(members, return_counts=True)[1]
        total_bits -= counts @ np.log2(counts / len(members))
    return total_bits / 8


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.sampled_from([1, 64, 301, 9000]), st.sampled_from([1, 7, 45, 128])),
    deviation=st.sampled_from([0, 0.2, 0.6, 2, 50]),
    outlier_count=st.sampled_from([0, 1, 200]),
    seed=st.integers(0, 100),
)
def test_codes_are_restored_exactly(tmp_path_factory, shape, deviation, outlier_count, seed):
    generator = np.random.default_rng(seed)
    codes = generate_codes(generator, shape, deviation)
    outliers = generator.choice([-128, -127, 9, 127], outlier_count)
    codes.flat[generator.integers(codes.size, size=outlier_count)] = outliers
    directory = tmp_path_factory.mktemp("record")
    (restored,), _ = expand_record(directory, lambda record: [add_codes(record, codes)])
    assert restored == codes.tobytes()


@pytest.mark.parametrize(
    ("deviation", "max_ratio"),
    [(0.45, 1.04), (0.7, 1.03), (1.5, 1.03), (5, 1.03)],
    ids=["1 bit", "1.5 bits", "2.5 bits", "4.2 bits"],
)
def test_codes_take_little_more_than_their_entropy(tmp_path, deviation, max_ratio):
    codes = generate_codes(np.random.default_rng(0), (2048, 512), deviation)
    _, size_bytes = expand_record(tmp_path, lambda record: [add_codes(record, codes)])
    assert size_bytes < max_ratio * compute_ideal_bytes(codes)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(64, 45), (192, 256), (64, 320)])
def test_group_wise_expansion_keeps_codes_and_scales_exact(tmp_path, shape, bits):
    tensor = generate_tensor(np.random.default_rng(0), shape, bits)
    (codes, scales), _ = expand_record(tmp_path, partial(expand_group_wise, tensor))
    assert codes == pack_codes(regroup_scales(tensor)).tobytes()
    assert scales == regroup_scales(tensor).scales.tobytes()


@pytest.mark.parametrize("row_counts", [[64], [64, 192, 128], [9000]])
def test_per_channel_expansion_rounds_to_nearest_and_cannot_saturate(tmp_path, row_counts):
    generator = np.random.default_rng(0)
    tensors = [generate_tensor(generator, (row_count, 130), 8) for row_count in row_counts]
    tensors[0].codes[0], tensors[0].codes[1, :2] = 0, 127
    (code_bytes, scale_bytes), _ = expand_record(tmp_path, partial(expand_per_channel, tensors))
    codes = np.frombuffer(code_bytes, np.int8).reshape(130, -1).T.astype(np.int32)
    scales = np.frombuffer(scale_bytes, np.float32)[:, None]
    expected = np.concatenate([tensor.dequantize() for tensor in tensors])
    assert (np.abs(codes * scales - expected) <= 0.501 * scales).all()
    pair_sums = np.abs(codes[:, ::2] + codes[:, 1::2]).max(axis=1)
    assert pair_sums.max() <= 128
    assert np.maximum(pair_sums, np.abs(codes).max(axis=1))[1:].min() >= 115


def test_a_record_may_return_a_constant_and_a_value_twice(tmp_path):
    def build_values(record):
        constant = record.add_constant(np.int8([1, 2]))
        negated = record.add_node("Neg", constant)
        return [constant, negated, negated]

    assert expand_record(tmp_path, build_values)[0] == [b"\1\2", b"\xff\xfe", b"\xff\xfe"]


def test_plain_constants_of_any_type_and_size_are_restored_at_aligned_offsets(tmp_path):
    generator = np.random.default_rng(0)
    arrays = [
        generator.uniform(0, 100, (3, length)).astype(dtype).T
        for dtype in (np.float32, np.float16, np.int64, np.int8, np.bool_)
        for length in (1, 101, 7001)
    ]
    with open_packed_weights(tmp_path / "weights.gz") as packed_file:
        graph = GraphBuilder(tmp_path / "graph.onnx", packed_file)
        for index, array in enumerate(arrays):
            graph.record_offset(graph.add_external_constant(array), str(index))
        graph.save()
    weights = expand_weights(tmp_path / "weights.gz", packed_file.expanded_size_bytes)
    for array, offset in zip(arrays, map(int, graph.metadata.values()), strict=True):
        assert offset % 64 == 0
        assert weights[offset : offset + array.nbytes] == array.tobytes()
