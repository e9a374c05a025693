"""Partition the manifests of a directory, or the rows of a manifest, by split."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

from phoneprune_edge.speech.clips import Clip, remove_overlapping
from phoneprune_edge.speech.manifests import normalize_path, parse_clips
from phoneprune_edge.speech.splits import (
    TRAIN,
    Partition,
    classify_paths,
    classify_tables,
    get_default_split,
    parse_split,
)
from phoneprune_edge.speech.tables import Row, has_audio_column, read_rows
from phoneprune_runtime.audio.reading import is_audio_file
from phoneprune_runtime.errors import InputError

_logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv")
_MAIN_STEMS = ("manifest", "metadata")
_VALIDATED_STEM = "validated"  # Common Voice's table of all its splits


def partition_tables(
    paths: Sequence[Path], purpose: str | None, languages: Collection[str]
) -> list[Partition]:
    """Return the partitions of the manifests among a directory's `paths`; none without one."""
    audio_stems = {path.stem for path in paths if is_audio_file(path)}
    tables = [path for path in paths if _is_table(path, audio_stems)]
    stem_splits = classify_tables({table.stem for table in tables})
    splits = {
        table: stem_splits[table.stem]
        for table in tables
        if table.stem in stem_splits and _has_clips(table)
    }
    held_out = [table for table, split in splits.items() if split != TRAIN]
    if not held_out:
        partitions = []
        for table in _select_manifests(tables, list(splits), purpose):
            partitions += partition_rows(table, languages, default_split=splits.get(table))
        return partitions
    if purpose is None or TRAIN not in splits.values():
        unsplit = [table for table in tables if table not in splits]
        combined = _find_by_stem(unsplit, [*_MAIN_STEMS, _VALIDATED_STEM])
        splits = dict.fromkeys(combined or filter(_has_clips, unsplit), TRAIN) | splits
    partitions = []
    for table, split in splits.items():
        excluded_tables = held_out if split == purpose == TRAIN else []
        read_clips = partial(_read_table, table, excluded_tables, languages)
        partitions.append(Partition(str(table), split, table.parent, read_clips))
    return partitions


def partition_rows(
    manifest: Path, languages: Collection[str], default_split: str | None = None
) -> list[Partition]:
    """Group the rows by their split column, or else by the split directories of their audio."""
    if not (rows := list(read_rows(manifest))):
        raise InputError(f"{manifest} lists no clips")
    column_splits = {value: parse_split(value) for value in {row.split for row in rows}}
    directories = _get_directories(rows)
    directory_splits = classify_paths(set(directories))
    splits = [
        column_splits[row.split] or directory_splits[directory]
        for row, directory in zip(rows, directories, strict=True)
    ]
    default_split = default_split or get_default_split(splits)
    groups = defaultdict(list)
    for row, split in zip(rows, splits, strict=True):
        groups[split or default_split].append(row)
    held_out = [row for split in groups.keys() - {TRAIN, None} for row in groups[split]]
    partitions = []
    for split, group in groups.items():
        excluded_tables = [held_out] if split == TRAIN else []
        read_clips = partial(_parse_disjoint_clips, group, excluded_tables, languages)
        label = f"{len(group)} rows of {manifest}"
        partitions.append(Partition(label, split, manifest, read_clips))
    return partitions


def is_manifest(path: Path) -> bool:
    """Return whether `path` is a table with a standard manifest name or an audio column."""
    return _is_table(path, audio_stems=()) and (
        path.stem.lower() in _MAIN_STEMS or has_audio_column(path)
    )


def _select_manifests(
    tables: Sequence[Path], train_tables: list[Path], purpose: str | None
) -> list[Path]:
    """Return the tables to read in a directory that has no held-out table."""
    stems = _MAIN_STEMS if train_tables and purpose == TRAIN else (*_MAIN_STEMS, _VALIDATED_STEM)
    manifests = (
        _find_by_stem(tables, stems) or train_tables or list(filter(has_audio_column, tables))
    )
    if len(manifests) > 1 and not set(manifests) <= set(train_tables):
        names = " and ".join(table.name for table in manifests)
        raise InputError(f"{tables[0].parent} contains {names}: pass one of them")
    return manifests


def _is_table(path: Path, audio_stems: Collection[str]) -> bool:
    suffix, stem = path.suffix.lower(), path.stem.lower()
    if suffix == ".json":  # most JSON files are not manifests, such as per-recording metadata
        has_manifest_name = (
            "manifest" in stem or stem in _MAIN_STEMS or parse_split(stem) is not None
        )
        return (
            has_manifest_name
            and path.stem not in audio_stems
            and path.is_file()
            and has_audio_column(path)
        )
    return suffix in _TABLE_SUFFIXES and path.is_file()


def _has_clips(table: Path) -> bool:
    return has_audio_column(table) and any(row.audio for row in islice(read_rows(table), 1))


def _find_by_stem(tables: Sequence[Path], stems: Sequence[str]) -> list[Path]:
    """Return the tables with the first of `stems` that any has."""
    matches = ([table for table in tables if table.stem.lower() == stem] for stem in stems)
    return next(filter(None, matches), [])


def _get_directories(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    """Return each row's directory, without the common prefix of those outside the corpus."""
    names = [posixpath.dirname(posixpath.normpath(normalize_path(row.audio))) for row in rows]
    parts = {name: tuple(name.split("/")) for name in set(names)}
    external = {name for name in parts if Path(name).is_absolute() or parts[name][0] == ".."}
    levels = zip(*(parts[name] for name in external), strict=False)
    prefix_length = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return [parts[name][prefix_length:] if name in external else parts[name] for name in names]


def _read_table(table: Path, held_out: Sequence[Path], languages: Collection[str]) -> list[Clip]:
    return _parse_disjoint_clips(list(read_rows(table)), map(read_rows, held_out), languages)


def _parse_disjoint_clips(
    rows: Sequence[Row], held_out: Iterable[Iterable[Row]], languages: Collection[str]
) -> list[Clip]:
    """Return the clips of `rows` that overlap no row of any `held_out` table."""
    clips = parse_clips(rows, languages)
    file_names, excluded = {clip.audio.name for clip in clips}, []
    for table in held_out:  # only rows that may overlap, since the other audio may be absent
        candidates = [r for r in table if posixpath.basename(normalize_path(r.audio)) in file_names]
        excluded += parse_clips(candidates, languages)
    kept = remove_overlapping(clips, excluded)
    if overlap_count := len(clips) - len(kept):
        _logger.warning(
            "Excluded %d rows of %s that overlap a held-out split.", overlap_count, rows[0].manifest
        )
    return kept
