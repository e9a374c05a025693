"""CSV and TSV manifests."""

import csv

import pytest

from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import InputError
from tests.edge.speech.corpus_files import write_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_spreadsheet_with_title_and_empty_rows_is_parsed(corpus_directory, encoding, separator):
    text = '"Yes," she said; 닭'
    rows = [["My recordings"], [], ["File Name", "TEXT", "language "], ["", "", ""]]
    with (corpus_directory / "Clips.CSV").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([*rows, ["a.wav", text, "ko"], []])
    assert read_corpora([corpus_directory]) == [Clip(corpus_directory / "a.wav", "ko", text)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("audio,text\na.wav,yes, please\n", "line 2 cannot be parsed .3 cells, but 2"),
        ('audio,text\na.wav,"yes\na.wav,no\n', "cannot be parsed.*quotation marks"),
        ("a.wav,yes\n", 'no "audio" column'),
    ],
)
def test_malformed_table_is_rejected(corpus_directory, table, message):
    with pytest.raises(InputError, match=rf"manifest\.csv.*{message}"):
        read_corpora([write_files(corpus_directory, {"manifest.csv": table})])


def test_directory_with_two_manifests_is_rejected(corpus_directory):
    files = {"one.csv": "audio\na.wav", "two.tsv": "path\na.wav", "notes.csv": "x,y"}
    with pytest.raises(InputError, match=r"contains one\.csv and two\.tsv"):
        read_corpora([write_files(corpus_directory, files)])


def test_common_voice_tables_are_read_by_split(tmp_path):
    header = "client_id\tpath\tsentence\tup_votes\tlocale\n"
    files = {
        "ko/clips/1.mp3": "",
        "ko/clips/2.mp3": "",
        "ko/train.tsv": f'{header}c1\t1.mp3\t"닭이다.\t2\tko\n',
        "ko/test.tsv": f"{header}c2\t2.mp3\t숲\t2\tko\n",
        "ko/invalidated.tsv": header,
    }
    clips = write_files(tmp_path, files) / "ko" / "clips"
    assert read_corpora([tmp_path]) == [Clip(clips / "1.mp3", "ko", '"닭이다.', "c1")]
    assert read_corpora([tmp_path], split="test") == [Clip(clips / "2.mp3", "ko", "숲", "c2")]
