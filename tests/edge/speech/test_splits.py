"""Calibration excludes test splits, and evaluation excludes training splits."""

import json
import logging

import pytest

from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import InputError
from tests.edge.speech.corpus_files import write_files


def read_stems(path, split):
    return "".join(sorted(clip.audio.stem for clip in read_corpora([path], split=split)))


def make_empty_files(*names):
    return dict.fromkeys(names, "")


def format_jsonl(*names):
    return "".join(json.dumps({"audio_filepath": name}) + "\n" for name in names)


def format_common_voice(*names):
    return "client_id\tpath\tsentence\n" + "".join(f"c\t{name}\tyes\n" for name in names)


FLAT_AUDIO = make_empty_files("a.wav", "b.wav", "c.wav")
COMMON_VOICE = make_empty_files("clips/a.mp3", "clips/b.mp3", "clips/c.mp3") | {
    "validated.tsv": format_common_voice("a.mp3", "b.mp3", "c.mp3"),
    "invalidated.tsv": format_common_voice("absent.mp3"),
    "dev.tsv": format_common_voice("b.mp3"),
    "test.tsv": format_common_voice("c.mp3"),
}
# In each layout `a` is for training, `b` for development and `c` for testing.
LAYOUTS = {
    "audiofolder": make_empty_files("train/a.wav", "validation/b.wav", "test/c.wav"),
    "nested": make_empty_files(
        "data/ko/Train/s/a.wav", "data/ko/Val/s/b.wav", "data/ko/Eval/s/c.wav"
    ),
    "librispeech": make_empty_files(
        "train-clean-100/1/a.flac", "dev-other/2/b.flac", "test-clean/3/c.flac"
    ),
    "timit": make_empty_files("TRAIN/DR1/F0/a.WAV", "DEV/DR1/F1/b.WAV", "TEST/DR1/F2/c.WAV"),
    "qualified": make_empty_files("ko_train/a.wav", "ko_dev/b.wav", "ko_test/c.wav"),
    "metadata per split": make_empty_files("train/a.wav", "dev/b.wav", "test/c.wav")
    | {
        "train/metadata.csv": "file_name\na.wav",
        "dev/metadata.csv": "file_name\nb.wav",
        "test/metadata.csv": "file_name\nc.wav",
    },
    "root metadata": make_empty_files("data/train/a.wav", "data/valid/b.wav", "data/test/c.wav")
    | {"metadata.csv": "file_name\ndata/train/a.wav\ndata\\valid\\b.wav\n./data/test/c.wav"},
    "column": FLAT_AUDIO | {"metadata.csv": "audio,Split\na.wav,train\nb.wav,dev\nc.wav,TEST "},
    "tables": FLAT_AUDIO
    | {
        "train.jsonl": format_jsonl("a.wav", "c.wav"),
        "dev.jsonl": format_jsonl("b.wav"),
        "test.jsonl": format_jsonl("c.wav"),
    },
    "nemo": FLAT_AUDIO
    | {
        "train_manifest.json": format_jsonl("a.wav"),
        "val_manifest.json": format_jsonl("b.wav"),
        "test_manifest.json": format_jsonl("c.wav"),
        "test_results.json": '{\n"wer": 1}',
    },
    "common voice": COMMON_VOICE | {"train.tsv": format_common_voice("a.mp3")},
    "validated without train": COMMON_VOICE,
    "validated with empty train": COMMON_VOICE | {"train.tsv": format_common_voice()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_purpose_reads_its_split(tmp_path, caplog, layout):
    caplog.set_level(logging.INFO, "phoneprune_edge.speech")
    write_files(tmp_path, LAYOUTS[layout])
    assert read_stems(tmp_path, None) == "abc"
    assert not caplog.records
    assert read_stems(tmp_path, "train") == "a"
    assert "Excluded from calibration" in caplog.text
    caplog.clear()
    assert read_stems(tmp_path, "test") == "c"
    assert "(train split)" in caplog.text


@pytest.mark.parametrize(
    ("names", "train_stems", "test_stems"),
    [
        (["train/a.wav", "dev/b.wav"], "a", "b"),
        (["train/a.wav", "dev/b.wav", "test/notes.txt"], "a", "b"),
        (["dev-clean/b.wav", "test-clean/c.wav"], "b", "c"),
        (["dev-clean/b.wav"], "b", "b"),
        (["train/a.wav"], "a", "a"),
        (["a.wav", "ann/b.wav", "test/c.wav"], "ab", "c"),
        (["en/train/a.wav", "en/test/b.wav", "ko/train/c.wav", "ko/dev/d.wav"], "ac", "bd"),
        (["en/train/a.wav", "en/test/b.wav", "ko/train/c.wav"], "ac", "b"),
    ],
)
def test_a_missing_split_falls_back(tmp_path, names, train_stems, test_stems):
    write_files(tmp_path, make_empty_files(*names))
    assert read_stems(tmp_path, "train") == train_stems
    assert read_stems(tmp_path, "test") == test_stems


@pytest.mark.parametrize("has_manifest", [False, True])
def test_speakers_that_resemble_splits_are_kept(tmp_path, has_manifest):
    speakers = ["ann", "Dev", "val", "devon", "contest", "test_user", "test01", "train_driver"]
    names = [f"{speaker}/{index}.wav" for index, speaker in enumerate(speakers)]
    manifest = {"manifest.jsonl": format_jsonl(*names)} if has_manifest else {}
    write_files(tmp_path, make_empty_files(*names) | manifest)
    assert read_stems(tmp_path, "train") == read_stems(tmp_path, "test") == "01234567"


def test_an_explicitly_passed_split_is_always_used(tmp_path):
    write_files(tmp_path / "one", LAYOUTS["metadata per split"])
    write_files(tmp_path / "two", LAYOUTS["tables"])
    (tmp_path / "one/test/metadata.csv").write_text("file_name,split\nc.wav,test")
    assert read_stems(tmp_path / "one/train", "test") == "a"
    assert read_stems(tmp_path / "one/test", "train") == "c"
    assert read_stems(tmp_path / "two/test.jsonl", "train") == "c"
    (tmp_path / "manifest.jsonl").write_text(format_jsonl(str(tmp_path / "one/test/c.wav")))
    assert read_stems(tmp_path, "train") == "c"


def test_a_test_only_corpus_is_rejected_for_calibration(tmp_path):
    write_files(tmp_path, make_empty_files("test-clean/c.wav"))
    with pytest.raises(InputError, match=r"only test splits .*test-clean.*pass that directory"):
        read_corpora([tmp_path])


def test_an_unused_split_may_lack_its_audio(tmp_path):
    write_files(tmp_path, LAYOUTS["nemo"])
    (tmp_path / "c.wav").unlink()
    assert read_stems(tmp_path, "train") == "a"


def test_a_split_directory_is_not_a_speaker(tmp_path):
    write_files(tmp_path, make_empty_files("train/a.wav", "train/ann/b.wav", "test/c.wav"))
    assert [clip.speaker for clip in read_corpora([tmp_path])] == [None, "ann"]
