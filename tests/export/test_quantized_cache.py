"""The int8 cross-attention cache: which artifacts have it, and that it computes the same."""

import numpy as np
import pytest

from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.quantized_cache import (
    multiply_by_keys,
    multiply_by_values,
    quantize_keys_and_values,
)
from phoneprune_export.targets import MOBILE, NATIVE, WEB
from phoneprune_runtime.inference import engine as engine_module
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.inference.engine import Engine
from phoneprune_runtime.inference.sessions import create_session
from tests.export.logits import TEXT_TOKENS
from tests.export.variable_rate import make_variable_rate

HEAD_COUNT, HEAD_SIZE = 3, 16


@pytest.fixture(scope="module")
def directory(checkpoint, padding_compression, tmp_path_factory):
    directory = tmp_path_factory.mktemp("artifact")
    NATIVE.write_artifact(make_variable_rate(checkpoint), directory, padding_compression)
    return directory


def compute_softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("query_count", [1, 5])
@pytest.mark.parametrize("frame_count", [1, 67, 1500])
def test_attention_matches_float_for_any_channel_range(tmp_path, query_count, frame_count):
    """The channels have large means and very different ranges, and one head's queries are zero."""
    generator = np.random.default_rng(0)
    ranges = np.logspace(-2, 2, HEAD_SIZE, dtype=np.float32)
    keys, values = generator.normal(10, 1, (2, 1, HEAD_COUNT, frame_count, HEAD_SIZE)) * ranges
    queries = generator.normal(0, 0.4, (1, HEAD_COUNT, query_count, HEAD_SIZE)) / ranges
    queries[:, 0] = 0
    graph = GraphBuilder(tmp_path / "graph.onnx")
    inputs = {"queries": queries, "keys": keys.swapaxes(2, 3), "values": values.swapaxes(2, 3)}
    for name, array in inputs.items():
        graph.add_input(name, np.float32, list(array.shape))
    key_codes, value_codes, quantization = quantize_keys_and_values(graph, "keys", "values")
    weights = graph.add_node("Softmax", multiply_by_keys(graph, "queries", key_codes, quantization))
    value_codes = graph.add_node("Transpose", value_codes, perm=[0, 1, 3, 2])
    attended = multiply_by_values(graph, weights, value_codes, quantization)
    graph.add_output(attended, "attended", list(queries.shape))
    graph.save()
    (actual,) = create_session(tmp_path / "graph.onnx", 1).run(
        None, {name: np.ascontiguousarray(array, np.float32) for name, array in inputs.items()}
    )
    expected = compute_softmax(queries @ keys.swapaxes(2, 3)) @ values
    np.testing.assert_allclose(actual / ranges, expected / ranges, atol=0.06)


@pytest.mark.parametrize(
    ("target", "is_compressed", "expected_type"),
    [
        (NATIVE, True, np.int8),
        (MOBILE, True, np.int8),
        (WEB, True, np.float32),
        (NATIVE, False, np.float32),
    ],
)
def test_only_a_compressed_group_wise_decoder_has_an_int8_cache(
    checkpoint, padding_compression, samples, tmp_path, target, is_compressed, expected_type
):
    if is_compressed:
        checkpoint = make_variable_rate(checkpoint)
    target.write_artifact(checkpoint, tmp_path, padding_compression)
    cross_cache = Engine(tmp_path, thread_count=1).encode([samples], full_window=False)
    assert cross_cache["cross_keys.0"].dtype == cross_cache["cross_values.0"].dtype == expected_type


def test_padded_windows_of_a_batch_match_single_windows(checkpoint, directory, samples):
    engine, windows = Engine(directory, thread_count=1), [samples[:8000], samples]
    tokens = checkpoint.special_tokens.build_sot_sequence("en") + TEXT_TOKENS
    batch = DecoderState(engine, engine.encode(windows, False)).run_step([tokens, tokens])
    for logprobs, attention, window in zip(*batch, windows, strict=True):
        expected = DecoderState(engine, engine.encode([window], False)).run_step([tokens])
        frame_count = expected.attention.shape[-1]
        np.testing.assert_allclose(logprobs, expected.logprobs[0], atol=0.01)
        np.testing.assert_allclose(attention[:, :frame_count], expected.attention[0], atol=1e-4)
        assert not attention[:, frame_count:].any()


def test_only_the_first_pass_shrinks_the_encoder_arena(directory, samples, monkeypatch):
    shrunk_sessions, shrink_arena = [], engine_module.shrink_arena

    def record_shrinkage(session):
        shrunk_sessions.append(session)
        shrink_arena(session)

    monkeypatch.setattr(engine_module, "shrink_arena", record_shrinkage)
    engine = Engine(directory, thread_count=1)
    first, second = (engine.encode([samples], full_window=False) for _ in range(2))
    assert shrunk_sessions == [engine.encoder]
    np.testing.assert_equal(first, second)
