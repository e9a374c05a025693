"""Export of checkpoints with variable-rate and low-rank tensors, and of the compact tables."""

from dataclasses import replace

import numpy as np
import pytest
from transformers.models.whisper.modeling_whisper import sinusoids

from phoneprune_export.checkpoint_storage import load_checkpoint, save_checkpoint
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.storage import open_packed_weights
from phoneprune_export.graphs.tables import add_encoder_positions, add_rounded_matrix
from phoneprune_export.targets import MOBILE, NATIVE, OPTIMUM, SHERPA, WEB, native
from phoneprune_export.transforms.variable_rate import fold_input_scales, round_vectors
from phoneprune_runtime.artifact.manifest import read_manifest
from phoneprune_runtime.inference.engine import Engine
from phoneprune_runtime.inference.expansion import expand_weights
from phoneprune_runtime.inference.sessions import create_session, onnxruntime
from tests.export.logits import assert_logprobs_close, compute_engine_logits, compute_torch_logits
from tests.export.variable_rate import make_variable_rate

LOW_RANK_MATRICES = [
    "encoder.layers.0.attention.query",
    "encoder.layers.0.feed.up",
    "encoder.layers.1.feed.out",
    "encoder.layers.1.attention.out",
]


@pytest.fixture(scope="module")
def variable_rate_checkpoint(checkpoint):
    return make_variable_rate(checkpoint, LOW_RANK_MATRICES)


def evaluate_packed_constant(directory, add_constant):
    """Return the float value that `add_constant` adds to a packed graph, and its stored size."""
    path = directory / "weights.gz"
    with open_packed_weights(path) as packed_file:
        graph = GraphBuilder(directory / "graph.onnx", packed_file)
        graph.add_output(
            graph.add_node("Identity", add_constant(graph)), "value", ["rows", "columns"]
        )
        graph.save()
    weights = expand_weights(path, packed_file.expanded_size_bytes)
    (value,) = create_session(directory / "graph.onnx", 1, None, weights).run(None, {})
    return value, path.stat().st_size


@pytest.mark.parametrize("target", [NATIVE, WEB, MOBILE], ids=lambda target: target.name)
def test_graphs_match_the_dequantized_checkpoint(
    variable_rate_checkpoint, padding_compression, samples, tmp_path, target
):
    checkpoint = variable_rate_checkpoint
    target.write_artifact(checkpoint, tmp_path, padding_compression)
    actual = compute_engine_logits(Engine(tmp_path, 1), checkpoint, samples)
    expected = compute_torch_logits(checkpoint.dequantize(), samples, padding_compression)
    assert_logprobs_close(actual, expected, 0.1)
    with pytest.raises(AssertionError):  # the tolerance tells the codes from the float weights
        assert_logprobs_close(
            actual, compute_torch_logits(checkpoint, samples, padding_compression), 0.2
        )
    is_packed = read_manifest(tmp_path).expanded_size_bytes is not None
    assert is_packed == target.supports_compressed_weights == (tmp_path / "weights.gz").exists()
    assert not (tmp_path / "weights.bin").exists()


@pytest.mark.parametrize("target", [SHERPA, OPTIMUM], ids=lambda target: target.name)
def test_third_party_targets_get_self_contained_graphs(
    variable_rate_checkpoint, padding_compression, tmp_path, target
):
    target.write_artifact(variable_rate_checkpoint, tmp_path, padding_compression)
    encoder, decoder = tmp_path.rglob("*.onnx")
    for path in (encoder, decoder):
        onnxruntime.InferenceSession(path.read_bytes())


def test_packing_is_lossless_and_reproducible(
    variable_rate_checkpoint, padding_compression, samples, tmp_path, monkeypatch
):
    def compute_logits(name):
        (tmp_path / name).mkdir()
        NATIVE.write_artifact(variable_rate_checkpoint, tmp_path / name, padding_compression)
        return compute_engine_logits(Engine(tmp_path / name, 1), variable_rate_checkpoint, samples)

    logits = compute_logits("first")
    compute_logits("second")
    first, second = (path.read_bytes() for path in tmp_path.glob("*/weights.gz"))
    assert first == second
    monkeypatch.setattr(native, "_has_compressible_weights", lambda _: False)
    np.testing.assert_array_equal(logits, compute_logits("unpacked"))


