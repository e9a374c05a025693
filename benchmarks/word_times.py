"""Compare word timestamps with the word tier of a corpus's reference alignments."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.command import run_benchmark
from benchmarks.reference_alignments import require_alignment
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.phonetics.alignment import Word as AlignedWord
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import Transcriber, Word

_THREAD_COUNT = 2
_TOLERANCE_SECONDS = 0.1005  # 100 ms, and a margin for rounding


class TimestampError(NamedTuple):
    """A word's timestamps minus those of its reference."""

    start_seconds: float
    end_seconds: float


def compute_timestamp_errors(
    words: Sequence[Word], reference_words: Sequence[AlignedWord]
) -> list[TimestampError]:
    """Return the errors of the `words` whose spelling matches a reference word."""
    spellings = [_normalize_spelling(word.text) for word in words]
    reference_spellings = [_normalize_spelling(word.label) for word in reference_words]
    matcher = SequenceMatcher(None, spellings, reference_spellings, autojunk=False)
    errors = []
    for block in matcher.get_matching_blocks():
        for offset in range(block.size):
            word, reference = words[block.a + offset], reference_words[block.b + offset]
            errors.append(TimestampError(word.start - reference.start, word.end - reference.end))
    return errors


def _normalize_spelling(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _format_accuracy(errors: Sequence[TimestampError]) -> list[str]:
    start_fraction, end_fraction = (np.abs(errors) <= _TOLERANCE_SECONDS).mean(axis=0)
    return [str(len(errors)), f"{start_fraction:.1%}", f"{end_fraction:.1%}"]


@click.command(help=__doc__)
@click.argument("speech", type=Path)
@click.argument("artifacts", type=Path, nargs=-1, required=True)
def main(speech: Path, artifacts: tuple[Path, ...]) -> None:
    alignments = [
        (clip, require_alignment(clip.alignment))
        for clip in read_corpora([speech])
        if clip.alignment
    ]
    word_count = sum(len(reference_words) for _, reference_words in alignments)
    rows = [["", "words", "matched", "start within 100 ms", "end within 100 ms"]]
    for artifact in artifacts:
        transcriber = Transcriber(artifact, _THREAD_COUNT)
        all_errors = []
        errors_by_speaker: dict[str | None, list[TimestampError]] = defaultdict(list)
        for clip, reference_words in track_progress(alignments, artifact.name):
            words = transcriber.transcribe(clip.audio, clip.language).words
            errors = compute_timestamp_errors(words, reference_words)
            all_errors += errors
            errors_by_speaker[clip.speaker] += errors
        rows.append([artifact.name, str(word_count), *_format_accuracy(all_errors)])
        for speaker, errors in errors_by_speaker.items():
            rows.append([f"  {speaker}", "", *_format_accuracy(errors)])
    click.echo(format_table(rows))


if __name__ == "__main__":
    run_benchmark(main)
