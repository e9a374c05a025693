"""`transcribe` on files, to standard output or a directory. One failure does not stop a batch."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from phoneprune_edge.common.progress import AudioProgressBar, write_line
from phoneprune_runtime import InputError, Segment, Transcriber, Transcription
from phoneprune_runtime.artifact.directories import write_text_atomically
from phoneprune_runtime.audio.reading import is_audio_file
from phoneprune_runtime.decoding.options import DecodingOptions
from phoneprune_runtime.languages import LanguageRequest
from phoneprune_runtime.writers import STREAMING_FORMATS, render, render_segments

_STANDARD_INPUT = "-"


@dataclass(frozen=True)
class OutputOptions:
    format: str
    directory: Path | None  # None for standard output
    overwrite: bool
    subtitle_width: int | None


@dataclass(frozen=True)
class _Recording:
    source: str
    output_stem: Path  # relative to the output directory


def transcribe_files(
    transcriber: Transcriber,
    sources: Sequence[str],
    output: OutputOptions,
    language: LanguageRequest,
    audio_track: int | None,
    **decoding_options: Any,
) -> None:
    # An invalid option fails once, and not once for each file.
    transcriber.create_recognizer(language, DecodingOptions(**decoding_options))
    recordings = [recording for source in sources for recording in _find_recordings(source)]
    is_batch, failure_count = len(recordings) > 1, 0
    if is_batch and not output.directory and output.format not in ("txt", "json"):
        raise InputError(f"{output.format} holds one recording: pass -o DIRECTORY for a file each")
    for recording, stem in zip(recordings, _make_unique_stems(recordings), strict=True):
        try:
            path = _prepare_output_path(output, stem, recording)
            audio = sys.stdin.buffer if recording.source == _STANDARD_INPUT else recording.source
            transcription = transcriber.stream(
                audio, language, audio_track=audio_track, **decoding_options
            )
            _write_transcription(
                transcription, click.format_filename(recording.source), output, path
            )
        except (InputError, OSError) as error:
            if not is_batch or isinstance(error, BrokenPipeError):
                raise
            failure_count += 1
            write_line(f"error: {error}")
            if output.format == "txt" and not output.directory:
                click.echo()  # each recording keeps its line
    if failure_count:
        raise InputError(f"{failure_count} of {len(recordings)} recordings failed")


def _find_recordings(source: str) -> list[_Recording]:
    """Return `source` itself, or the audio files under it that are not hidden."""
    if source == _STANDARD_INPUT:
        return [_Recording(source, Path("stdin"))]
    root = Path(source)
    if not root.is_dir():
        return [_Recording(source, Path(root.stem))]
    relative_paths = (path.relative_to(root) for path in root.rglob("*") if is_audio_file(path))
    recordings = [
        _Recording(str(root / path), path.with_suffix(""))
        for path in sorted(relative_paths)
        if not any(part.startswith(".") for part in path.parts)
    ]
    if not recordings:
        raise InputError(f"{source} contains no audio or video files")
    return recordings


def _make_unique_stems(recordings: Sequence[_Recording]) -> Iterator[str]:
    """Yield each output stem, numbered if an earlier one equals it in any letter case."""
    used_stems: set[str] = set()
    last_numbers: dict[str, int] = {}
    for recording in recordings:
        stem = base_stem = str(recording.output_stem)
        while stem.casefold() in used_stems:
            last_numbers[base_stem] = last_numbers.get(base_stem, 1) + 1
            stem = f"{base_stem}-{last_numbers[base_stem]}"
        used_stems.add(stem.casefold())
        yield stem


def _prepare_output_path(output: OutputOptions, stem: str, recording: _Recording) -> Path | None:
    if output.directory is None:
        return None
    path = output.directory / f"{stem}.{output.format}"
    if os.path.lexists(path) and not output.overwrite:
        raise InputError(f"{path} exists, so {recording.source} is skipped: pass --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_transcription(
    transcription: Transcription, audio_name: str, output: OutputOptions, path: Path | None
) -> None:
    segments = _iterate_with_progress(transcription, audio_name)
    if output.format in STREAMING_FORMATS and path is None:
        if sys.stdout.isatty():  # the text itself shows progress, and a bar would overwrite it
            segments = iter(transcription)
        for text in render_segments(segments, output.format, output.subtitle_width):
            click.echo(text, nl=False)
    else:
        transcript = transcription.transcript(list(segments))
        text = render(transcript, output.format, output.subtitle_width, audio=audio_name)
        if path:
            write_text_atomically(path, text)
        else:
            click.echo(text, nl=False)
    for warning in transcription.warnings:
        write_line(f"warning: {warning}")


def _iterate_with_progress(transcription: Transcription, audio_name: str) -> Iterator[Segment]:
    with closing(AudioProgressBar(Path(audio_name).name)) as progress_bar:
        for segments in transcription.steps:
            progress_bar.update(
                transcription.position, transcription.audio.nominal_duration_seconds
            )
            yield from segments
