import json
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner

from benchmarks import accuracy
from benchmarks.results import read_results
from benchmarks.transcripts import TranscriptStore
from phoneprune_edge.speech.clips import Clip
from tests.tiny_models import write_tiny_corpus


def write_clips(directory, count):
    directory.mkdir()
    clips = [Clip(directory / f"{index}.wav", "en", "a b c d") for index in range(count)]
    for clip in clips:
        clip.audio.write_text(clip.audio.name)
    return clips


def test_transcripts_are_found_by_content_language_and_span(tmp_path):
    clips = write_clips(tmp_path / "original", 2)
    store = TranscriptStore(tmp_path / "store")
    store.add_texts("en", clips[:1], ["first"])
    store.add_texts("en", clips[1:], ["second"])
    copies = write_clips(tmp_path / "copy", 3)
    assert store.read_texts("en", copies[:2]) == ["first", "second"]
    unseen_clips = [copies[2], replace(clips[0], language="ko"), replace(clips[0], offset=1)]
    assert store.list_missing_clips("en", [*clips, *unseen_clips]) == unseen_clips


@pytest.mark.parametrize(
    ("baseline_text", "expected_mean"), [("a b x x", "1.750 (1.750 to 1.750)"), ("a b c d", "-")]
)
def test_mean_ratio_weights_sets_equally(tmp_path, baseline_text, expected_mean):
    clips = write_clips(tmp_path / "clips", 5)
    clips_by_set = {"large": clips[:4], "small": clips[4:]}
    store, baseline_store = TranscriptStore(tmp_path / "a"), TranscriptStore(tmp_path / "b")
    store.add_texts("large", clips[:4], ["a b c x"] * 4)
    baseline_store.add_texts("large", clips[:4], [baseline_text] * 4)
    store.add_texts("small", clips[4:], ["a x x x"])
    baseline_store.add_texts("small", clips[4:], ["a b c x"])
    table = accuracy.format_comparison("ours", store, "float", baseline_store, clips_by_set)
    assert table.splitlines()[-1].split(maxsplit=1) == ["mean", expected_mean]


@pytest.mark.slow
def test_stored_transcripts_are_reused_without_the_model(
    fixed_text_checkpoint, tiny_artifact, tmp_path, monkeypatch
):
    model = shutil.copytree(fixed_text_checkpoint, tmp_path / "model")
    generation_config = {
        "is_multilingual": False,
        "decoder_start_token_id": 257,
        "eos_token_id": 256,
    }
    (model / "generation_config.json").write_text(json.dumps(generation_config))
    write_tiny_corpus(tmp_path / "en", clips=2, seconds=2)
    transcript_directory, results_path = tmp_path / "transcripts", tmp_path / "results.json"
    arguments = [tmp_path, tiny_artifact, "--set=en", "--plain", "--jobs=2"]
    arguments += ["--transcripts", transcript_directory, "--save", results_path]

    def run_accuracy(model, *flags):
        command = list(map(str, [model, *arguments, *flags]))
        return CliRunner().invoke(accuracy.main, command, catch_exceptions=False).stdout

    expected_output = run_accuracy(model)
    assert "en WER" in expected_output
    assert [result.clip_count for result in read_results([results_path])] == [2]

    monkeypatch.delattr(accuracy, "transcribe_in_host")
    monkeypatch.delattr("benchmarks.float_whisper.FloatWhisper")
    assert run_accuracy(shutil.copytree(model, tmp_path / "copy")) == expected_output
    (float_directory,) = transcript_directory.glob("float-*")
    assert run_accuracy("absent", "--float-key", float_directory.name) == expected_output
