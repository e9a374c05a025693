"""Discover the clips of a corpus: from manifests, standard corpus layouts or plain audio files."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from phoneprune_edge.speech.clips import Clip, remove_duplicates, sort_by_recording
from phoneprune_edge.speech.manifest_splits import is_manifest, partition_rows, partition_tables
from phoneprune_edge.speech.sidecars import read_sidecar_clips
from phoneprune_edge.speech.splits import (
    TRAIN,
    Partition,
    classify_siblings,
    get_default_split,
    is_split_name,
    select_partitions,
)
from phoneprune_runtime.artifact.directories import DirectoryFormat
from phoneprune_runtime.audio.reading import is_audio_file
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.languages import UNDETERMINED, parse_languages

_logger = logging.getLogger(__name__)

MANIFEST_NAME = "manifest.jsonl"
ALIGNMENT_FORMAT = DirectoryFormat("alignment", "alignment.json", version=1)  # output of `align`
_MAX_LISTED_PARTITIONS = 6


@dataclass(frozen=True)
class _Request:
    purpose: str | None  # as in `select_partitions`
    languages: list[str]
    visited: set[Path] = field(default_factory=set)  # directories, to detect symlink cycles


def read_corpora(
    paths: Sequence[Path], languages: Sequence[str] = (), split: str | None = TRAIN
) -> list[Clip]:
    """Return the clips at `paths`, each file and span once; only those in `languages`, if given.

    If `languages` has one entry, unlabelled clips get that language; otherwise `UNDETERMINED`.
    In a corpus with splits, `split` selects "train" (calibration), "test" (evaluation) or, if
    None, all of them.
    """
    codes = parse_languages(languages)
    clips = []
    for path in paths:
        clips += _read_path(path, _Request(purpose=split, languages=codes))
    clips = remove_duplicates(clips)
    if codes:
        clips = _filter_languages(clips, codes)
    clips = sort_by_recording(clips)
    return fill_missing_language(clips, codes[0]) if len(codes) == 1 else clips


def fill_missing_language(clips: Sequence[Clip], language: str) -> list[Clip]:
    """Assign `language` to the clips whose language is `UNDETERMINED`."""
    return [
        replace(clip, language=language) if clip.language == UNDETERMINED else clip
        for clip in clips
    ]


def _filter_languages(clips: Sequence[Clip], codes: Sequence[str]) -> list[Clip]:
    """Return the clips that are unlabelled or in one of `codes`, and log the others."""
    accepted = {*codes, UNDETERMINED}
    if excluded := Counter(clip.language for clip in clips if clip.language not in accepted):
        counts = ", ".join(f"{count} {code}" for code, count in excluded.most_common())
        _logger.warning(
            "Excluded %d clips that are not in %s: %s.",
            excluded.total(),
            " or ".join(codes),
            counts,
        )
    return [clip for clip in clips if clip.language in accepted]


def _read_path(path: Path, request: _Request) -> list[Clip]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if is_audio_file(path):
        return read_sidecar_clips([path], _list_visible_paths(path.parent), speaker=None)
    if path.is_dir():
        partitions = _partition_directory(path, request, speaker=None)
        if not partitions:
            raise InputError(f"{path} contains no audio files and no manifest")
    else:
        partitions = partition_rows(path, request.languages)
    if not select_partitions(partitions, request.purpose):
        if path.is_dir() and not is_split_name(path.resolve().name):
            raise InputError(
                f"{path} contains only test splits ({_format_partitions(partitions)}), which are "
                "not used for calibration: add a training split, or pass that directory or "
                "manifest directly"
            )
        request = replace(request, purpose=None)  # the user passed the test split itself
    return _read_partitions(partitions, request.purpose)


def _read_partitions(partitions: Sequence[Partition], purpose: str | None) -> list[Clip]:
    selected = select_partitions(partitions, purpose)
    selected_ids = set(map(id, selected))
    if omitted := [partition for partition in partitions if id(partition) not in selected_ids]:
        stage = "calibration" if purpose == TRAIN else "evaluation"
        _logger.info("Excluded from %s: %s.", stage, _format_partitions(omitted))
    return [
        replace(clip, split=partition.split) if partition.split and not clip.split else clip
        for partition in selected
        for clip in partition.read_clips()
    ]


def _format_partitions(partitions: Sequence[Partition]) -> str:
    labels = [f"{p.label} ({p.split} split)" for p in partitions[:_MAX_LISTED_PARTITIONS]]
    remaining_count = len(partitions) - len(labels)
    return ", ".join(labels) + (f" and {remaining_count} more" if remaining_count else "")


def _partition_directory(
    directory: Path, request: _Request, speaker: str | None
) -> list[Partition]:
    if directory.resolve() in request.visited:
        return []
    request.visited.add(directory.resolve())
    paths = _list_visible_paths(directory)
    if partitions := partition_tables(paths, request.purpose, request.languages):
        return partitions
    if audio_paths := _list_audio_files(paths):
        read_clips = partial(read_sidecar_clips, audio_paths, paths, speaker)
        partitions.append(Partition(f"the audio in {directory}", None, directory, read_clips))
    children = [child for child in _list_subdirectories(paths) if _has_speech(child, set())]
    splits = classify_siblings([child.name for child in children])
    for child in children:
        if split := splits.get(child.name):
            read_split = partial(_read_split_directory, child, request)
            partitions.append(Partition(str(child), split, directory, read_split))
        else:
            partitions += _partition_directory(child, request, speaker=child.name)
    if not (default_split := get_default_split(splits.values())):
        return partitions
    return [p if p.split else replace(p, split=default_split, scope=directory) for p in partitions]


def _read_split_directory(directory: Path, request: _Request) -> list[Clip]:
    partitions = _partition_directory(directory, request, speaker=None)
    return _read_partitions(partitions, request.purpose)


def _has_speech(directory: Path, visited: set[Path]) -> bool:
    """Return whether `directory` contains an audio file or a manifest, at any depth."""
    if directory.resolve() in visited:
        return False
    visited.add(directory.resolve())
    paths = _list_visible_paths(directory)
    return any(is_audio_file(path) or is_manifest(path) for path in paths) or any(
        _has_speech(child, visited) for child in _list_subdirectories(paths)
    )


def _list_visible_paths(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.iterdir()) if path.name[0] != "."]


def _list_audio_files(paths: Sequence[Path]) -> list[Path]:
    """Return the audio files, except converted copies such as SA1.WAV.wav next to SA1.WAV."""
    audio_paths = [path for path in paths if is_audio_file(path)]
    names = {path.name for path in audio_paths}
    return [path for path in audio_paths if path.stem not in names]


def _list_subdirectories(paths: Sequence[Path]) -> list[Path]:
    """Return the directories, except outputs of `align`, which would duplicate their audio."""
    return [
        path
        for path in paths
        if path.is_dir() and not (path / ALIGNMENT_FORMAT.header_name).exists()
    ]
