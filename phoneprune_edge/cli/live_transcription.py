"""`transcribe --live`: raw PCM or the microphone in, a line for each utterance out."""

import json
import select
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import click

from phoneprune_edge.cli.interruption import defer_first_interrupt
from phoneprune_runtime import InputError, Transcriber, Update
from phoneprune_runtime.audio.microphone import capture_microphone

_READ_BYTES = 1 << 20
_POLL_SECONDS = 0.1
_CONTAINER_SIGNATURES = (b"RIFF", b"fLaC", b"OggS", b"ID3")
_CLEAR_LINE = "\r\x1b[K"


def transcribe_live(
    transcriber: Transcriber,
    sources: Sequence[str],
    output_format: str,
    sample_rate: int,
    channels: int,
    **options: Any,
) -> None:
    if output_format not in ("txt", "json"):
        raise InputError(f"--live supports the formats txt and json, got {output_format}")
    if list(sources) not in ([], ["-"]):
        raise InputError("--live reads standard input or the microphone, and takes no file")
    has_partials = output_format == "json" or sys.stderr.isatty()
    stream = transcriber.live(
        sample_rate=sample_rate, channels=channels, partials=has_partials, **options
    )
    is_piped = bool(sources) or not sys.stdin.isatty()
    # Ctrl-C is the usual way to stop, so it ends the input and all received audio is transcribed.
    with defer_first_interrupt() as is_interrupted:
        chunks = (
            _read_standard_input(is_interrupted)
            if is_piped
            else capture_microphone(sample_rate, channels, is_interrupted)
        )
        for chunk in chunks:
            for update in stream.feed(chunk):
                _print_update(update, output_format)
        for update in stream.finish():
            _print_update(update, output_format)


def _read_standard_input(should_stop: Callable[[], bool]) -> Iterator[bytes]:
    """Yield whatever has arrived, so that a backlog is decoded in one step."""
    is_first, is_last = True, False
    while not is_last:
        is_last = should_stop()  # one more read drains the pipe
        if not _wait_for_input(0 if is_last else _POLL_SECONDS):
            continue
        if not (chunk := sys.stdin.buffer.read1(_READ_BYTES)):  # type: ignore[union-attr]
            return
        if is_first and (chunk.startswith(_CONTAINER_SIGNATURES) or chunk[4:8] == b"ftyp"):
            raise InputError("standard input contains an audio file: --live takes raw 16-bit PCM")
        is_first = False
        yield chunk


def _wait_for_input(timeout: float) -> bool:
    """Return whether to read standard input now."""
    try:
        return bool(select.select([sys.stdin], [], [], timeout)[0])
    except (OSError, ValueError):  # a Windows pipe or an in-memory stream: the read itself waits
        return timeout > 0


def _print_update(update: Update, output_format: str) -> None:
    is_terminal = output_format != "json" and sys.stderr.isatty()
    for warning in update.warnings:
        click.echo(f"{_CLEAR_LINE if is_terminal else ''}warning: {warning}", err=True)
    if output_format == "json":
        click.echo(json.dumps({"text": update.text, **asdict(update)}, ensure_ascii=False))
        return
    if is_terminal:
        width = shutil.get_terminal_size().columns // (1 if update.text.isascii() else 2) - 1
        click.echo(_CLEAR_LINE + ("" if update.final else update.text[-width:]), err=True, nl=False)
    if update.final and update.text:
        click.echo(update.text)
