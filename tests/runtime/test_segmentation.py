"""VAD-based segmentation of a stream into windows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES
from phoneprune_runtime.audio.segmentation import VadSegmenter, iterate_windows
from tests.runtime.simulation import detect_loud_frames, generate_bursts


def segment_in_chunks(samples, chunk_size, pause_seconds):
    segmenter = VadSegmenter(detect_loud_frames, pause_seconds)
    windows = []
    for start in range(0, len(samples), chunk_size):
        windows += segmenter.push(samples[start : start + chunk_size])
    return windows + segmenter.finish()


def get_sample_span(window):
    return slice(window.start_sample, window.start_sample + len(window.samples))


@given(
    durations_seconds=st.lists(st.floats(0, 3) | st.floats(25, 35), max_size=7),
    chunk_size=st.integers(3000, 900_000),
    pause_seconds=st.sampled_from([0.7, 2]),
)
def test_each_speech_sample_is_in_one_window_for_any_chunk_size(
    durations_seconds, chunk_size, pause_seconds
):
    samples = generate_bursts(*durations_seconds)
    windows = segment_in_chunks(samples, chunk_size, pause_seconds)
    window_counts = np.zeros(len(samples), np.int8)
    for window in windows:
        assert 0 < len(window.samples) <= WINDOW_SAMPLES
        assert np.array_equal(window.samples, samples[get_sample_span(window)])
        window_counts[get_sample_span(window)] += 1
    assert (window_counts <= 1).all()
    assert window_counts[samples > 0].all()
    unchunked = segment_in_chunks(samples, len(samples) + 1, pause_seconds)
    assert list(map(get_sample_span, windows)) == list(map(get_sample_span, unchunked))


@pytest.mark.parametrize(
    "sample_count", [0, 1, WINDOW_SAMPLES, WINDOW_SAMPLES + 1, 3 * WINDOW_SAMPLES]
)
def test_windows_without_vad_contain_every_sample(sample_count):
    samples = generate_bursts(90)[:sample_count]
    windows = list(iterate_windows(samples))
    assert (len(windows) > 1) == (sample_count > WINDOW_SAMPLES)
    np.testing.assert_array_equal(np.concatenate([[], *windows]), samples)


def test_long_utterance_is_split_at_its_longest_pause():
    samples = generate_bursts(17, 0.2, 6, 0.8, 16)
    first_window = segment_in_chunks(samples, chunk_size=9999, pause_seconds=2)[0]
    assert 23.3 < len(first_window.samples) / SAMPLE_RATE < 23.9
