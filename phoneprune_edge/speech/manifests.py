"""Convert manifest rows to clips, and write clips as a JSON Lines manifest."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from phoneprune_edge.speech.clips import Clip
from phoneprune_edge.speech.spans import WHOLE_FILE, Span, resolve_spans
from phoneprune_edge.speech.tables import Row
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.languages import UNDETERMINED, is_whisper_language, normalize_language

_MAX_FILE_NAME_LENGTH = 255  # `Path.is_file` raises for a longer name


def parse_clips(rows: Sequence[Row], requested_languages: Collection[str] = ()) -> list[Clip]:
    """Return one manifest's clips. Each language must be Whisper's or in `requested_languages`."""
    codes = {"": UNDETERMINED}
    for row in rows:
        if row.language not in codes:
            codes[row.language] = _parse_language(row, requested_languages)
    whole_files = [_parse_clip(row, codes[row.language]) for row in rows]
    spans = resolve_spans(rows, [clip.audio for clip in whole_files])
    clips: dict[tuple[Path, Span], Clip] = {}
    for row, clip, span in zip(rows, whole_files, spans, strict=True):
        # Without offsets, two rows for one file cannot describe different segments.
        key = (clip.audio, span if row.offset else WHOLE_FILE)
        segment = replace(clip, offset=span.offset, duration=span.duration)
        if clips.setdefault(key, segment).text != clip.text:
            raise InputError(
                f"{row.location} lists {clip.audio.name} again, with a different text: "
                "keep one row for each file, or give each its own offset and duration"
            )
    return list(clips.values())


def write_manifest(clips: Iterable[Clip], manifest: Path) -> None:
    """Write `clips`, whose paths must be absolute or relative to the directory of `manifest`."""
    manifest.write_text("".join(f"{_format_row(clip)}\n" for clip in clips), encoding="utf-8")


def normalize_path(path: str) -> str:
    """Replace Windows path separators with slashes."""
    return path.replace("\\", "/")


def _format_row(clip: Clip) -> str:
    row = asdict(clip)
    if not clip.is_segment:
        del row["offset"], row["duration"]
    if clip.split is None:
        del row["split"]
    return json.dumps(row, default=str)


def _parse_language(row: Row, requested_languages: Collection[str]) -> str:
    code = normalize_language(row.language)
    if code != UNDETERMINED and code not in requested_languages and not is_whisper_language(code):
        raise InputError(
            f"{row.location}: {row.language!r} is not one of Whisper's languages: use a code or "
            "name like en, en-US or English, leave it empty, or remove the row"
        )
    return code


def _parse_clip(row: Row, language: str) -> Clip:
    if not row.audio:
        raise InputError(f'{row.location} has no "audio": add a file path, or remove the row')
    path = _find_file(row.audio, row)
    alignment = _find_file(row.alignment, row) if row.alignment else path.with_suffix(".TextGrid")
    return Clip(
        audio=path,
        language=language,
        text=row.text or None,
        speaker=row.speaker or None,
        alignment=alignment if alignment.exists() else None,
    )


def _find_file(cell: str, row: Row) -> Path:
    name, directory = normalize_path(cell), row.manifest.parent
    for path in (directory / name, directory / "clips" / name):  # the second is Common Voice's
        if len(path.name) <= _MAX_FILE_NAME_LENGTH and "\0" not in name and path.is_file():
            return path
    raise InputError(
        f"{row.location} refers to {directory / name}, which does not exist: "
        "paths are relative to the manifest's directory"
    )
