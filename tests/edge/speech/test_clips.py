"""Decoding clips: bounds, decoder warnings and the cache of decoded recordings."""

import random

import numpy as np
import pytest
import soundfile

from phoneprune_edge.speech.clips import Clip, read_clip
from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import AudioStream, read_audio
from tests.edge.speech.corpus_files import read_segment_rows, slice_audio


def test_segment_beyond_the_decodable_audio_is_rejected(recording):
    with pytest.raises(InputError, match=r"a\.wav@10\.000-15\.000 exceeds the decodable audio"):
        read_clip(Clip(recording, "en", offset=10, duration=5))


@pytest.mark.parametrize("offset_seconds", [0, 1], ids=["whole file", "segment"])
def test_decoder_warning_is_logged_once(recording, monkeypatch, caplog, offset_seconds):
    expected = read_audio(recording)[offset_seconds * SAMPLE_RATE :]
    iterate_stream = AudioStream.__iter__

    def iterate_damaged_stream(stream):
        yield from iterate_stream(stream)
        stream.warnings.append("2 s are missing")

    monkeypatch.setattr(AudioStream, "__iter__", iterate_damaged_stream)
    np.testing.assert_array_equal(read_clip(Clip(recording, "en", offset=offset_seconds)), expected)
    assert [(r.levelname, r.getMessage()) for r in caplog.records] == [
        ("WARNING", "2 s are missing")
    ]


def test_segments_in_any_order_decode_their_file_once(recording, decoded_paths):
    rows = [{"offset": index / 2, "duration": 0.5} for index in [*range(24), 3]]
    clips = read_segment_rows(recording, *rows)
    assert len(clips) == 24
    for clip in random.Random(0).sample(clips, len(clips)):
        expected = slice_audio(recording, clip.offset, clip.end)
        np.testing.assert_array_equal(read_clip(clip), expected)
    assert decoded_paths == [recording]

    soundfile.write(recording, np.zeros(SAMPLE_RATE), SAMPLE_RATE)  # invalidates the cache
    assert not read_clip(clips[0]).any()
