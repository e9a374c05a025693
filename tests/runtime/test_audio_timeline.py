"""Track selection, and the alignment of decoded audio to the container's timestamps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.losses import LossLog
from phoneprune_runtime.audio.timeline import MAX_SILENCE_SECONDS, TimedFrame, Timeline
from tests.runtime.audio_files import (
    Pipe,
    decode_audio,
    encode_tracks,
    generate_signal,
    locate_excerpt,
)

FIRST_SIGNAL, SECOND_SIGNAL = generate_signal(2.048), generate_signal(2.048, seed=1)


def encode_two_tracks():
    return encode_tracks(
        "matroska", "flac", [[(0, FIRST_SIGNAL)], [(0, SECOND_SIGNAL)]], default_index=1
    )


def align_timestamps(timestamps):
    """Return the timeline's output for 0.1 s frames, numbered from 0, and its warnings."""
    warnings = []
    frames = (TimedFrame(index, start, 0.1, damage=None) for index, start in enumerate(timestamps))
    return list(Timeline(LossLog("clip", warnings)).align_frames(frames)), warnings


@pytest.mark.parametrize(
    ("track", "expected"), [(None, SECOND_SIGNAL), (0, FIRST_SIGNAL), (np.int64(1), SECOND_SIGNAL)]
)
def test_the_default_or_the_requested_track_is_decoded(track, expected):
    np.testing.assert_allclose(decode_audio(encode_two_tracks(), track)[0], expected, atol=1e-4)


@pytest.mark.parametrize("track", [2, -1, "1", 1.0, True])
def test_an_invalid_track_index_lists_the_tracks(track):
    with pytest.raises(InputError, match=r"tracks 0 \(flac, mono\), 1 \(flac, mono, default\)"):
        decode_audio(encode_two_tracks(), track)


def test_a_track_index_is_rejected_for_an_array():
    with pytest.raises(InputError, match="an array has no tracks"):
        decode_audio(FIRST_SIGNAL, 0)


@pytest.mark.parametrize("file_format", ["matroska", "mp4", "mpegts"])
@pytest.mark.parametrize("source", [bytes, Pipe])
def test_late_audio_and_gaps_follow_the_video(file_format, source):
    data = encode_tracks(
        file_format, "aac", [[(4, FIRST_SIGNAL), (12, SECOND_SIGNAL)]], video_seconds=20
    )
    samples, warnings = decode_audio(source(data))
    assert locate_excerpt(samples, FIRST_SIGNAL, 0.5) == pytest.approx(4.5, abs=0.01)
    assert locate_excerpt(samples, SECOND_SIGNAL, 0.5) == pytest.approx(12.5, abs=0.01)
    assert warnings == []


@pytest.mark.parametrize(
    ("file_format", "codec"), [("asf", "mp2"), ("flv", "aac"), ("avi", "mp2"), ("nut", "flac")]
)
def test_audio_that_is_shorter_than_the_video_has_no_warning(file_format, codec):
    samples, warnings = decode_audio(
        encode_tracks(file_format, codec, [[(0, FIRST_SIGNAL)]], video_seconds=6)
    )
    assert len(samples) == pytest.approx(len(FIRST_SIGNAL), abs=0.15 * SAMPLE_RATE)
    assert warnings == []


def test_the_start_time_of_a_transport_stream_is_zero():
    samples, warnings = decode_audio(encode_tracks("mpegts", "mp2", [[(50_000, FIRST_SIGNAL)]]))
    assert locate_excerpt(samples, FIRST_SIGNAL, 1) == pytest.approx(1, abs=0.05)
    assert warnings == []


def test_backward_timestamps_drop_no_audio():
    data = b"".join(
        encode_tracks("mpegts", "mp2", [[(0, signal)]]) for signal in (FIRST_SIGNAL, SECOND_SIGNAL)
    )
    samples, _ = decode_audio(data)
    assert locate_excerpt(samples, FIRST_SIGNAL, 1.7) == pytest.approx(1.7, abs=0.05)
    assert locate_excerpt(samples, SECOND_SIGNAL, 0) == pytest.approx(2.1, abs=0.1)


def test_a_gap_above_the_limit_is_shortened_with_a_warning():
    data = encode_tracks("matroska", "pcm_s16le", [[(0, FIRST_SIGNAL), (10**7, SECOND_SIGNAL)]])
    samples, (warning,) = decode_audio(data)
    assert locate_excerpt(samples, SECOND_SIGNAL, 0) == pytest.approx(4.048, abs=0.01)
    assert f"at 2.05 s exceeds the limit of {MAX_SILENCE_SECONDS} s" in warning


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(-0.09, 0.09), max_size=50))
def test_jitter_inserts_no_silence(jitters):
    output = align_timestamps(0.1 * index + jitter for index, jitter in enumerate(jitters))
    assert output == (list(range(len(jitters))), [])


@pytest.mark.parametrize("outlier", [-1000, 1000])
def test_an_outlier_timestamp_inserts_no_silence(outlier):
    assert align_timestamps([0, 0.1, outlier, 0.3, 0.4]) == ([0, 1, 2, 3, 4], [])


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.floats(-1e5, 1e5), max_size=50))
def test_any_timestamps_keep_every_frame_and_bound_the_silence(timestamps):
    output, warnings = align_timestamps(timestamps)
    assert [item for item in output if isinstance(item, int)] == list(range(len(timestamps)))
    assert sum(item for item in output if isinstance(item, float)) <= MAX_SILENCE_SECONDS + 2
    assert len(warnings) <= 1
