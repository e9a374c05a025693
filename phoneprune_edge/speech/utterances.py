"""Decoded clips, split into utterances that fit Whisper's 30 s window."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from phoneprune_edge.phonetics.alignment import Word, read_alignment, shift_word
from phoneprune_edge.phonetics.g2p import replace_flaps
from phoneprune_edge.speech.clips import Clip, estimate_duration, read_windows, sort_by_recording
from phoneprune_edge.speech.decoded_audio import get_file_version
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.errors import InputError

_MAX_ALIGNMENT_OVERRUN_SECONDS = 0.25  # decoders disagree on the length of compressed audio
_ROUNDING_TOLERANCE_SECONDS = 1e-4  # a TextGrid's times and a segment's samples are both rounded


@dataclass(frozen=True, eq=False)
class Utterance:
    clip: Clip
    samples: Samples
    start_seconds: float = 0  # from the start of the audio file
    is_whole_clip: bool = True  # if so, `clip.text` is its transcript
    words: list[Word] | None = None  # with times relative to `start_seconds`

    @property
    def duration_seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


def read_utterances(clip: Clip) -> Iterator[Utterance]:
    """Yield `clip` in utterances of at most 30 s, split at pauses."""
    clip_words = _read_words(clip)
    windows = read_windows(clip)
    samples, start = next(windows, None), clip.offset
    while samples is not None:
        next_samples = next(windows, None)
        is_last = next_samples is None
        end = start + len(samples) / SAMPLE_RATE
        words = None
        if clip_words:
            if is_last and clip_words[-1].end > end + _MAX_ALIGNMENT_OVERRUN_SECONDS:
                raise InputError(
                    f"{clip.alignment} ends at {clip_words[-1].end:.2f} s, but its audio ends at "
                    f"{end:.2f} s: remove it, and the clip will be realigned"
                )
            words = [
                shift_word(word, -start)
                for word in clip_words
                if start <= word.start and word.end <= end + _ROUNDING_TOLERANCE_SECONDS
            ]
        is_whole_clip = start == clip.offset and is_last
        yield Utterance(clip, samples, start, is_whole_clip, words)
        samples, start = next_samples, end


def preload_segments(clips: Sequence[Clip], max_seconds: float) -> dict[Clip, list[Utterance]]:
    """Read each language's first `max_seconds` of segments among `clips`, file by file.

    For callers that process `clips` in random order, which would decode long files repeatedly.
    """
    seconds_by_language: dict[str, float] = defaultdict(float)
    segments = []
    for clip in clips:
        if clip.is_segment and seconds_by_language[clip.language] < max_seconds:
            segments.append(clip)
            seconds_by_language[clip.language] += estimate_duration(clip)
    return {clip: list(read_utterances(clip)) for clip in sort_by_recording(segments)}


def _read_words(clip: Clip) -> list[Word]:
    """Return the aligned words within the clip's span, timed from the start of its file."""
    if clip.alignment is None:
        return []
    if clip.is_segment:
        words = _read_cached_alignment(clip.alignment, get_file_version(clip.alignment))
        first = bisect_left(words, clip.offset, key=lambda word: word.start)
        stop = bisect_left(words, clip.end, key=lambda word: word.start)
        max_end = clip.end + _ROUNDING_TOLERANCE_SECONDS
        words = [word for word in words[first:stop] if word.end <= max_end]
    else:
        words = read_alignment(clip.alignment) or []
    return [replace_flaps(word) for word in words] if clip.language == "en" else words


@lru_cache(4)
def _read_cached_alignment(path: Path, _version: tuple[int, int]) -> list[Word]:
    """Parse a recording's alignment once for all its segments."""
    return sorted(read_alignment(path) or [], key=lambda word: word.start)
