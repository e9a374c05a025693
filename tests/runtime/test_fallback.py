"""Repetition loops: their detection, the retries, and the temperature fallback."""

from itertools import chain, cycle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.decoding.repetition import find_repetition_period, find_repetition_start

ONE_SECOND = np.full(SAMPLE_RATE, 0.1, np.float32)


def test_loop_is_retried_on_the_full_window(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(
        lambda seconds, full_window: b"intact" if full_window else cycle(b"ab")
    )
    transcript = transcriber.transcribe(ONE_SECOND)
    assert (transcript.text, transcript.retries, transcript.looped) == ("intact", 1, False)


def test_persistent_loop_is_truncated_and_reported(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(lambda *_: chain(b"so ", cycle(b"ab")))
    transcript = transcriber.transcribe(np.tile(ONE_SECOND, 2))
    assert (transcript.text, transcript.looped) == ("so ab", True)
    assert "a repetition loop was truncated from 0.0 s to 2.0 s" in transcript.warnings[0]


def test_repetition_that_ends_with_eot_is_kept(make_scripted_transcriber):
    transcript = make_scripted_transcriber(lambda *_: b"no" * 15).transcribe(ONE_SECOND)
    assert (transcript.text, transcript.looped) == ("no" * 15, False)


def test_long_window_with_a_loop_is_split(make_scripted_transcriber):
    transcriber = make_scripted_transcriber(
        lambda seconds, full_window: cycle(b"ab") if seconds > 15 else b"half"
    )
    assert transcriber.transcribe(np.tile(ONE_SECOND, 20), "en").text == "half half"


def test_temperature_fallback_continues_until_a_pass_reaches_eot(make_scripted_transcriber):
    scripts = iter([cycle(b"ab"), cycle(b"ab"), cycle(b"ab"), b"at last"])
    transcript = make_scripted_transcriber(lambda *_: next(scripts)).transcribe(ONE_SECOND, "en")
    assert (transcript.text, transcript.looped) == ("at last", False)
    assert transcript.segments[0].temperature == 0.8


@given(
    prefix=st.lists(st.integers(0, 9), max_size=9),
    phrase=st.lists(st.integers(10, 60), min_size=1, max_size=20, unique=True),
)
def test_repetition_starts_after_the_first_occurrence(prefix, phrase):
    assert find_repetition_period(prefix + phrase * 2) is None
    assert find_repetition_start(prefix + phrase * 24) == len(prefix + phrase)
