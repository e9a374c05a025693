"""Loading the kinds of checkpoint that fine-tuning produces."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

from phoneprune_edge import export_artifact
from phoneprune_edge.common.hub import preserve_progress_bar_settings
from phoneprune_edge.model.loading import load_model, read_source_languages
from phoneprune_edge.model.whisper import Whisper
from phoneprune_export.checkpoint_storage import save_checkpoint
from phoneprune_runtime import InputError, Transcriber
from tests.edge.model.fine_tunes import load_network, update_json, write_lora_adapter
from tests.tiny_models import copy_directory, write_tiny_checkpoint


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_shards_load_as_float32(tiny_checkpoint, checkpoint, tmp_path, dtype):
    directory = copy_directory(tiny_checkpoint, tmp_path)
    (directory / "model.safetensors").unlink()
    load_network(tiny_checkpoint, dtype=dtype).save_pretrained(directory, max_shard_size="100KB")
    assert len(list(directory.glob("model-*.safetensors"))) > 1
    for name, weight in load_model(str(directory)).weights.items():
        assert weight.dtype == np.float32
        np.testing.assert_allclose(weight, checkpoint.weights[name], rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True, "lora_alpha": 5}, {"added_tokens": ["Zoë"]}],
    ids=["LoRA", "DoRA", "added token"],
)
@torch.no_grad()
def test_an_adapter_is_merged_into_its_base_model(
    tiny_checkpoint, checkpoint, samples, tmp_path, options
):
    peft_model = write_lora_adapter(tiny_checkpoint, tmp_path, **options)
    merged = load_model(str(tmp_path))
    tokens = [*checkpoint.special_tokens.build_sot_sequence("en"), 65, 66]
    mel = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt")
    expected = peft_model(
        input_features=mel.input_features, decoder_input_ids=torch.tensor([tokens])
    ).logits[0]
    np.testing.assert_allclose(Whisper(merged).compute_logits(samples, tokens), expected, atol=1e-4)
    base_logits = Whisper(checkpoint).compute_logits(samples, tokens)
    assert (base_logits[:, :256] - expected[:, :256]).abs().max() > 0.01
    last_token = expected.shape[1] - 1
    assert merged.vocabulary.text([last_token]) == "".join(options.get("added_tokens", []))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"base_model_name_or_path": "/missing"}, "adapter for /missing.*base_model_name_or_path"),
        ({"target_modules": ["v_proj"]}, "missing adapter keys"),
    ],
)
def test_an_invalid_adapter_config_is_rejected(tiny_checkpoint, tmp_path, fields, message):
    write_lora_adapter(tiny_checkpoint, tmp_path)
    update_json(tmp_path / "adapter_config.json", **fields)
    with pytest.raises(InputError, match=message):
        load_model(str(tmp_path))


def test_a_pickled_adapter_is_rejected(tiny_checkpoint, tmp_path):
    write_lora_adapter(tiny_checkpoint, tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match=r"no adapter_model\.safetensors.*pickled"):
        load_model(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mel_bin_count", "added_token", "last_token_text"),
    [(128, "<|yue|>", ""), (80, "Zoë", "Zoë")],
    ids=["large-v3", "one added token"],
)
def test_the_model_variant_is_not_inferred_from_the_vocabulary_size(
    tmp_path, samples, mel_bin_count, added_token, last_token_text
):
    directory = write_tiny_checkpoint(
        tmp_path / "model",
        text_tokens=50354,
        added=[added_token],
        num_mel_bins=mel_bin_count,
        decoder_layers=1,
    )
    report = export_artifact(str(directory), tmp_path / "out")
    transcriber = Transcriber(tmp_path / "out")
    assert transcriber.engine.vocabulary_size == 51866
    assert report.logit_error < 1e-4
    assert ("yue" in report.languages) == (added_token == "<|yue|>")
    assert transcriber.vocabulary.text([51865, 51865]) == last_token_text * 2
    assert transcriber.transcribe(samples, "ko").language == "ko"


def test_generation_config_fallbacks_are_logged(tiny_checkpoint, tmp_path, caplog):
    caplog.set_level(logging.INFO, "phoneprune_edge")
    directory = copy_directory(tiny_checkpoint, tmp_path)
    config_path = directory / "generation_config.json"
    update_json(config_path, alignment_heads=[[0, 1], [7, 0]])  # distillation removed layer 7
    assert load_model(str(directory)).resolve_alignment_heads() == [[0, 1]]
    assert "heads" not in caplog.text
    update_json(config_path, alignment_heads=None)
    assert load_model(str(directory)).resolve_alignment_heads() == [[1, 0], [1, 1]]
    assert "the later half of the heads" in caplog.text
    config_path.unlink()
    load_model(str(directory))
    assert "using the suppressed tokens of config.json" in caplog.text


@pytest.mark.parametrize("has_progress_bars", [False, True])
def test_loading_restores_verbosity_and_progress_bars(
    tiny_checkpoint, monkeypatch, caplog, has_progress_bars
):
    caplog.set_level(logging.INFO, "transformers")
    monkeypatch.setattr(transformers.logging, "_tqdm_active", has_progress_bars)
    with preserve_progress_bar_settings():
        disable_progress_bars("application")
        load_model(str(tiny_checkpoint))
        assert are_progress_bars_disabled("application")
        assert not are_progress_bars_disabled()
    assert transformers.logging.get_verbosity() == logging.INFO
    assert transformers.logging.is_progress_bar_enabled() == has_progress_bars


def test_source_languages_need_no_weights(tiny_checkpoint, checkpoint, tmp_path):
    directory = copy_directory(tiny_checkpoint, tmp_path)
    (directory / "model.safetensors").unlink()
    assert read_source_languages(str(directory)) == checkpoint.languages


@pytest.mark.parametrize("content", [b'{"step": 5, "format": "pt"}', b"[]", b"\x80\x02", b"", None])
def test_a_third_party_checkpoint_json_is_ignored(tiny_checkpoint, checkpoint, tmp_path, content):
    directory = copy_directory(tiny_checkpoint, tmp_path)
    if content is None:
        (directory / "checkpoint.json").mkdir()
    else:
        (directory / "checkpoint.json").write_bytes(content)
    assert read_source_languages(str(directory)) == checkpoint.languages
    assert load_model(str(directory)).weights.keys() == checkpoint.weights.keys()


@pytest.mark.parametrize("size_bytes", [0, 300])
def test_a_pruned_checkpoint_with_a_truncated_header_is_damaged(checkpoint, tmp_path, size_bytes):
    save_checkpoint(checkpoint, tmp_path)
    header_path = tmp_path / "checkpoint.json"
    header_path.write_bytes(header_path.read_bytes()[:size_bytes])
    with pytest.raises(InputError, match="is damaged"):
        load_model(str(tmp_path))


def test_a_pruned_checkpoint_without_its_masks_is_damaged(checkpoint, tmp_path):
    save_checkpoint(checkpoint, tmp_path)
    (tmp_path / "masks.safetensors").unlink()
    with pytest.raises(InputError, match=r"is damaged \(masks\.safetensors is missing"):
        load_model(str(tmp_path))


def test_special_tokens_are_found_by_name(tmp_path):
    checkpoint = load_model(
        str(write_tiny_checkpoint(tmp_path, timestamps=False, added=["Zoë", " 닭"]))
    )
    size = checkpoint.dimensions.vocabulary_size
    assert checkpoint.special_tokens.first_timestamp is None
    assert checkpoint.languages == ["en", "ko", "ja"]
    assert checkpoint.vocabulary.text([size - 2, size - 1]) == "Zoë 닭"


def test_a_checkpoint_without_a_generation_config_still_suppresses(
    tiny_checkpoint, tmp_path, checkpoint
):
    directory = copy_directory(tiny_checkpoint, tmp_path)
    (directory / "generation_config.json").unlink()
    loaded = load_model(str(directory))
    assert loaded.begin_suppress_tokens == checkpoint.begin_suppress_tokens == [32, 256]
    np.testing.assert_array_equal(loaded.weights["embedding"], checkpoint.weights["embedding"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", json.dumps({"model_type": "bert"}), "not a Whisper checkpoint.*'bert'"),
        ("config.json", "{", "cannot be loaded"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", None, "no tokenizer.json.*copy"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", "truncated", "cannot be loaded"),
    ],
)
def test_an_invalid_checkpoint_is_rejected_with_its_cause(
    tiny_checkpoint, tmp_path, name, content, cause
):
    path = copy_directory(tiny_checkpoint, tmp_path) / name
    path.unlink()
    if content is not None:
        path.write_text(content)
    with pytest.raises(InputError, match=cause):
        load_model(str(path.parent))
