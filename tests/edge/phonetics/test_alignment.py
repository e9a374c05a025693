"""Reading and writing Praat TextGrids."""

import pytest
from praatio import textgrid

from phoneprune_edge.phonetics.alignment import (
    Interval,
    Word,
    read_alignment,
    read_transcript,
    write_alignment,
)
from phoneprune_runtime import InputError

KOREAN_WORDS = [Word(0.5, 1.0, "닭", (Interval(0.5, 0.75, "t"), Interval(0.75, 1.0, "ɐk̚")))]


@pytest.fixture
def textgrid_path(tmp_path):
    write_alignment(KOREAN_WORDS, 2, tmp_path / "a.TextGrid")
    return tmp_path / "a.TextGrid"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("file_format", ["long_textgrid", "short_textgrid"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_textgrid_round_trips_in_any_encoding(textgrid_path, encoding, file_format, newline):
    grid = textgrid.openTextgrid(str(textgrid_path), includeEmptyIntervals=True)
    grid.save(str(textgrid_path), file_format, includeBlankSpaces=True)
    bom = "\ufeff" if "16" in encoding else ""
    textgrid_path.write_text(bom + textgrid_path.read_text("utf-8"), encoding, newline=newline)
    assert read_alignment(textgrid_path) == KOREAN_WORDS


def test_textgrid_without_a_phone_tier_is_only_a_transcript(textgrid_path):
    textgrid_path.write_text(textgrid_path.read_text().replace("phones", "tones"))
    assert read_alignment(textgrid_path) is None
    assert read_transcript(textgrid_path) == "닭"


def test_malformed_textgrid_is_reported_with_its_path(textgrid_path):
    textgrid_path.write_text("nonsense")
    with pytest.raises(InputError, match=r"a\.TextGrid cannot be parsed"):
        read_alignment(textgrid_path)


def test_third_party_textgrids_are_parsed(real_speech):
    paths = {path.stem: path for path in (real_speech / "textgrids").glob("*.TextGrid")}
    assert len(paths) == 12 and all(map(read_transcript, paths.values()))
    alignments = {name: words for name, path in paths.items() if (words := read_alignment(path))}
    assert len(alignments) == 7 and alignments["long_format"] == alignments["short_format"]
    assert [phone.label for phone in alignments["mary"][0].phones] == ["m", "ə", "r", "i"]
    assert read_transcript(paths["beijing_f3_50_a-utf16"]).startswith("あははは")
