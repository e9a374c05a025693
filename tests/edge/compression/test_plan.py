"""Applying a compression plan, and exporting the result."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from phoneprune_edge.compression import quantization
from phoneprune_edge.compression.pipeline import compress_model
from phoneprune_edge.compression.plan import apply_plan
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.checkpoint_storage import load_checkpoint, save_checkpoint
from phoneprune_export.graphs import embedding
from phoneprune_export.targets import NATIVE
from phoneprune_export.targets.native import write_float_artifact
from phoneprune_export.weight_names import EMBEDDING
from phoneprune_runtime.artifact.manifest import read_manifest
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.inference.engine import Engine
from tests.edge.compression.plans import make_plan


def make_forced_tokens(checkpoint):
    return checkpoint.special_tokens.build_sot_sequence("en") + list(b"twelve bytes")


def compute_logprobs(checkpoint, samples, padding_compression):
    tokens = make_forced_tokens(checkpoint)
    return Whisper(checkpoint).compute_logits(samples, tokens, padding_compression).log_softmax(-1)


def export_engine(checkpoint, directory, padding_compression):
    directory.mkdir()
    NATIVE.write_artifact(checkpoint, directory, padding_compression)
    return Engine(directory, thread_count=1)


def test_an_identity_plan_changes_no_prediction(statistics, pruning_config, samples):
    compressed = apply_plan(statistics, pruning_config, make_plan(statistics))
    actual = compute_logprobs(compressed, samples, statistics.padding_compression)
    expected = compute_logprobs(statistics.checkpoint, samples, statistics.padding_compression)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("step", "embedding_bits"), [(0, 4), (3e-4, None)])
def test_graphs_omit_removed_units_and_compute_the_quantized_model(
    statistics, pruning_config, samples, tmp_path, monkeypatch, step, embedding_bits
):
    monkeypatch.setattr(quantization, "FREQUENT_TOKEN_COUNT", 120)  # part of the forced tokens
    monkeypatch.setattr(embedding, "_RESCORED_TOKEN_COUNT", 10**6)
    unit_counts = {
        "encoder.layers.0.feed": 20,
        "encoder.layers.1.attention": 0,
        "decoder.layers.0.attention": 0,
        "decoder.layers.0.cross": 0,
        "decoder.layers.1.cross": 1,
        "decoder.layers.1.feed": 0,
    }
    plan = make_plan(statistics, 4, step, unit_counts, embedding_bits)
    compressed, report = compress_model(statistics, pruning_config, plan)
    save_checkpoint(compressed, tmp_path)
    compressed, padding_compression = load_checkpoint(tmp_path), statistics.padding_compression
    tensors = compressed.quantized_tensors
    codes = [tensors[name].codes for name in statistics.matrix_names if name in tensors]
    assert len(codes) == (3 * 4 + 3 * 2 if step else 4 + 2 + 2)  # at step 0, the 4-bit matrices
    head_weights, neuron_weights = 5 * 4 * 16 * 32, (20 + 2 * 48) * 2 * 32
    zero_count = sum(int((matrix == 0).sum()) for matrix in codes)
    assert zero_count > 0
    kept_fraction = (head_weights + neuron_weights - zero_count) / 36864
    assert 1 - report.sparsity == pytest.approx(kept_fraction)

    engine = export_engine(compressed, tmp_path / "artifact", padding_compression)
    assert list(engine.kv_cache_shapes) == ["keys.1", "values.1"]
    cross_cache = engine.encode([samples], full_window=False)
    assert {name for name in cross_cache if "." in name} == {"cross_keys.1", "cross_values.1"}
    assert cross_cache["cross_keys.1"].shape[1] == 1

    decoder, tokens = DecoderState(engine, cross_cache), make_forced_tokens(compressed)
    prefill = torch.tensor(decoder.run_step([tokens[:-1]]).logprobs[0])
    last_step = torch.tensor(decoder.run_step([tokens[-1:]]).logprobs[0])

    def measure_error(checkpoint):
        expected = compute_logprobs(checkpoint, samples, padding_compression)
        return (torch.cat([prefill, last_step]) - expected)[:, 40:256].std(1).mean()

    assert measure_error(compressed.dequantize()) < 0.3 * measure_error(compressed)


def test_a_plan_sets_each_bit_width_and_fused_matrices_share_input_scales(
    statistics, pruning_config
):
    plan = make_plan(statistics, bits=4, step=1e-4, embedding_bits=None)
    tensors = apply_plan(statistics, pruning_config, plan).quantized_tensors
    assert {name: tensor.bits for name, tensor in tensors.items()} == plan.bits | {EMBEDDING: 8}
    assert all(tensor.is_variable_rate for tensor in tensors.values())
    query, key, value = (
        tensors[f"decoder.layers.0.attention.{n}"] for n in ("query", "key", "value")
    )
    np.testing.assert_equal([key.input_scales, value.input_scales], [query.input_scales] * 2)


def test_the_step_is_raised_until_the_minimum_sparsity_holds(statistics, pruning_config):
    plan = make_plan(statistics, step=3e-4)
    _, report = compress_model(statistics, pruning_config, plan)
    min_sparsity = report.sparsity + 0.05
    _, report = compress_model(statistics, pruning_config, replace(plan, min_sparsity=min_sparsity))
    assert min_sparsity <= report.sparsity < min_sparsity + 0.1


def test_low_rank_matrices_are_stored_and_counted_as_two_factors(
    statistics, pruning_config, tmp_path
):
    name = "encoder.layers.0.feed.up"
    plan = replace(make_plan(statistics), low_rank_fractions={name: 0.8})
    compressed, report = compress_model(statistics, pruning_config, plan)
    save_checkpoint(compressed, tmp_path)
    compressed = load_checkpoint(tmp_path)
    factor, basis = compressed.quantized_tensors[name], compressed.get_basis(name)
    assert (factor.codes.shape, basis.codes.shape) == ((48, 16), (16, 32))
    assert np.linalg.matrix_rank(compressed.dequantize().weights[f"{name}.weight"]) == 16
    block = next(block for block in report.blocks if name.startswith(block.name))
    factor_count = np.count_nonzero(factor.codes) + np.count_nonzero(basis.codes)
    assert block.kept_weights == factor_count + 32 * 48


def test_the_top_tokens_are_rescored_with_their_residual(
    statistics, pruning_config, samples, tmp_path, monkeypatch
):
    compressed = apply_plan(statistics, pruning_config, make_plan(statistics, embedding_bits=4))

    def compute_first_logprobs(directory):
        engine = export_engine(compressed, directory, statistics.padding_compression)
        decoder = DecoderState(engine, engine.encode([samples], full_window=False))
        return decoder.run_step([[compressed.special_tokens.start]]).logprobs.ravel()

    logprobs = compute_first_logprobs(tmp_path / "default")
    monkeypatch.setattr(embedding, "_RESCORED_TOKEN_COUNT", 10**6)
    errors = logprobs - compute_first_logprobs(tmp_path / "all-rescored")
    errors_by_rank = errors[np.argsort(-logprobs)]
    assert np.ptp(errors_by_rank[:8]) < 1e-5 < np.ptp(errors_by_rank[100:])


@pytest.mark.parametrize("head", [0, 1])
def test_an_alignment_head_is_kept_and_renumbered(statistics, pruning_config, tmp_path, head):
    source = replace(statistics.checkpoint, alignment_heads=[[0, head]])
    # The cache is that of the unmodified checkpoint, so an unused gamma selects a new entry.
    config = replace(pruning_config, gamma=0.1 + head / 10)
    plan = make_plan(statistics, unit_counts={"decoder.layers.0.cross": 1})
    compressed = apply_plan(replace(statistics, checkpoint=source), config, plan)
    assert compressed.get_source_unit_indices("decoder.layers.0.cross") == [head]
    write_float_artifact(compressed, tmp_path, statistics.padding_compression)
    assert read_manifest(tmp_path).alignment_heads == [[0, 0]]
