"""The language and task in a fine-tune's configuration."""

import logging
from dataclasses import replace

import pytest
import torch

from phoneprune_edge import export_artifact
from phoneprune_edge.calibration.data import find_calibration_clips
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.languages import read_labelled_clips, select_languages
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.model.loading import load_model, read_default_languages, read_source_languages
from phoneprune_export.targets import sherpa
from phoneprune_export.targets.common import supports_translation
from phoneprune_export.targets.transformers_files import build_transformers_files
from phoneprune_runtime import InputError
from phoneprune_runtime.artifact.manifest import read_manifest
from tests.edge.model.fine_tunes import load_network, update_json, write_lora_adapter
from tests.tiny_models import copy_directory, write_manifest

EN, KO, JA, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 258, 259, 260, 261, 262, 265
FORCED_ENGLISH = [[1, EN], [2, TRANSCRIBE], [3, NO_TIMESTAMPS]]  # as in a stock config.json


def configure_model(tiny_checkpoint, parent, **fields):
    directory = copy_directory(tiny_checkpoint, parent)
    update_json(directory / "config.json", forced_decoder_ids=FORCED_ENGLISH)
    update_json(
        directory / "generation_config.json",
        _from_model_config=False,
        lang_to_id={"<|en|>": EN, "<|ko|>": KO, "<|ja|>": JA},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        return_timestamps=False,
        **fields,
    )
    return str(directory)


@pytest.mark.parametrize(
    ("fields", "languages", "task"),
    [
        ({"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]]}, [], TRANSCRIBE),
        ({"forced_decoder_ids": [[1, None], [2, TRANSLATE]]}, [], TRANSLATE),
        ({"forced_decoder_ids": [[1, KO], [2, TRANSLATE]]}, ["ko"], TRANSLATE),
        ({"forced_decoder_ids": None}, ["en"], TRANSCRIBE),
        ({"task": "transcribe"}, [], TRANSCRIBE),
        (
            {"language": "Korean", "forced_decoder_ids": [[1, JA], [2, TRANSLATE]]},
            ["ko"],
            TRANSCRIBE,
        ),
        ({"language": "<|ja|>", "task": "translate"}, ["ja"], TRANSLATE),
    ],
    ids=str,
)
def test_precedence_matches_transformers(tiny_checkpoint, tmp_path, fields, languages, task):
    model = configure_model(tiny_checkpoint, tmp_path, **fields)
    special_tokens = load_model(model).special_tokens
    assert (read_default_languages(model), special_tokens.transcribe) == (languages, task)
    network, detected_token = load_network(model), -1
    network.detect_language = lambda **_: torch.tensor([detected_token])
    configs = network.generation_config, network.config
    prompt = network._retrieve_init_tokens(None, 1, *configs, 3000, {})[0].tolist()
    language_token = special_tokens.languages[languages[0]] if languages else detected_token
    assert prompt[1:3] == [language_token, task]


@pytest.mark.network
@pytest.mark.parametrize("size", ["tiny", "base"])
def test_a_stock_checkpoint_keeps_all_its_languages(size):
    assert read_default_languages(f"openai/whisper-{size}") == []
    assert len(read_source_languages(f"openai/whisper-{size}")) == 99


def test_an_adapter_inherits_the_defaults_of_its_base_model(tiny_checkpoint, tmp_path):
    base_model = configure_model(tiny_checkpoint, tmp_path, language="ko")
    write_lora_adapter(base_model, tmp_path / "adapter")
    assert read_default_languages(str(tmp_path / "adapter")) == ["ko"]


def test_a_configured_language_is_only_the_default(tiny_checkpoint, clip, tmp_path, caplog):
    caplog.set_level(logging.INFO, "phoneprune_edge")
    model = configure_model(tiny_checkpoint, tmp_path, language="ko")
    source = SourceModel(model)
    baseline = BaselineModel(source, tmp_path)
    assert select_languages(source, ["auto"], []) == ["ko"]
    assert "the configuration of" in caplog.text
    assert select_languages(source, ["Japanese"], [clip]) == ["ja"]
    assert select_languages(source, [], [clip]) == ["en"]
    write_manifest(tmp_path, [{"audio": str(clip.audio)}])
    assert find_calibration_clips(baseline, [tmp_path], ["auto"]).clips[0].language == "ko"
    assert "Using ko for 1 clips" in caplog.text
    assert read_labelled_clips(baseline, [tmp_path], ["jpn"])[0].language == "ja"
    with pytest.raises(InputError, match="no calibration audio for language 'ko'"):
        find_calibration_clips(baseline, [], [])
    assert not baseline.directory.exists()  # no language had to be detected


@pytest.mark.slow
def test_a_translation_fine_tune_translates_in_every_host(tiny_checkpoint, tmp_path, caplog):
    caplog.set_level(logging.INFO, "phoneprune_edge")
    model = configure_model(tiny_checkpoint, tmp_path, language="ko", task="translate")
    export_artifact(model, tmp_path / "out", fold=False)
    assert "sets: translate" in caplog.text
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.languages, manifest.can_translate) == (["ko"], True)
    assert manifest.special_tokens.build_sot_sequence("ko")[1:3] == [KO, TRANSLATE]
    pruned = replace(load_model(model), languages=["ko"], pruning_metadata={"sparsity": 0.5})
    assert supports_translation(pruned)
    metadata, files = sherpa.build_metadata(pruned), build_transformers_files(pruned)
    assert metadata["transcribe"] == metadata["translate"] == str(TRANSLATE)
    assert metadata["sot_sequence"].endswith(f",{KO},{TRANSLATE}")
    generation = files["generation_config.json"]
    assert generation["task"] == "translate"
    assert set(generation["task_to_id"].values()) == {TRANSLATE}
    names = {token["id"]: token["content"] for token in files["tokenizer.json"]["added_tokens"]}
    assert names[TRANSLATE] == "<|translate|>"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"language": "klingon"}, "sets the language 'klingon'.*--language"),
        ({"task": "summarize"}, "generation_config.json.*task must be.*'summarize'"),
        ({"forced_decoder_ids": [1, 2]}, "forced_decoder_ids.*invalid"),
    ],
)
def test_an_invalid_default_is_rejected(tiny_checkpoint, tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read_default_languages(configure_model(tiny_checkpoint, tmp_path, **fields))
