"""The variable-rate embedding: exact lookup and rescoring around a low-rank shortlist."""

from dataclasses import replace

import numpy as np
import pytest

from phoneprune_export.graphs import shortlist
from phoneprune_export.quantization import compute_grid_scales
from phoneprune_export.targets import MOBILE, NATIVE, OPTIMUM, SHERPA, WEB
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION
from phoneprune_export.weight_names import (
    EMBEDDING,
    SHORTLIST_STATE_FACTOR,
    SHORTLIST_TAIL_BIAS,
    SHORTLIST_TOKEN_FACTOR,
)
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.inference.engine import Engine
from phoneprune_runtime.inference.sessions import onnxruntime
from tests.export.logits import (
    TEXT_TOKENS,
    assert_logprobs_close,
    compute_engine_logits,
    compute_torch_logits,
)
from tests.export.variable_rate import NO_BIAS, quantize_variable_rate


@pytest.fixture(scope="module")
def quantized(checkpoint):
    table = checkpoint.weights[EMBEDDING]
    input_scales = compute_grid_scales(np.random.default_rng(0).integers(-6, 7, table.shape[1]))
    embedding = quantize_variable_rate(table, NO_BIAS, input_scales)
    return replace(checkpoint, quantized_tensors={EMBEDDING: embedding})


def export_engine(checkpoint, directory, target=NATIVE):
    directory.mkdir(exist_ok=True)
    target.write_artifact(checkpoint, directory, NO_PADDING_COMPRESSION)
    return Engine(directory, thread_count=1)


def add_factors(checkpoint, rank):
    """Return `checkpoint` with a shortlist that reads only the first `rank` channels."""
    factor = np.eye(checkpoint.dimensions.model_width, dtype=np.float32)[:rank]
    factors = dict.fromkeys([SHORTLIST_TOKEN_FACTOR, SHORTLIST_STATE_FACTOR], factor)
    return replace(checkpoint, weights=checkpoint.weights | factors)


@pytest.mark.parametrize("target", [NATIVE, WEB, MOBILE], ids=lambda target: target.name)
def test_logits_match_the_dequantized_model(quantized, tmp_path, samples, target, monkeypatch):
    monkeypatch.setattr(shortlist, "_MAX_CHUNK_CODES", 20_000)
    engine = export_engine(quantized, tmp_path, target)
    logprobs = compute_engine_logits(engine, quantized, samples)
    assert engine.embedding is None
    assert_logprobs_close(logprobs, compute_torch_logits(quantized.dequantize(), samples), 0.1)
    is_suppressed, start = np.isneginf(logprobs), quantized.special_tokens.start
    assert not is_suppressed[0].any()
    assert np.flatnonzero(is_suppressed[3, :start]).tolist() == [32, 35, start - 1]
    assert is_suppressed[3:, start:].all()


@pytest.mark.parametrize("target", [SHERPA, OPTIMUM], ids=lambda target: target.name)
def test_third_party_decoders_load(quantized, tmp_path, target):
    target.write_artifact(add_factors(quantized, rank=8), tmp_path, NO_PADDING_COMPRESSION)
    (path,) = tmp_path.rglob("*decoder*.onnx")
    onnxruntime.InferenceSession(path.read_bytes())


def test_shortlisted_and_required_tokens_have_exact_logits(
    quantized, tmp_path, samples, monkeypatch
):
    """Log probabilities are compared up to the normalizer, which this poor shortlist changes."""
    monkeypatch.setattr(shortlist, "SHORTLIST_LENGTH", 10**6)
    exact = compute_engine_logits(export_engine(quantized, tmp_path / "all"), quantized, samples)
    monkeypatch.setattr(shortlist, "SHORTLIST_LENGTH", 32)
    engine = export_engine(add_factors(quantized, rank=2), tmp_path / "few")
    actual = compute_engine_logits(engine, quantized, samples)
    np.testing.assert_array_equal(np.isneginf(actual), np.isneginf(exact))
    special_tokens = quantized.special_tokens
    required_tokens = [*special_tokens.languages.values(), special_tokens.no_speech]
    assert np.ptp((actual[0] - exact[0])[required_tokens]) < 1e-5
    for actual_row, exact_row in zip(actual, exact, strict=True):
        is_allowed = np.isfinite(exact_row)
        differences = np.sort(actual_row[is_allowed] - exact_row[is_allowed])
        assert (differences[31:] - differences[:-31]).min() < 1e-5 < np.ptp(differences)


def test_tail_bias_raises_only_the_tokens_outside_the_shortlist(quantized, tmp_path, samples):
    unbiased = add_factors(quantized, rank=8)
    tail_bias = np.array([0.5], np.float32)
    biased = replace(unbiased, weights=unbiased.weights | {SHORTLIST_TAIL_BIAS: tail_bias})
    before, after = (
        compute_engine_logits(export_engine(checkpoint, tmp_path / name), quantized, samples)[0]
        for name, checkpoint in (("unbiased", unbiased), ("biased", biased))
    )
    increases = np.sort(after - before) - (after - before).min()
    np.testing.assert_allclose(increases[: shortlist.SHORTLIST_LENGTH], 0, atol=1e-4)
    np.testing.assert_allclose(increases[shortlist.SHORTLIST_LENGTH :], 0.5, atol=1e-4)


def test_sequences_of_a_batch_have_their_own_shortlists(quantized, tmp_path, samples):
    engine = export_engine(add_factors(quantized, rank=32), tmp_path)
    cross_cache = engine.encode([samples], full_window=False)
    sot_sequence = quantized.special_tokens.build_sot_sequence("en")
    sequences = [sot_sequence + TEXT_TOKENS[:3], sot_sequence + TEXT_TOKENS[-3:]]
    batch = DecoderState(engine, cross_cache, beam_size=2).run_step(sequences).logprobs
    for actual, sequence in zip(batch, sequences, strict=True):
        (expected,) = DecoderState(engine, cross_cache).run_step([sequence]).logprobs
        np.testing.assert_allclose(actual, expected, atol=0.03)
