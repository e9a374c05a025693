"""The output formats, and the wrapping of subtitle lines."""

import csv
import io
import json

import pytest
from praatio.utilities.textgrid_io import parseTextgridStr

from phoneprune_runtime.subtitles import iterate_cues
from phoneprune_runtime.writers import render
from tests.runtime.transcripts import make_transcript


def test_json_contains_whole_characters():
    encoded = render(make_transcript("닭 삶 숲", "ko"), "json").encode()
    (segment,) = json.loads(encoded)["segments"]
    assert [word["text"] for word in segment["words"]] == [" 닭", " 삶", " 숲"]


@pytest.mark.parametrize(
    ("text", "longest_line"), [("닭삶숲뷁" * 10, 10), ("닭삶숲 뷁 " * 10, 9), ("किताब" * 8, 10)]
)
def test_line_wrapping_counts_characters_and_loses_none(text, longest_line):
    cues = list(iterate_cues(make_transcript(text, "ko", duration_seconds=20).segments, width=10))
    lines = [line for cue in cues for line in cue.lines]
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(len, lines)) == longest_line
    assert all(len(cue.lines) <= 2 for cue in cues)
    times = [time for cue in cues for time in (cue.start, cue.end)]
    assert times == sorted(times)


def test_subtitles_format_timestamps_and_escape_markup():
    transcript = make_transcript([b" <i>a</i>", b" & -->"], start_seconds=3661, duration_seconds=2)
    assert render(transcript, "vtt") == (
        "WEBVTT\n\n01:01:01.040 --> 01:01:03.000\n&lt;i&gt;a&lt;/i&gt; &amp; --&gt;\n\n"
    )
    header, text = render(transcript, "srt").strip().rsplit("\n", 1)
    assert header == "1\n01:01:01,040 --> 01:01:03,000"
    assert "<i" not in text and "-->" not in text
    assert text.replace("\u2060", "") == transcript.text


def test_tsv_escapes_a_spreadsheet_formula():
    table = render(make_transcript('=1+"a\tb"'), "tsv")
    rows = list(csv.reader(io.StringIO(table), "excel-tab"))
    assert rows == [["start", "end", "text"], ["40", "4000", '\'=1+"a b"']]


def test_textgrid_has_segment_and_word_tiers():
    tiers = parseTextgridStr(render(make_transcript('Say "닭". Now'), "TextGrid"))["tiers"]
    labels = {tier["name"]: [label for _, _, label in tier["entries"]] for tier in tiers}
    assert labels == {"segments": ['Say "닭".', "Now"], "words": ["Say", '"닭".', "Now"]}
