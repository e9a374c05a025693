import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.storage import open_packed_weights
from phoneprune_export.quantization import (
    GROUP_SIZE,
    QuantizedTensor,
    build_unpacking_table,
    pack_codes,
    quantize_group_wise,
    quantize_per_channel,
)
from phoneprune_runtime.inference.expansion import expand_weights
from phoneprune_runtime.inference.sessions import create_session

MATRICES = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=150),
    elements=st.floats(-8, 8, width=32),
)
EMPTY = np.zeros(0, np.float32)


@given(MATRICES)
def test_per_channel_codes_round_to_nearest_and_cannot_saturate_avx2(weight):
    tensor = quantize_per_channel(weight, bias=EMPTY)
    assert (np.abs(tensor.dequantize() - weight) <= 0.501 * tensor.scales).all()
    assert not tensor.codes[weight == 0].any()
    padded = np.pad(tensor.codes.astype(int), ((0, 0), (0, weight.shape[1] % 2)))
    assert 255 * np.abs(padded[:, ::2] + padded[:, 1::2]).max() <= np.iinfo(np.int16).max


@given(MATRICES)
def test_group_wise_codes_round_to_nearest_and_preserve_zeros(weight):
    dequantized = quantize_group_wise(weight, bias=EMPTY).dequantize()
    assert np.abs(dequantized - weight).max() <= np.abs(weight).max() / 250 + 1e-20
    assert not dequantized[weight == 0].any()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("density", [0, 0.5, 1])
def test_compressed_codes_round_trip_and_are_no_larger_than_mask_and_values(
    tmp_path, bits, density
):
    generator = np.random.default_rng(0)
    codes = generator.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (512, 384), np.int8)
    codes[generator.random(codes.shape) >= density] = 0
    tensor = QuantizedTensor(codes, scales=EMPTY, bias=EMPTY, bits=bits, group_size=GROUP_SIZE)
    with open_packed_weights(tmp_path / "weights.gz") as packed_file:
        graph = GraphBuilder(tmp_path / "graph.onnx", packed_file)
        graph.add_external_constant(np.ones(3, np.uint8))  # for a nonzero offset
        packed = graph.add_external_constant(pack_codes(tensor))
        table = graph.add_external_constant(build_unpacking_table(bits))
        unpacked = graph.add_node("Gather", table, graph.add_cast(packed, np.int32))
        unpacked = graph.add_node("Reshape", unpacked, codes.shape)
        graph.add_output(unpacked, "codes", list(codes.shape))
        graph.save()
    weights = expand_weights(tmp_path / "weights.gz", packed_file.expanded_size_bytes)
    (loaded_codes,) = create_session(tmp_path / "graph.onnx", 1, None, weights).run(None, {})
    np.testing.assert_array_equal(loaded_codes, codes)
    mask_and_value_bytes = codes.size * (1 + density * bits) / 8
    assert (tmp_path / "weights.gz").stat().st_size < 1.02 * mask_and_value_bytes
