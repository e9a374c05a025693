"""JSON Lines manifests: encodings, row validation and language labels."""

import json

import pytest

from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import InputError
from tests.tiny_models import write_manifest

VALID_ENTRY = {"audio": "a.wav", "text": "닭\u2028숲", "language": "ko"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_newline_and_key_case_are_ignored(corpus_directory, encoding, newline):
    row = {"Audio": "a.wav", "TEXT": VALID_ENTRY["text"], "language": "KO-kr"}
    line = json.dumps(row, ensure_ascii=False)
    manifest = corpus_directory / "manifest.jsonl"
    manifest.write_text(f"\n{line}\n \n{line}", encoding, newline=newline)
    assert read_corpora([corpus_directory]) == [
        Clip(corpus_directory / "a.wav", "ko", VALID_ENTRY["text"])
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([], "is not one JSON object"),
        ({"text": "a"}, 'has no "audio"'),
        (VALID_ENTRY | {"offset": 2.5}, "a.wav is empty"),
        (VALID_ENTRY | {"language": "Koreen"}, "'Koreen' is not one of Whisper's languages"),
        (VALID_ENTRY | {"text": "other"}, "again, with a different text"),
        (VALID_ENTRY | {"audio": "b.wav"}, "b.wav, which does not exist"),
        (VALID_ENTRY | {"alignment": "b.TextGrid"}, "b.TextGrid, which does not exist"),
    ],
)
def test_invalid_row_is_reported_with_its_line_number(corpus_directory, row, message):
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read_corpora([write_manifest(corpus_directory, [VALID_ENTRY, row])])


def test_legacy_encoding_is_rejected(corpus_directory):
    content = '{"audio": "a.wav", "text": "닭"}'.encode("cp949")
    (corpus_directory / "manifest.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=r"manifest\.jsonl is not UTF-8"):
        read_corpora([corpus_directory])


def test_requested_language_filters_rows_and_labels_unlabelled_ones(corpus_directory, caplog):
    (corpus_directory / "b.wav").touch()
    write_manifest(corpus_directory, [VALID_ENTRY, {"audio": "b.wav"}])
    assert read_corpora([corpus_directory], ["en"]) == [Clip(corpus_directory / "b.wav", "en")]
    assert "Excluded 1 clips that are not in en: 1 ko" in caplog.text


@pytest.mark.parametrize(
    ("name", "code"),
    [("English", "en"), ("eng", "en"), ("nb-NO", "no"), ("fil", "tl"), ("iw", "he")],
)
def test_language_names_are_normalized_in_rows_and_arguments(corpus_directory, name, code):
    expected = [Clip(corpus_directory / "a.wav", code)]
    write_manifest(corpus_directory, [{"audio": "a.wav", "language": name}])
    assert read_corpora([corpus_directory], [code]) == expected
    assert read_corpora([corpus_directory], ["auto"]) == expected
    write_manifest(corpus_directory, [{"audio": "a.wav", "language": "auto"}])
    assert read_corpora([corpus_directory], [name, "auto"]) == expected


def test_non_whisper_language_is_accepted_if_requested(corpus_directory):
    write_manifest(corpus_directory, [{"audio": "a.wav", "language": "zu"}])
    assert read_corpora([corpus_directory], ["zu"]) == [Clip(corpus_directory / "a.wav", "zu")]
