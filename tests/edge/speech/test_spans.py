"""Manifest rows that describe a segment of their file."""

import numpy as np
import pytest

from phoneprune_edge.speech.clips import Clip, read_clip
from phoneprune_runtime import InputError
from tests.edge.speech.corpus_files import RECORDING_SECONDS, read_segment_rows, slice_audio


@pytest.mark.parametrize(
    ("row", "start", "end"),
    [
        ({"duration": 4.25}, 0, 4.25),
        ({"duration": 4}, 0, 4),
        ({"offset": 2.5, "duration": 3}, 2.5, 5.5),
        ({"offset": 2.5, "duration": None}, 2.5, RECORDING_SECONDS),
        ({"offset": 10, "duration": 3}, 10, RECORDING_SECONDS),
        ({"start": 2.5, "end": 5.9, "duration": 3}, 2.5, 5.9),
        ({"start_time": "0:02.5", "end_time": "00:00:05,500"}, 2.5, 5.5),
        ({"start": "2,5", "end": "5,125"}, 2.5, 5.125),
        ({"Start (ms)": 2500, "duration_ms": "3000"}, 2.5, 5.5),
    ],
    ids=str,
)
def test_time_columns_select_a_segment(recording, row, start, end):
    (clip,) = read_segment_rows(recording, row)
    np.testing.assert_array_equal(read_clip(clip), slice_audio(recording, start, end))


@pytest.mark.parametrize(
    "row",
    [
        *({"duration": value} for value in (12, 13, 12.5, 12.597, "12,597", "0:12", 14.5)),
        *({"duration": value} for value in (12_600, 12.6 * 44_100, 0, -1, "n/a", float("nan"))),
        {"offset": 0, "duration": 12},
        {"start": 100.2, "end": 112.8},  # in the recording that the file was extracted from
    ],
    ids=str,
)
def test_rounded_or_converted_duration_selects_the_whole_file(recording, row):
    assert read_segment_rows(recording, row) == [Clip(recording, "en", "a")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"duration": 0.21}], "minutes"),
        ([{"duration": 2500}], "exceed the length.*duration_ms"),
        ([{"offset": 2500, "duration": 3000}], "exceed the length.*duration_ms"),
        ([{"offset": 0, "duration": 0.5, "text": "word " * 20}], "cannot be spoken in 0.5 s"),
        ([{"offset": "1,250", "duration": 3}], "decimals or thousands"),
        ([{"offset": -1}], "offset must be >= 0"),
        ([{"start": 3, "end": 2}], "end must be > offset"),
        ([{"duration": "long"}], "duration must be seconds.*'long'"),
        ([{"start": 0}, {"start": 5}], "no duration or end"),
        ([{"offset": 1, "duration": 2}, {"offset": "n/a", "duration": 2}], "has no offset"),
        ([{"duration": 3}, {"duration": 5, "text": "b"}], "again, with a different text"),
    ],
)
def test_ambiguous_times_are_rejected(recording, rows, message):
    with pytest.raises(InputError, match=rf"manifest\.jsonl line \d.*{message}"):
        read_segment_rows(recording, *rows)
