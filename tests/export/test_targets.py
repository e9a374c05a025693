"""Each target's graphs, called as its host calls them, against the torch model."""

import json
import logging
import sys
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from phoneprune_edge.compression.vocabulary import trim_vocabulary
from phoneprune_edge.model.loading import load_model
from phoneprune_export.graphs import builder
from phoneprune_export.targets import (
    MOBILE,
    NATIVE,
    OPTIMUM,
    SHERPA,
    TARGETS,
    WEB,
    native,
    optimum,
    sherpa,
)
from phoneprune_export.targets.token_density import read_densities
from phoneprune_export.targets.transformers_files import build_transformers_files
from phoneprune_export.transforms.smoothquant import apply_smoothquant
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.artifact.manifest import RUNTIME_TARGETS
from phoneprune_runtime.inference.decoder_state import DecoderState
from phoneprune_runtime.inference.engine import Engine
from phoneprune_runtime.inference.sessions import onnxruntime
from tests.export.logits import (
    TEXT_TOKENS,
    assert_logprobs_close,
    compute_engine_logits,
    compute_torch_logits,
    list_decoder_steps,
)


@pytest.fixture(params=["dense", "masked", "no heads in decoder layer 0"])
def checkpoint_variant(request, checkpoint, masked_checkpoint):
    if request.param == "dense":
        return checkpoint
    if request.param == "masked":
        return masked_checkpoint
    weights, masks = dict(masked_checkpoint.weights), dict(masked_checkpoint.masks)
    for name in ("decoder.layers.0.attention.out.weight", "decoder.layers.0.cross.out.weight"):
        weights[name], masks[name] = np.zeros_like(weights[name]), np.zeros_like(masks[name])
    return replace(masked_checkpoint, weights=weights, masks=masks)


def compute_log_mel(*clips):
    extractor = transformers.WhisperFeatureExtractor()
    return extractor(list(clips), sampling_rate=16000, return_tensors="np").input_features


