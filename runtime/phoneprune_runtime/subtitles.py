"""Convert segments to subtitle cues, with lines wrapped by character count."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from phoneprune_runtime.decoding.segments import Segment, Word, join_text

_MAX_CUE_LINES = 2
_MAX_CUE_SECONDS = 7
# The conventional limits. Chinese, Japanese and Korean characters are twice as wide.
_DEFAULT_LINE_WIDTH = 42
_DEFAULT_CJK_LINE_WIDTH = 16


@dataclass(frozen=True)
class Cue:
    start: float  # in seconds, as is `end`
    end: float
    lines: list[str]


def iterate_cues(segments: Iterable[Segment], width: int | None = None) -> Iterator[Cue]:
    """Yield cues with at most `width` characters per line. No cue spans two segments."""
    for segment in segments:
        yield from _wrap_words(segment.words, width or _choose_line_width(segment.text))


def _wrap_words(words: list[Word], width: int) -> Iterator[Cue]:
    parts = (part for word in words for part in _split_long_word(word, width))
    lines: list[list[Word]] = []
    for part in parts:
        if not lines:
            lines = [[part]]
            continue
        fits_line = len(join_text([*lines[-1], part])) <= width
        is_cue_full = not fits_line and len(lines) == _MAX_CUE_LINES
        if is_cue_full or part.end - lines[0][0].start > _MAX_CUE_SECONDS:
            yield _make_cue(lines)
            lines = [[part]]
        elif fits_line:
            lines[-1].append(part)
        else:
            lines.append([part])
    yield _make_cue(lines)


def _make_cue(lines: list[list[Word]]) -> Cue:
    return Cue(lines[0][0].start, lines[-1][-1].end, [join_text(line) for line in lines])


def _choose_line_width(text: str) -> int:
    wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return _DEFAULT_CJK_LINE_WIDTH if 2 * wide_count > len(text) else _DEFAULT_LINE_WIDTH


def _split_long_word(word: Word, width: int) -> Iterator[Word]:
    """Yield parts of at most `width` characters, which divide the word's time in proportion."""
    text = word.text.lstrip()
    leading_space = word.text.removesuffix(text)
    seconds_per_character = (word.end - word.start) / len(text)
    start = 0
    while start < len(text):
        stop = min(start + width, len(text))
        while start + 1 < stop < len(text) and unicodedata.category(text[stop]).startswith("M"):
            stop -= 1  # a combining mark stays with its base character
        yield replace(
            word,
            text=leading_space + text[start:stop],
            start=word.start + start * seconds_per_character,
            end=word.start + stop * seconds_per_character,
        )
        leading_space, start = "", stop
