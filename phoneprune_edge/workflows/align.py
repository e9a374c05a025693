"""`align`: forced alignment of words and phones, written as TextGrids."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from phoneprune_edge.common.staging import stage_directory
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.languages import apply_default_languages
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.phonetics.alignment import write_alignment
from phoneprune_edge.phonetics.g2p import G2P_LANGUAGES
from phoneprune_edge.results.alignment import AlignmentReport
from phoneprune_edge.speech.clips import Clip, group_by_language
from phoneprune_edge.speech.corpus import ALIGNMENT_FORMAT, MANIFEST_NAME, read_corpora
from phoneprune_edge.speech.forced_alignment import align_clips
from phoneprune_edge.speech.language_detection import detect_languages
from phoneprune_edge.speech.manifests import write_manifest
from phoneprune_edge.workflows import arguments
from phoneprune_edge.workflows.arguments import (
    DEFAULT_ALIGNMENT_MODEL,
    OneOrMoreLanguages,
    OneOrMorePaths,
    PathLike,
)
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.artifact.manifest import is_artifact
from phoneprune_runtime.languages import UNDETERMINED


def align_speech(
    speech: OneOrMorePaths,
    output_directory: PathLike,
    *,
    languages: OneOrMoreLanguages = (),
    model: PathLike = DEFAULT_ALIGNMENT_MODEL,
) -> AlignmentReport:
    """Write a TextGrid of words and phones for each clip, and a manifest that lists them.

    Args:
        speech: Audio directories, corpora or manifests.
        output_directory: A new or empty directory, or an earlier output with no edited TextGrid.
            It is replaced atomically.
        languages: Align only these. By default, every language of `speech`.
        model: A checkpoint or an artifact. It is loaded only for a clip that lacks its text or
            language, or is longer than 30 s.

    Returns:
        The number of aligned clips in each language, and the clips that could not be aligned.

    Raises:
        OptionError: An argument is invalid.
        DestinationError: The finished output could not replace `output_directory`.
        InputError: No clip can be aligned, or the model or `output_directory` cannot be used.
    """
    speech_paths = arguments.parse_paths("speech", speech, is_required=True)
    output_path = arguments.parse_path("output_directory", output_directory)
    codes = arguments.parse_language_codes(languages)
    model_name = arguments.parse_model("model", model)

    with stage_directory(
        output_path, ALIGNMENT_FORMAT, precondition=lambda: _require_unedited(output_path)
    ) as staging:
        get_transcriber = cache(
            lambda: _load_transcriber(model_name, codes, staging.scratch_directory)
        )
        clips = [replace(c, alignment=None) for c in read_corpora(speech_paths, codes, split=None)]
        clips, candidates = apply_default_languages(SourceModel(model_name), clips, codes)
        if any(clip.language == UNDETERMINED for clip in clips):
            clips = detect_languages(clips, get_transcriber(), candidates)
        if not clips:
            raise InputError(f"there is no {'/'.join(candidates) or 'audible'} speech to align")
        file_names, aligned = _name_textgrids(clips), []
        for language_clips in group_by_language(clips).values():
            for alignment in align_clips(language_clips, get_transcriber):
                path = staging.output_directory / file_names[alignment.clip]
                write_alignment(alignment.words, alignment.end_seconds, path)
                aligned.append(alignment.clip)
        if not aligned:
            raise InputError(f"{clips[0].audio} has no speech, or too much text for its duration")
        rows = [replace(c, audio=c.audio.resolve(), alignment=Path(file_names[c])) for c in aligned]
        rows.sort(key=lambda clip: (clip.audio, clip.offset))
        write_manifest(rows, staging.output_directory / MANIFEST_NAME)
        ALIGNMENT_FORMAT.write_header(staging.output_directory, {})
    counts = {language: len(group) for language, group in group_by_language(aligned).items()}
    return AlignmentReport(
        aligned=counts,
        transcribed=sum(clip.text is None for clip in aligned),
        read_by_letter=sorted(set(counts) - set(G2P_LANGUAGES)),
        unaligned=sorted(f"{clip.audio}{clip.span_label}" for clip in set(clips) - set(aligned)),
    )


def _load_transcriber(model: str, languages: list[str], scratch_directory: Path) -> Transcriber:
    if is_artifact(Path(model)):
        return Transcriber(model)
    baseline = BaselineModel(SourceModel(model), scratch_directory)
    baseline.prepare(languages)
    return baseline.create_transcriber()


def _require_unedited(directory: Path) -> None:
    """Refuse to replace a TextGrid that a user has corrected."""
    if edited := ALIGNMENT_FORMAT.find_modified_files(directory):
        raise InputError(
            f"{directory / edited[0]} has been edited: choose a new or empty directory"
        )


def _name_textgrids(clips: Sequence[Clip]) -> dict[Clip, str]:
    """Name each after its audio and span, with directories and suffix if stems collide."""
    paths_by_stem = defaultdict(set)
    for clip in clips:
        paths_by_stem[clip.audio.stem.casefold()].add(clip.audio)
    root = os.path.commonpath([clip.audio.resolve().parent for clip in clips])
    names = {}
    for clip in clips:
        is_unique = len(paths_by_stem[clip.audio.stem.casefold()]) == 1
        parts = [clip.audio.stem] if is_unique else clip.audio.resolve().relative_to(root).parts
        names[clip] = f"{'%'.join(parts)}{clip.span_label}.TextGrid"
    return names