def test_component_sizes_account_for_the_packed_file(
    variable_rate_checkpoint, padding_compression, tmp_path
):
    NATIVE.write_artifact(variable_rate_checkpoint, tmp_path, padding_compression)
    sizes = read_manifest(tmp_path).sizes_bytes
    stored_bytes = sum(sizes.values()) - sizes["tokenizer"]
    assert stored_bytes == pytest.approx((tmp_path / "weights.gz").stat().st_size, rel=0.03)


def test_folding_keeps_the_logits_and_leaves_only_the_scales_after_a_gelu(
    variable_rate_checkpoint, samples
):
    folded = fold_input_scales(variable_rate_checkpoint)
    expected = compute_torch_logits(variable_rate_checkpoint.dequantize(), samples)
    assert_logprobs_close(compute_torch_logits(folded.dequantize(), samples), expected, 1e-4)
    unfolded = {
        name.split(".", 3)[3]
        for name, tensor in folded.quantized_tensors.items()
        if name.startswith("decoder") and (tensor.input_scales != 1).any()
    }
    assert unfolded == {"feed.out", "cross.key", "cross.value"}  # the last two are per-channel


def test_folding_scales_the_float_weights_of_an_unquantized_producer(
    variable_rate_checkpoint, samples
):
    name = "decoder.layers.0.cross.out"
    tensors = {name: variable_rate_checkpoint.quantized_tensors[name]}
    checkpoint = replace(variable_rate_checkpoint, quantized_tensors=tensors)
    actual = compute_torch_logits(fold_input_scales(checkpoint).dequantize(), samples)
    assert_logprobs_close(actual, compute_torch_logits(checkpoint.dequantize(), samples), 1e-4)


def test_fused_decoder_projections_must_share_their_input_scales(variable_rate_checkpoint):
    name, tensors = "decoder.layers.0.attention.key", variable_rate_checkpoint.quantized_tensors
    tensors = tensors | {name: replace(tensors[name], input_scales=2 * tensors[name].input_scales)}
    with pytest.raises(ValueError, match=name):
        fold_input_scales(replace(variable_rate_checkpoint, quantized_tensors=tensors))


def test_rounded_vectors_have_the_precision_of_float16_at_any_magnitude(checkpoint):
    bias = np.array([0, 1e-20, -1 / 3, 7e4, 1e30], np.float32)
    rounded = round_vectors(replace(checkpoint, weights={"bias": bias})).weights["bias"]
    np.testing.assert_allclose(rounded, bias, rtol=2**-11)
    assert not (rounded.view(np.uint32) % 2**13).any()


def test_a_pruned_checkpoint_restores_variable_rate_tensors(variable_rate_checkpoint, tmp_path):
    save_checkpoint(variable_rate_checkpoint, tmp_path)
    restored = load_checkpoint(tmp_path).quantized_tensors
    assert restored.keys() == variable_rate_checkpoint.quantized_tensors.keys()
    for name, tensor in variable_rate_checkpoint.quantized_tensors.items():
        np.testing.assert_equal(vars(restored[name]), vars(tensor))


@pytest.mark.parametrize("width", [32, 1280])
@pytest.mark.parametrize("perturbation", [0, 0.02])
def test_only_standard_sinusoids_are_computed(tmp_path, width, perturbation):
    table = sinusoids(1500, width).numpy().astype(np.float16).astype(np.float32)
    table[700, 3] += perturbation

    def add_table(graph):
        codes, scale = add_encoder_positions(graph, table)
        return graph.add_node("Mul", graph.add_cast(codes, np.float32), scale)

    restored, size_bytes = evaluate_packed_constant(tmp_path, add_table)
    np.testing.assert_allclose(restored, table, atol=0.6 / 127)
    assert (size_bytes < 2000 + 4 * width) == (perturbation == 0)


def test_a_rounded_matrix_keeps_outliers_without_coarsening_other_columns(tmp_path):
    matrix = np.random.default_rng(0).standard_normal((448, 512), np.float32)
    matrix[0, 0], matrix[:, 1] = 100, 0
    restored, size_bytes = evaluate_packed_constant(
        tmp_path, lambda graph: add_rounded_matrix(graph, matrix, steps_per_rms=16)
    )
    np.testing.assert_allclose(restored[:, 0], matrix[:, 0], atol=0.45)
    np.testing.assert_allclose(restored[:, 1:], matrix[:, 1:], atol=0.6 / 16)
    assert size_bytes < 6.2 / 8 * matrix.size