@pytest.mark.parametrize("padding_frames", [1, 1000])
def test_sherpa_graphs_match_torch_on_zero_padded_features(
    checkpoint_variant, padding_compression, samples, tmp_path, padding_frames
):
    sherpa.write_files(checkpoint_variant, tmp_path, padding_compression, "float")
    encoder = onnxruntime.InferenceSession(tmp_path / sherpa.ENCODER_FILE)
    decoder = onnxruntime.InferenceSession(tmp_path / sherpa.DECODER_FILE)
    mel = compute_log_mel(samples)[..., : len(samples) // 160 + 3]
    mel = np.pad(mel, [(0, 0), (0, 0), (0, padding_frames)])
    encoder_outputs = encoder.run(None, {"mel": mel})
    kv_caches = [np.zeros((2, 1, 40, 32), np.float32)] * 2
    input_names = [decoder_input.name for decoder_input in decoder.get_inputs()]
    step_logits, offset = [], 0
    for tokens in list_decoder_steps(checkpoint_variant):
        values = [np.array([tokens]), *kv_caches, *encoder_outputs, np.array([offset])]
        inputs = dict(zip(input_names, values, strict=True))  # the host binds by position
        logits, *kv_caches, attention = decoder.run(None, inputs)
        step_logits.append(logits[0, -1])
        offset += len(tokens)
    expected = compute_torch_logits(checkpoint_variant, samples, padding_compression)[3:]
    assert_logprobs_close(np.array(step_logits), expected, 2e-3)

    head_count = int(encoder.get_modelmeta().custom_metadata_map["n_alignment_heads"])
    positions, _ = padding_compression.select_frames(len(samples))
    assert attention.shape == (1, head_count, 1, len(positions))
    entries = map(bytes.split, (tmp_path / sherpa.TOKENS_FILE).read_bytes().splitlines())
    pieces = {int(token): b64decode(piece) for piece, token in entries}
    assert pieces == {token: bytes([token]) for token in range(256)}


@pytest.mark.parametrize(
    "empty_cache_shape", [(2, 2, 0, 16), (2, 0, 0, 0)], ids=["optimum", "transformers.js"]
)
def test_optimum_graphs_match_torch_on_a_batch_with_either_initial_cache(
    checkpoint_variant, padding_compression, samples, tmp_path, empty_cache_shape
):
    optimum.write_files(checkpoint_variant, tmp_path, padding_compression, "float")
    decoder, encoder = map(onnxruntime.InferenceSession, sorted(tmp_path.glob("onnx/*")))
    clips = samples[:84_000], np.pad(samples[:20_000], (0, 64_000))
    (encoder_output,) = encoder.run(None, {"input_features": compute_log_mel(*clips)})
    inputs = {"encoder_hidden_states": encoder_output}
    for decoder_input in decoder.get_inputs():
        if "past" in decoder_input.name:
            inputs[decoder_input.name] = np.zeros(empty_cache_shape, np.float32)
    output_names = [output.name for output in decoder.get_outputs()]
    step_logits = []
    for step, tokens in enumerate(list_decoder_steps(checkpoint_variant)):
        inputs["input_ids"] = np.array([tokens, tokens])
        inputs["use_cache_branch"] = np.array([step > 0])
        outputs = dict(zip(output_names, decoder.run(None, inputs), strict=True))
        for name, value in outputs.items():
            if "present" in name:
                inputs[name.replace("present", "past_key_values")] = value
        step_logits.append(outputs["logits"])
    for logits, clip in zip(np.concatenate(step_logits, axis=1), clips, strict=True):
        expected = compute_torch_logits(checkpoint_variant, clip, padding_compression)
        assert_logprobs_close(logits, expected, 2e-3)
    assert np.isfinite(step_logits[-1][0, 0, checkpoint_variant.special_tokens.first_timestamp])


@pytest.mark.parametrize("target", [WEB, MOBILE], ids=lambda target: target.name)
def test_the_runtime_runs_the_other_native_interface_targets(
    masked_checkpoint, padding_compression, activation_ranges, samples, tmp_path, target
):
    checkpoint = replace(masked_checkpoint, token_merging_fraction=0.35)
    smoothed, _ = apply_smoothquant(checkpoint, activation_ranges)
    target.write_artifact(smoothed, tmp_path, padding_compression)
    engine = Transcriber(tmp_path).engine
    expected = compute_torch_logits(checkpoint, samples, padding_compression)
    assert_logprobs_close(compute_engine_logits(engine, checkpoint, samples), expected, 0.1)
    assert engine.embedding is None


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_target_capabilities_agree_with_the_manifest_and_the_runtime(
    checkpoint, padding_compression, tmp_path, target
):
    checkpoint = replace(checkpoint, token_merging_fraction=0.35)
    manifest = target.write_files(
        checkpoint, tmp_path, padding_compression, target.decoder_precision
    )
    assert target.applies_token_merging == (manifest.token_merging_fraction > 0)
    assert target.has_native_interface == (target.name in RUNTIME_TARGETS)


def test_a_mobile_artifact_lists_its_operators_and_no_local_path(
    checkpoint, padding_compression, tmp_path
):
    MOBILE.write_artifact(checkpoint, tmp_path, padding_compression)
    assert {path.suffix for path in tmp_path.iterdir()} == {".ort", ".config", ".bin", ".json"}
    lines = (tmp_path / "required_operators.config").read_text().splitlines()
    assert {line.split(";")[0] for line in lines} == {"ai.onnx", "com.microsoft"}
    assert "MatMulNBits" in lines[-1]
    assert not any(bytes(tmp_path) in path.read_bytes() for path in tmp_path.iterdir())


def test_a_mobile_export_leaves_logging_unchanged(
    checkpoint, padding_compression, tmp_path, monkeypatch
):
    # ONNX Runtime's tools configure logging on import, if the root logger has no handler.
    for name in list(sys.modules):
        if name.startswith("onnxruntime.tools.ort_format_model"):
            monkeypatch.delitem(sys.modules, name)
    tool_logger = logging.getLogger("ort_format_model.utils")
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        MOBILE.write_artifact(checkpoint, tmp_path, padding_compression)
        assert logging.root.handlers == []
    assert (tool_logger.level, tool_logger.filters) == (logging.NOTSET, [])


@pytest.mark.parametrize("target", [SHERPA, OPTIMUM], ids=lambda target: target.name)
def test_the_runtime_rejects_an_artifact_for_another_host(
    checkpoint, padding_compression, tmp_path, target
):
    target.write_artifact(checkpoint, tmp_path, padding_compression)
    with pytest.raises(InputError, match=f"is for {target.name}"):
        Transcriber(tmp_path)


@pytest.mark.network
def test_a_trimmed_tokenizer_loads_in_transformers(tmp_path):
    source = load_model("openai/whisper-tiny")
    kept_tokens = np.r_[:9000, source.special_tokens.end : source.dimensions.vocabulary_size]
    trimmed = trim_vocabulary(source, kept_tokens)
    for name, content in build_transformers_files(trimmed).items():
        (tmp_path / name).write_text(json.dumps(content))
    tokenizer = transformers.WhisperTokenizer.from_pretrained(tmp_path)
    text = " Siobhán's 닭 costs 12 yen, ですよね?"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert tokens == trimmed.vocabulary.encode(text)
    sot_sequence = trimmed.special_tokens.build_sot_sequence("ko")
    assert tokenizer.decode(sot_sequence + tokens, skip_special_tokens=True) == text
    assert tokenizer.convert_tokens_to_ids("<|0.00|>") == trimmed.special_tokens.first_timestamp
    assert len(tokenizer) == trimmed.dimensions.vocabulary_size


def test_external_data_offsets_may_exceed_32_bits(
    checkpoint, padding_compression, samples, tmp_path
):
    def compute_logits(directory):
        engine = Engine(directory, 1)
        return DecoderState(engine, engine.encode([samples], False)).run_step([TEXT_TOKENS])[0]

    reference_directory = tmp_path / "reference"
    reference_directory.mkdir()
    NATIVE.write_artifact(checkpoint, reference_directory, padding_compression)
    with (tmp_path / "weights.bin").open("wb") as weights_file:
        weights_file.seek(2**32)  # a sparse file, so this takes no disk space
        native.write_graphs(
            checkpoint, tmp_path, padding_compression, NATIVE.decoder_precision, weights_file
        )
    np.testing.assert_array_equal(compute_logits(tmp_path), compute_logits(reference_directory))


def test_a_self_contained_graph_over_the_size_limit_is_rejected(
    checkpoint, padding_compression, tmp_path, monkeypatch
):
    monkeypatch.setattr(builder, "_MAX_GRAPH_BYTES", 1000)
    with pytest.raises(InputError, match="no graph over 2 GB"):
        SHERPA.write_artifact(checkpoint, tmp_path, padding_compression)


def test_sherpa_language_support_depends_on_token_density_not_script():
    assert set(read_densities()) == set(LANGUAGES)
    assert {"mn", "kk", "sr", "yo", "ko", "ja", "zh", "hi"} <= set(SHERPA.unsupported_languages)
    SHERPA.validate_languages(["en", "German", "ru", "ar", "auto"])
    with pytest.raises(InputError, match="cannot serve kk"):
        SHERPA.validate_languages(["Kazakh"])
