"""Read JSON Lines, CSV and TSV manifests as rows with canonical column names."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from phoneprune_edge.common.text_files import read_text
from phoneprune_runtime.errors import InputError

_TIME_COLUMNS = {
    "offset": ("offset", "start", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time", "stop"),
    "duration": ("duration",),
}
_UNIT_SUFFIXES = ("", "_s", "_sec", "_secs", "_seconds", "_ms")
# Each column's canonical name, then its aliases in Common Voice, NeMo and Hugging Face datasets.
_COLUMN_ALIASES = {
    "audio": ("audio", "path", "audio_filepath", "audio_path", "file_name", "filename", "file"),
    "text": ("text", "sentence", "transcription", "transcript"),
    "language": ("language", "locale", "lang"),
    "speaker": ("speaker", "client_id", "speaker_id"),
    "alignment": ("alignment", "textgrid"),
    "split": ("split", "subset", "partition"),
} | {
    column: tuple(name + suffix for name in names for suffix in _UNIT_SUFFIXES)
    for column, names in _TIME_COLUMNS.items()
}
_COLUMN_BY_ALIAS = {
    alias: (priority, column)
    for column, aliases in _COLUMN_ALIASES.items()
    for priority, alias in enumerate(aliases)
}
_NULL_VALUES = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_MAX_HEADER_SEARCH_LINES = 20  # a title may precede the header

_Cells = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Row:
    """The unparsed cells of one row. An absent or null one is an empty string."""

    manifest: Path
    line_number: int
    audio: str = ""
    text: str = ""
    language: str = ""
    speaker: str = ""
    alignment: str = ""
    split: str = ""
    offset: str = ""  # a time from a column in milliseconds ends with "ms"
    end: str = ""
    duration: str = ""

    @property
    def location(self) -> str:
        return f"{self.manifest} line {self.line_number}"


def read_rows(manifest: Path) -> Iterator[Row]:
    """Yield the non-empty rows of `manifest`. Its suffix selects the parser."""
    lines = read_text(manifest).split("\n")
    is_json = manifest.suffix.lower() in (".json", ".jsonl")
    parse = _parse_json_lines if is_json else _parse_delimited_lines
    for line_number, cells in parse(lines, manifest):
        yield Row(manifest, line_number, **_select_columns(cells))


def has_audio_column(table: Path) -> bool:
    """Return whether `table`, which the user did not pass explicitly, is a manifest."""
    if table.suffix.lower() == ".json":  # NeMo's suffix for JSON Lines, but usually other JSON
        try:
            return any(row.audio for row in islice(read_rows(table), 1))
        except InputError:
            return False
    lines = read_text(table).split("\n", _MAX_HEADER_SEARCH_LINES)
    return table.suffix.lower() == ".jsonl" or _find_header(lines) is not None


def _select_columns(cells: _Cells) -> dict[str, str]:
    """Return each column's value under the first of its aliases that has one."""
    values: dict[str, str] = {}
    for alias in sorted(cells.keys() & _COLUMN_BY_ALIAS.keys(), key=_COLUMN_BY_ALIAS.__getitem__):
        column, value = _COLUMN_BY_ALIAS[alias][1], str(cells[alias]).strip()
        if cells[alias] is None or (column in _TIME_COLUMNS and value.lower() in _NULL_VALUES):
            continue
        values.setdefault(column, f"{value} ms" if alias.endswith("_ms") else value)
    return values


def _normalize_column_name(name: str) -> str:
    """Return a header cell in snake case: `start_ms` for `Start (ms)`."""
    return re.sub(r"[\s()\[\]-]+", "_", name.strip().strip('"').lower().rstrip(")]"))


def _parse_json_lines(lines: Iterable[str], manifest: Path) -> Iterator[tuple[int, _Cells]]:
    for line_number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                row = {
                    _normalize_column_name(key): value for key, value in json.loads(line).items()
                }
            except (ValueError, AttributeError) as error:
                raise InputError(
                    f"{manifest} line {line_number} is not one JSON object: correct or remove it"
                ) from error
            yield line_number, row


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """Return the index of the first line with an audio column name, and its separator."""
    for index, line in enumerate(lines[:_MAX_HEADER_SEARCH_LINES]):
        separator = max("\t,;|", key=line.count)
        if not set(map(_normalize_column_name, line.split(separator))).isdisjoint(
            _COLUMN_ALIASES["audio"]
        ):
            return index, separator
    return None


def _parse_delimited_lines(lines: list[str], manifest: Path) -> Iterator[tuple[int, _Cells]]:
    if not (header_position := _find_header(lines)):
        raise InputError(f'{manifest} has no "audio" column: add a header like audio,text,language')
    header_index, separator = header_position
    # Common Voice does not escape quotation marks, which are often unpaired.
    quote = None if separator == "\t" else '"'
    body = (f"{line}\n" for line in lines[header_index:])
    reader = csv.reader(
        body, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True
    )
    try:
        header = [_normalize_column_name(name) for name in next(reader)]
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells, but {len(header)} columns")
            if any(cell.strip() for cell in cells):
                cells = [_unquote_cell(cell) if separator == "\t" else cell for cell in cells]
                yield header_index + reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        remedy = (
            f"enclose a cell that contains {separator!r} in quotation marks, and double those in it"
            if quote
            else "remove the tabs from its cells"
        )
        line_number = header_index + reader.line_num
        raise InputError(
            f"{manifest} line {line_number} cannot be parsed ({error}): {remedy}"
        ) from error


def _unquote_cell(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell
