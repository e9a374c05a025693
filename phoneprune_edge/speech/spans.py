"""Resolve the offset, end and duration of manifest rows to time spans of their audio files."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.speech.clips import MAX_OVERRUN_SECONDS
from phoneprune_edge.speech.decoded_audio import measure_duration, probe_duration
from phoneprune_edge.speech.tables import Row
from phoneprune_runtime.errors import InputError

_logger = logging.getLogger(__name__)

_LENGTH_TOLERANCE_SECONDS = 0.5  # rounding, codec padding and inexact headers
_EXACT_TOLERANCE_SECONDS = 0.05
_SAMPLE_RATES = (8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_MIN_SUBSECOND_COUNT = 100  # a smaller duration cannot be a segment in milliseconds
_MAX_CHARACTERS_PER_SECOND = 40  # fast speech has about 25
_CHARACTER_ALLOWANCE = 20
_MIN_FILES_FOR_PROGRESS = 5000
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(ms|s|sec)?")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(\.\d+)?(?: ?ms)?")
_UNIT_ADVICE = "give times in seconds, or in columns named like offset_ms and duration_ms"


@dataclass(frozen=True)
class Span:
    offset: float  # seconds
    duration: float | None  # seconds; None: to the end of the file


WHOLE_FILE = Span(offset=0, duration=None)


@dataclass(frozen=True)
class _RowTimes:
    """A row's times in seconds."""

    row: Row
    offset: float
    duration: float | None
    tolerance: float  # by which `duration` may differ from the length of a file that it describes
    ambiguous_value: str | None  # such as 1,250, which was read as 1.25


def resolve_spans(rows: Sequence[Row], paths: Sequence[Path]) -> list[Span]:
    """Return the span of `paths[i]` that `rows[i]` describes, or raise if that is ambiguous."""
    has_decimal_comma = any(
        "," in value and not _GROUPED_DIGITS.fullmatch(value)
        for row in rows
        for value in (row.offset, row.end, row.duration)
    )
    times_by_path = defaultdict(list)
    for row, path in zip(rows, paths, strict=True):
        times_by_path[path].append(_parse_times(row, has_decimal_comma))
    timed_paths = [
        path
        for path, group in times_by_path.items()
        if any(times.offset or times.duration for times in group)
    ]
    spans: dict[int, Span] = {}
    overlong_rows: list[Row] = []
    is_slow = len(timed_paths) >= _MIN_FILES_FOR_PROGRESS
    for path in track_progress(timed_paths, "Checking durations") if is_slow else timed_paths:
        group = times_by_path[path]
        last_offset = max(times.offset for times in group)
        try:
            length = _read_file_length(path, group)
        except InputError as error:
            if not last_offset:  # as without a duration, it fails only if the clip is used
                continue
            raise InputError(f"{group[-1].row.location}: {error}") from error
        has_segments = any(times.offset != last_offset for times in group)
        if has_segments:
            _require_offsets(group, path)
        for times in group:
            if not last_offset and _is_stale(times, length):
                overlong_rows.append(times.row)
            elif has_segments or not _is_whole_file(times, length):
                _require_valid_segment(times, length, last_offset)
                spans[times.row.line_number] = Span(times.offset, times.duration)
    truncated_rows = [r for r in rows if r.line_number in spans and not (r.offset or r.end)]
    _log_duration_mismatches(overlong_rows, truncated_rows)
    return [spans.get(row.line_number, WHOLE_FILE) for row in rows]


def _require_offsets(group: Sequence[_RowTimes], path: Path) -> None:
    for times in group[1:]:  # NeMo's default of 0 is plausible only for a file's first row
        if not times.row.offset:
            raise InputError(f"{times.row.location} has no offset, unlike other rows for {path}")


def _log_duration_mismatches(overlong_rows: Sequence[Row], truncated_rows: Sequence[Row]) -> None:
    if overlong_rows:
        _logger.warning(
            "Using the whole file for %d rows whose duration exceeds the file's, such as %s.",
            len(overlong_rows),
            overlong_rows[0].location,
        )
    if truncated_rows:
        _logger.warning(
            "Using only the start of the file for %d rows whose duration is less than the "
            "file's, such as %s.",
            len(truncated_rows),
            truncated_rows[0].location,
        )


def _parse_times(row: Row, has_decimal_comma: bool) -> _RowTimes:
    offset = _parse_seconds(row, "offset") or 0
    end, duration = _parse_seconds(row, "end"), _parse_seconds(row, "duration")
    if duration is not None and duration <= 0:  # NeMo's value for an unknown duration
        duration = None
    if end == -1:  # Kaldi's value for the end of the file
        end = None
    if offset < 0:
        raise InputError(f"{row.location}: offset must be >= 0, got {row.offset}")
    if end is not None:
        if end <= offset:
            raise InputError(f"{row.location}: end must be > offset {offset:g}, got {row.end}")
        duration = round(end - offset, 6)  # more exact than a duration column, and in one unit
    is_integer = duration is not None and duration.is_integer()
    tolerance = 1 if is_integer else _LENGTH_TOLERANCE_SECONDS
    ambiguous_value = None if has_decimal_comma else _find_ambiguous_value(row)
    return _RowTimes(row, offset, duration, tolerance, ambiguous_value)


