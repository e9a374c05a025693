"""Parity of the native graphs with the torch model and with transformers."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import transformers

from phoneprune_edge.model.loading import load_model
from phoneprune_edge.model.probing import measure_activation_ranges
from phoneprune_edge.model.whisper import ModelInput, Whisper
from phoneprune_export.targets import NATIVE, native
from phoneprune_export.targets.native import write_float_artifact
from phoneprune_export.transforms.dead_units import remove_dead_units
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from phoneprune_export.transforms.smoothquant import apply_smoothquant
from phoneprune_runtime.artifact.manifest import read_manifest
from phoneprune_runtime.inference.engine import Engine, expand_attention
from tests.export.logits import (
    TEXT_TOKENS,
    assert_logprobs_close,
    compute_engine_logits,
    compute_torch_logits,
)
from tests.tiny_models import write_tiny_checkpoint


def compute_float_logits(checkpoint, directory, samples, compression=NO_PADDING_COMPRESSION):
    directory.mkdir(exist_ok=True)
    write_float_artifact(checkpoint, directory, compression)
    return compute_engine_logits(Engine(directory, thread_count=2), checkpoint, samples)


def compute_quantized_logits(checkpoint, directory, samples, compression, activation_ranges):
    directory.mkdir()
    smoothed, _ = apply_smoothquant(checkpoint, activation_ranges)
    NATIVE.write_artifact(smoothed, directory, compression)
    return compute_engine_logits(Engine(directory, thread_count=2), checkpoint, samples)


@pytest.mark.parametrize(
    "config", [{}, {"num_mel_bins": 128, "decoder_layers": 1}, {"tie_word_embeddings": False}]
)
def test_torch_model_and_graphs_match_transformers(tmp_path, samples, config):
    directory = write_tiny_checkpoint(tmp_path / "model", **config)
    checkpoint = load_model(str(directory))
    extractor = transformers.WhisperFeatureExtractor(config.get("num_mel_bins", 80))
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    tokens = torch.tensor([checkpoint.special_tokens.build_sot_sequence("en") + TEXT_TOKENS])
    network = transformers.WhisperForConditionalGeneration.from_pretrained(directory)
    expected = network(features, decoder_input_ids=tokens).logits[0].detach().numpy()

    assert_logprobs_close(compute_torch_logits(checkpoint, samples), expected, 1e-4)
    float_logits = compute_float_logits(checkpoint, tmp_path / "float", samples)
    assert_logprobs_close(float_logits, expected, 1e-4)
    ranges = measure_activation_ranges(Whisper(checkpoint), [samples])
    quantized_logits = compute_quantized_logits(
        checkpoint, tmp_path / "int8", samples, NO_PADDING_COMPRESSION, ranges
    )
    assert_logprobs_close(quantized_logits, expected, 0.08)


@pytest.fixture(scope="module")
def float_engines(checkpoint, padding_compression, tmp_path_factory):
    """Engines for the float graphs, by token merging fraction."""
    engines = {}
    for fraction in (0, 0.4):
        directory = tmp_path_factory.mktemp("float-artifact")
        merging_checkpoint = replace(checkpoint, token_merging_fraction=fraction)
        write_float_artifact(merging_checkpoint, directory, padding_compression)
        engines[fraction] = Engine(directory, thread_count=2)
    return engines


@pytest.mark.parametrize(
    "sample_count", [1, 5119, 5120, 100_001, 465_000, 478_100, 479_000, 480_000]
)
@pytest.mark.parametrize(
    ("full_window", "merging_fraction"), [(False, 0), (False, 0.4), (True, 0.4)]
)
def test_every_encoder_frame_matches_torch(
    checkpoint, padding_compression, float_engines, sample_count, full_window, merging_fraction
):
    noise = np.random.default_rng(0).uniform(-1, 1, sample_count)
    envelope = np.sin(np.arange(1, sample_count + 1) / 3000) ** 4
    samples = (noise * envelope).astype(np.float32)
    outputs = float_engines[merging_fraction].encode([samples], full_window)

    model = Whisper(replace(checkpoint, token_merging_fraction=merging_fraction))
    model_input = ModelInput(samples, [0], None if full_window else padding_compression)
    input_frames, _, context = model.embed([model_input])
    context = model.encode(input_frames, context)
    cross_attention = model.decoder["decoder.layers.0.cross"]
    expected = cross_attention.split_heads(cross_attention.value(context.encoder_output))[0]
    np.testing.assert_allclose(outputs["cross_values.0"][0], expected, atol=1e-3)
    np.testing.assert_allclose(outputs["key_bias"].ravel(), context.key_biases[0], atol=1e-6)

    frame_multiplicity = np.exp(outputs["key_bias"]).round().ravel()
    uncompressed_count = len(input_frames) - padding_compression.config.representative_count
    merged_pair_count = int(merging_fraction * uncompressed_count / 2)
    expected_count = 1500 if full_window else len(input_frames) - merged_pair_count
    assert frame_multiplicity.sum() == 1500
    assert len(frame_multiplicity) == expected_count


def test_attention_is_divided_among_the_positions_that_a_frame_represents():
    expanded = expand_attention(np.array([[0.5, 0.2, 0.3, 0]]), np.array([2, 1, 3, 0]))
    np.testing.assert_allclose(expanded, [[0.25, 0.25, 0.2, 0.1, 0.1, 0.1]])


def test_suppression_depends_on_the_preceding_token(checkpoint, tmp_path, samples):
    logprobs = compute_float_logits(checkpoint, tmp_path, samples)
    is_suppressed = np.isneginf(logprobs)
    start, end = checkpoint.special_tokens.start, checkpoint.special_tokens.end
    assert not is_suppressed[0].any()
    np.testing.assert_allclose(np.exp(logprobs).sum(axis=1), 1, 1e-4)
    assert np.flatnonzero(is_suppressed[3, :start]).tolist() == [32, 35, end]
    assert np.flatnonzero(is_suppressed[4, :start]).tolist() == [35]
    assert is_suppressed[3:, start:].all()


def test_smoothquant_preserves_logits_and_sparsity(masked_checkpoint, activation_ranges, samples):
    smoothed, _ = apply_smoothquant(masked_checkpoint, activation_ranges)
    expected = compute_torch_logits(masked_checkpoint, samples)
    assert_logprobs_close(compute_torch_logits(smoothed, samples), expected, 1e-4)
    for name, mask in masked_checkpoint.masks.items():
        np.testing.assert_array_equal(smoothed.weights[name] != 0, mask)


def test_dead_neurons_and_heads_are_removed_from_the_graphs(
    masked_checkpoint, padding_compression, tmp_path, samples
):
    weights = remove_dead_units(masked_checkpoint).weights
    assert weights["encoder.layers.0.feed.up.weight"].shape == (43, 32)
    assert weights["decoder.layers.1.feed.out.weight"].shape == (32, 45)
    assert weights["encoder.layers.1.attention.query.weight"].shape == (16, 32)
    actual = compute_float_logits(masked_checkpoint, tmp_path, samples, padding_compression)
    expected = compute_torch_logits(masked_checkpoint, samples, padding_compression)
    assert_logprobs_close(actual, expected, 1e-4)
    assert [shape[0] for shape in Engine(tmp_path, 1).kv_cache_shapes.values()] == [1, 1, 2, 2]


def test_dead_alignment_heads_are_kept_and_reindexed(
    masked_checkpoint, padding_compression, tmp_path
):
    """Both cross-attention heads of layer 1 are dead."""
    checkpoint = replace(masked_checkpoint, alignment_heads=[[0, 1], [1, 1]])
    write_float_artifact(checkpoint, tmp_path, padding_compression)
    assert read_manifest(tmp_path).alignment_heads == [[0, 1], [1, 0]]


def test_compressed_weights_give_identical_logits(
    masked_checkpoint, padding_compression, activation_ranges, tmp_path, samples, monkeypatch
):
    def compute_logits(directory):
        return compute_quantized_logits(
            masked_checkpoint, directory, samples, padding_compression, activation_ranges
        )

    logits = compute_logits(tmp_path / "compressed")
    monkeypatch.setattr(native, "_has_compressible_weights", lambda _: False)
    np.testing.assert_array_equal(logits, compute_logits(tmp_path / "uncompressed"))
    assert [path.name for path in tmp_path.glob("compressed/*weights*")] == ["weights.gz"]
    assert not list(tmp_path.glob("uncompressed/*.gz"))
    expected = compute_torch_logits(masked_checkpoint, samples, padding_compression)
    assert_logprobs_close(logits, expected, 0.08)


@pytest.mark.slow
def test_graphs_meet_the_constraints_of_mobile_runtimes(tiny_artifact):
    encoder = onnx.load(tiny_artifact / "encoder.onnx", load_external_data=False)
    decoder = onnx.load(tiny_artifact / "decoder.onnx", load_external_data=False)
    assert max(encoder.ir_version, decoder.ir_version) <= 9
    assert not any(node.op_type == "ConvInteger" for node in encoder.graph.node)
    assert not any("cross" in output.name for output in decoder.graph.output)


@pytest.mark.slow
def test_a_tied_embedding_is_stored_once(base_artifact):
    weights = load_model("openai/whisper-base").weights
    parameter_count = sum(weight.size for weight in weights.values())
    stored_bytes = (base_artifact / "weights.bin").stat().st_size
    assert stored_bytes < parameter_count + weights["embedding"].size / 4
