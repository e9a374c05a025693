"""The `Clip` record, a labelled audio file or segment, and functions that read and group clips."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import TypeVar

from phoneprune_edge.speech.decoded_audio import measure_duration, probe_duration, read_span
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.audio.segmentation import iterate_windows
from phoneprune_runtime.errors import InputError

_Item = TypeVar("_Item")

MAX_OVERRUN_SECONDS = 1.0  # a segment's rounded end may exceed the length of its file by this much
_MAX_IGNORED_OVERLAP_SECONDS = 0.02  # adjacent segments with rounded times


@dataclass(frozen=True)
class Clip:
    audio: Path
    language: str  # a language code, or `UNDETERMINED`
    text: str | None = None
    speaker: str | None = None
    alignment: Path | None = None  # a TextGrid, or TIMIT's .phn, timed from the start of `audio`
    offset: float = 0  # seconds into `audio`
    duration: float | None = None  # seconds; None: to the end of `audio`
    split: str | None = field(default=None, compare=False)  # of its corpus, if that has splits

    @property
    def is_segment(self) -> bool:
        return self.offset > 0 or self.duration is not None

    @property
    def end(self) -> float:
        return math.inf if self.duration is None else self.offset + self.duration

    @property
    def span_label(self) -> str:
        """A suffix that distinguishes the segments of a file; empty for a whole file."""
        end = "end" if self.duration is None else f"{self.end:.3f}"
        return f"@{self.offset:.3f}-{end}" if self.is_segment else ""


def read_clip(clip: Clip) -> Samples:
    """Return the samples that `clip.text` describes."""
    if not clip.is_segment:
        return read_audio(clip.audio)
    samples = read_span(clip.audio, clip.offset, clip.duration)
    missing_seconds = (clip.duration or 0) - len(samples) / SAMPLE_RATE
    if not len(samples) or missing_seconds > MAX_OVERRUN_SECONDS:
        raise InputError(
            f"the segment {clip.audio}{clip.span_label} exceeds the decodable audio: "
            "correct its offset and duration, or replace the file"
        )
    return samples


def read_windows(clip: Clip) -> Iterator[Samples]:
    """Yield the clip's samples in windows of at most 30 s. A whole file is streamed."""
    return iterate_windows(read_clip(clip) if clip.is_segment else clip.audio)


def estimate_duration(clip: Clip) -> float:
    """Return the clip's duration in seconds, from its row or its file's header where possible."""
    if clip.duration is not None:
        return clip.duration
    return (probe_duration(clip.audio) or measure_duration(clip.audio)) - clip.offset


def sort_by_recording(clips: Iterable[Clip]) -> list[Clip]:
    """Make each file's segments adjacent, so that reading them in order decodes it once."""
    recordings = defaultdict(list)
    for clip in clips:
        recordings[clip.audio].append(clip)
    sorted_clips = []
    for segments in recordings.values():
        sorted_clips += sorted(segments, key=lambda clip: clip.offset)
    return sorted_clips


def remove_duplicates(clips: Iterable[Clip]) -> list[Clip]:
    """Keep one clip for each file and span, with the labels of the last."""
    clips_by_span = {(clip.audio.resolve(), clip.offset, clip.duration): clip for clip in clips}
    return list(clips_by_span.values())


def remove_overlapping(clips: Iterable[Clip], excluded: Iterable[Clip]) -> list[Clip]:
    """Return the `clips` that overlap none of `excluded`."""
    starts, ends = defaultdict(list), defaultdict(list)
    for clip in sorted(excluded, key=lambda clip: clip.offset):
        path = clip.audio.resolve()
        starts[path].append(clip.offset)
        ends[path].append(clip.end)
    max_ends = {path: list(accumulate(values, max)) for path, values in ends.items()}

    def has_overlap(clip: Clip) -> bool:
        path = clip.audio.resolve()
        count = bisect_left(starts.get(path, ()), clip.end - _MAX_IGNORED_OVERLAP_SECONDS)
        return count > 0 and max_ends[path][count - 1] > clip.offset + _MAX_IGNORED_OVERLAP_SECONDS

    return [clip for clip in clips if not starts or not has_overlap(clip)]


def interleave_groups(groups: Iterable[Iterable[_Item]]) -> Iterator[_Item]:
    """Iterate over `groups` round-robin until all are exhausted, skipping None items."""
    return (item for items in zip_longest(*groups) for item in items if item is not None)


def group_by_language(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    """Return the clips of each language, in their original order."""
    groups = defaultdict(list)
    for clip in clips:
        groups[clip.language].append(clip)
    return dict(groups)