def _find_ambiguous_value(row: Row) -> str | None:
    """Return a time whose comma may be either a decimal or a thousands separator."""
    for value in (row.offset, row.end or row.duration):
        if _GROUPED_DIGITS.fullmatch(value) and "." not in value:
            return value
    return None


def _parse_seconds(row: Row, column: str) -> float | None:
    """Parse `12.5`, `12,5`, `1,012.5`, `12500 ms` or `0:00:12.5`."""
    if not (value := getattr(row, column)):
        return None
    grouped = _GROUPED_DIGITS.fullmatch(value)
    number = value.replace(",", "" if grouped and grouped[1] else ".").lower()
    if match := _TIME.fullmatch(number):
        seconds = 3600 * float(match[1] or 0) + 60 * float(match[2] or 0) + float(match[3])
        if math.isfinite(seconds):
            return round(seconds / 1000 if match[4] == "ms" else seconds, 6)
    raise InputError(f"{row.location}: {column} must be seconds like 12.5, got {value!r}")


def _read_file_length(path: Path, group: Sequence[_RowTimes]) -> float:
    """Return the file's length in seconds. It is decoded only if the rows contradict its header."""
    length = probe_duration(path)
    if length is not None and all(
        times.offset + (times.duration or 0) <= length + MAX_OVERRUN_SECONDS
        or _matches_length(times, length)
        for times in group
    ):
        return length
    return measure_duration(path)


def _matches_length(times: _RowTimes, length: float) -> bool:
    """Return whether the row's duration is `length` in rounded seconds, milliseconds or samples."""
    if (duration := times.duration) is None:
        return False
    return (
        abs(duration - length) < times.tolerance
        or abs(duration / 1000 - length) < min(_LENGTH_TOLERANCE_SECONDS, length / 10)
        or any(abs(duration / rate - length) < _EXACT_TOLERANCE_SECONDS for rate in _SAMPLE_RATES)
    )


def _is_stale(times: _RowTimes, length: float) -> bool:
    """Return whether the duration is in seconds and exceeds the file, as after trimming silence."""
    duration = times.duration or 0
    is_in_seconds = duration < max(_MIN_SUBSECOND_COUNT, 2 * length)
    return is_in_seconds and duration > length and not _matches_length(times, length)


def _is_whole_file(times: _RowTimes, length: float) -> bool:
    if times.duration is None:
        return not times.offset
    # An extracted clip may keep its times in the original recording.
    is_within_file = times.offset + times.duration <= length + MAX_OVERRUN_SECONDS
    if times.offset and is_within_file:
        return abs(times.duration - length) <= _EXACT_TOLERANCE_SECONDS
    return _matches_length(times, length)


def _require_valid_segment(times: _RowTimes, length: float, last_offset: float) -> None:
    row, offset = times.row, times.offset
    duration = length - offset if times.duration is None else times.duration
    if times.ambiguous_value:
        raise InputError(
            f"{row.location}: the comma in {times.ambiguous_value} may mark decimals or "
            "thousands: write times with a decimal point and no digit grouping"
        )
    if offset >= length or offset + duration > length + MAX_OVERRUN_SECONDS:
        raise InputError(
            f"{row.location}: offset {offset:g} and duration {max(duration, 0):g} exceed the "
            f"length of {row.audio}, {length:.2f} s: {_UNIT_ADVICE}"
        )
    if times.duration is None and offset < last_offset:
        raise InputError(
            f"{row.location} has no duration or end, so it would include the later segments of "
            f"{row.audio}: add one of these columns"
        )
    if len(row.text) > _CHARACTER_ALLOWANCE + _MAX_CHARACTERS_PER_SECOND * duration:
        raise InputError(
            f"{row.location}: a text of {len(row.text)} characters cannot be spoken in "
            f"{duration:g} s: {_UNIT_ADVICE}, or remove the times to use all of {row.audio}"
        )
    if not (row.offset or row.end or last_offset) and _matches_minutes(row.duration, length):
        raise InputError(
            f"{row.location}: duration {row.duration} may be the minutes of {row.audio} or the "
            'seconds of a segment: remove it to use the whole file, or add "offset": 0'
        )


def _matches_minutes(value: str, length: float) -> bool:
    """Return whether `value` is `length` in minutes, to the precision of its digits."""
    if not (match := re.fullmatch(r"\d*(?:[.,](\d+))?", value)):
        return False
    precision = max(0.5 * 10 ** -len(match[1] or ""), 0.001)
    return abs(float(value.replace(",", ".")) - length / 60) <= precision
