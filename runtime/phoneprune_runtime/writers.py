"""Render transcripts as text, data and subtitles. Transcribed text is escaped in every format."""

import csv
import html
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from phoneprune_runtime.decoding.segments import Segment, Word
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.subtitles import iterate_cues
from phoneprune_runtime.transcriber import Transcript

FORMATS = ("txt", "json", "srt", "vtt", "tsv", "TextGrid")
STREAMING_FORMATS = ("txt", "srt", "vtt", "tsv")  # `render_segments` writes these incrementally
_JSON_FIELDS = ("text", "language", "duration", "looped", "warnings", "segments")
_MIN_TEXTGRID_SECONDS = 0.001  # Praat needs a positive duration


def render(transcript: Transcript, form: str, width: int | None = None, **extra: Any) -> str:
    """Render a transcript in one of `FORMATS`.

    Args:
        transcript: The result of `Transcriber.transcribe`.
        form: The format: "txt", "json", "srt", "vtt", "tsv" or "TextGrid".
        width: The maximum number of characters in a subtitle line. By default 42, or 16 for text
            in Chinese, Japanese or Korean characters.
        **extra: Further top-level fields for "json". Other formats ignore them.

    Returns:
        The content of the file.

    Raises:
        InputError: If `form` is unknown or `width` is less than 1.
    """
    if form == "json":
        fields = extra | {name: getattr(transcript, name) for name in _JSON_FIELDS}
        return json.dumps(fields, default=asdict, ensure_ascii=False) + "\n"
    if form.lower() == "textgrid":
        return _render_textgrid(transcript)
    return "".join(render_segments(transcript.segments, form, width))


def render_segments(
    segments: Iterable[Segment], form: str, width: int | None = None
) -> Iterator[str]:
    """Yield the output of `render` in parts, as `segments` arrive, for `STREAMING_FORMATS`."""
    if width is not None and width < 1:
        raise InputError(f"width must be at least one character per subtitle line, got {width}")
    if form == "txt":
        yield from _render_txt(segments)
    elif form == "srt":
        yield from _render_srt(segments, width)
    elif form == "vtt":
        yield from _render_vtt(segments, width)
    elif form == "tsv":
        yield "start\tend\ttext\n"
        yield from map(_format_tsv_row, segments)
    else:
        raise InputError(f"form must be one of {', '.join(FORMATS)}, got {form!r}")


def _render_txt(segments: Iterable[Segment]) -> Iterator[str]:
    for index, segment in enumerate(segments):
        yield segment.text.lstrip() if index == 0 else segment.text
    yield "\n"


def _render_srt(segments: Iterable[Segment], width: int | None) -> Iterator[str]:
    for number, cue in enumerate(iterate_cues(segments, width), start=1):
        # SRT has no escapes, but an invisible word joiner (U+2060) breaks up a tag or an arrow.
        text = re.sub(r"([<{\\]|--(?=>))", "\\1\u2060", "\n".join(cue.lines))
        start, end = _format_timestamp(cue.start, ","), _format_timestamp(cue.end, ",")
        yield f"{number}\n{start} --> {end}\n{text}\n\n"


def _render_vtt(segments: Iterable[Segment], width: int | None) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for cue in iterate_cues(segments, width):
        text = html.escape("\n".join(cue.lines), quote=False)
        start, end = _format_timestamp(cue.start, "."), _format_timestamp(cue.end, ".")
        yield f"{start} --> {end}\n{text}\n\n"


def _format_timestamp(seconds: float, decimal_marker: str) -> str:
    whole_seconds, milliseconds = divmod(round(1000 * seconds), 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{decimal_marker}{milliseconds:03}"


def _format_tsv_row(segment: Segment) -> str:
    """Return the segment's row, with times in milliseconds as in Whisper's TSV."""
    # A leading apostrophe keeps a spreadsheet from evaluating the text as a formula.
    text = re.sub(r"^(?=[=+\-@])", "'", segment.text.strip())
    buffer = io.StringIO()
    writer = csv.writer(buffer, "excel-tab", lineterminator="\n")
    writer.writerow([round(1000 * segment.start), round(1000 * segment.end), text])
    return buffer.getvalue()


def _render_textgrid(transcript: Transcript) -> str:
    from praatio.utilities.textgrid_io import getTextgridAsStr

    duration = max(round(transcript.duration, 3), _MIN_TEXTGRID_SECONDS)
    tiers = [
        _make_interval_tier("segments", transcript.segments, duration),
        _make_interval_tier("words", transcript.words, duration),
    ]
    textgrid = {"xmin": 0, "xmax": duration, "tiers": tiers}
    return getTextgridAsStr(textgrid, "long_textgrid", includeBlankSpaces=True)


def _make_interval_tier(
    name: str, parts: Sequence[Segment | Word], duration: float
) -> dict[str, Any]:
    entries = [(part.start, part.end, part.text.strip()) for part in parts if part.start < part.end]
    return {"class": "IntervalTier", "name": name, "xmin": 0, "xmax": duration, "entries": entries}
