"""Splitting tokens into words and segments, with timestamps."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_runtime.writers import FORMATS, render
from tests.runtime.transcripts import make_transcript

PIECES = st.text("a .닭雪。\n", max_size=4).map(str.encode) | st.binary(min_size=1, max_size=2)


@given(st.lists(PIECES, max_size=70), st.sampled_from(["en", "ja"]), st.integers(0, 9))
def test_words_contain_all_text_and_have_monotonic_times(pieces, language, seed):
    pieces = [piece for piece in pieces if piece]
    attention = np.random.default_rng(seed).random((len(pieces) + 1, 1500)) ** 99
    transcript = make_transcript(
        pieces, language, duration_seconds=1, start_seconds=7, attention=attention
    )
    assert transcript.text.split() == b"".join(pieces).decode(errors="ignore").split()
    assert transcript.tokens == list(range(len(pieces))) or not transcript.text
    times = [7, *(time for word in transcript.words for time in (word.start, word.end)), 8]
    assert times == sorted(times)
    assert all(word.start < word.end for word in transcript.words)
    for form in FORMATS:
        render(transcript, form).encode()  # raises on a lone surrogate


def test_word_start_follows_the_cross_attention():
    words = make_transcript([b" one", b" tw", b"o", b" three"], start_seconds=60).words
    starts = [(word.text, round(word.start)) for word in words]
    assert starts == [(" one", 60), (" two", 61), (" three", 63)]
    assert {word.confidence for word in words} == {0.905}


def test_segments_end_at_sentence_boundaries():
    segments = make_transcript('Mr. J. Lee left. "Why?" Rain').segments
    assert [segment.text for segment in segments] == [" Mr. J. Lee left.", ' "Why?"', " Rain"]


def test_japanese_words_are_phrases():
    words = make_transcript("今日は良い天気ですね。散歩に行きましょう。", "ja").words
    expected = ["今日は", "良い", "天気ですね。", "散歩に", "行きましょう。"]
    assert [word.text for word in words] == expected
