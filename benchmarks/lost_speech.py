"""Count deleted sentences, errors in mixed-language audio, and text for unsupported languages.

ENGLISH is transcribed speech with speaker labels. Each of OTHERS is mixed with it if the artifact
has that language; otherwise its clips that produce text are counted.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import click
import numpy as np
from rapidfuzz.distance import Levenshtein

from benchmarks.command import run_benchmark
from benchmarks.scoring import format_error_ratio
from phoneprune_edge.evaluation.comparison import PairedComparison
from phoneprune_edge.evaluation.error_rates import ErrorCounts, split_units
from phoneprune_edge.speech.clips import Clip, group_by_language, read_clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_RMS_LEVEL = 0.05
_MIN_DELETED_FRACTION = 0.6  # of a sentence's words, for the sentence to count as deleted
_REPLY_PAUSE_SECONDS = 0.5
_SENTENCES_PER_MIXED_FILE = 6
_MIXED_PAUSES_SECONDS = (0.5, 3)
_MAX_MIXED_ENGLISH_SECONDS = 12


@dataclass(frozen=True)
class Sentence:
    clip: Clip
    samples: Samples  # normalized to `_RMS_LEVEL`

    @property
    def text(self) -> str:
        return self.clip.text or ""

    @property
    def duration_seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


@dataclass(frozen=True)
class _DeletionCase:
    sentences: list[Sentence]
    last_gain_db: float = 0
    prompt: str = ""


def load_sentences(clips: Sequence[Clip]) -> list[Sentence]:
    """Read the `clips` that have a transcript, at equal loudness."""
    sentences = []
    for clip in clips:
        if clip.text:
            samples = read_clip(clip)
            sentences.append(Sentence(clip, samples * (_RMS_LEVEL / samples.std())))
    return sentences


def concatenate_sentences(
    sentences: Sequence[Sentence], pause_seconds: float, last_gain_db: float = 0
) -> Samples:
    pause_samples = round(pause_seconds * SAMPLE_RATE)
    parts = [np.pad(sentence.samples, (0, pause_samples)) for sentence in sentences]
    parts[-1] *= 10 ** (last_gain_db / 20)
    return np.concatenate(parts).clip(-1, 1)


def split_mixed_units(text: str) -> list[str]:
    """Return the normalized English words of `text`, and the characters of any other script."""
    units = []
    for span in re.findall(r"[\x00-\x7f’]+|[^\x00-\x7f’]+", text):
        units += split_units(span, "en" if span[0].isascii() else "ko")
    return units


def has_deleted_sentence(sentences: Sequence[Sentence], hypothesis: str) -> bool:
    """Return whether `hypothesis` omits most of the words of any of `sentences`."""
    references = [split_mixed_units(sentence.text) for sentence in sentences]
    reference_units = [unit for units in references for unit in units]
    edits = Levenshtein.editops(reference_units, split_mixed_units(hypothesis))
    deleted_indices = {edit.src_pos for edit in edits if edit.tag == "delete"}
    start = 0
    for units in references:
        deleted_count = len(deleted_indices.intersection(range(start, start + len(units))))
        if deleted_count >= _MIN_DELETED_FRACTION * len(units):
            return True
        start += len(units)
    return False


def sample_reply_pairs(sentences: Sequence[Sentence], pair_count: int) -> Iterator[list[Sentence]]:
    """Yield a sentence of 4 to 9 s, followed by a reply of under 4 s by another speaker."""
    rng = Random(0)
    replies = [sentence for sentence in sentences if sentence.duration_seconds < 4]
    for _ in range(pair_count):
        reply = rng.choice(replies)
        candidates = [
            sentence
            for sentence in sentences
            if sentence.clip.speaker != reply.clip.speaker and 4 <= sentence.duration_seconds <= 9
        ]
        yield [rng.choice(candidates), reply]


def report_deleted_sentences(
    transcriber: Transcriber, english: list[Sentence], file_count: int
) -> None:
    pairs = list(sample_reply_pairs(english, file_count))
    next_pairs = pairs[1:] + pairs[:1]
    conditions = {
        "a reply at -10 dB": [_DeletionCase(pair, last_gain_db=-10) for pair in pairs],
        "a reply, after a prompt": [
            _DeletionCase(pair, prompt=next_pair[0].text.capitalize())
            for pair, next_pair in zip(pairs, next_pairs, strict=True)
        ],
        "a repeated sentence": [
            _DeletionCase([pair[index % 2]] * 2) for index, pair in enumerate(pairs)
        ],
    }
    for name, cases in conditions.items():
        deletion_count = 0
        for case in cases:
            samples = concatenate_sentences(case.sentences, _REPLY_PAUSE_SECONDS, case.last_gain_db)
            hypothesis = transcriber.transcribe(samples, "en", prompt=case.prompt).text
            deletion_count += has_deleted_sentence(case.sentences, hypothesis)
        click.echo(f"{name}: {deletion_count} of {len(cases)} files have a deleted sentence")


def report_mixed_errors(
    transcriber: Transcriber, english: list[Sentence], other: list[Sentence], file_count: int
) -> None:
    """Compare files of alternating languages with their sentences alone, each with its language."""
    rng = Random(0)
    short_english = [
        sentence for sentence in english if sentence.duration_seconds <= _MAX_MIXED_ENGLISH_SECONDS
    ]
    pools = [short_english, other]
    files = []
    for file_index in range(file_count):
        turns = range(file_index, file_index + _SENTENCES_PER_MIXED_FILE)
        files.append([rng.choice(pools[turn % 2]) for turn in turns])

    separate_hypotheses = [_transcribe_separately(transcriber, sentences) for sentences in files]
    baseline = _count_mixed_errors(files, separate_hypotheses)
    for pause_seconds in _MIXED_PAUSES_SECONDS:
        hypotheses = [
            transcriber.transcribe(concatenate_sentences(sentences, pause_seconds)).text
            for sentences in files
        ]
        comparison = PairedComparison(_count_mixed_errors(files, hypotheses), baseline)
        click.echo(
            f"en and {other[0].clip.language}, pauses of {pause_seconds} s: "
            f"{comparison.model_rate.value:.2%} against {comparison.baseline_rate.value:.2%}, "
            f"ratio {format_error_ratio(comparison, digits=2)}"
        )


def _transcribe_separately(transcriber: Transcriber, sentences: Sequence[Sentence]) -> str:
    return " ".join(
        transcriber.transcribe(sentence.samples, sentence.clip.language).text
        for sentence in sentences
    )


def _count_mixed_errors(files: list[list[Sentence]], hypotheses: list[str]) -> ErrorCounts:
    edits, lengths = [], []
    for sentences, hypothesis in zip(files, hypotheses, strict=True):
        reference_units = split_mixed_units(" ".join(sentence.text for sentence in sentences))
        edits.append(Levenshtein.distance(reference_units, split_mixed_units(hypothesis)))
        lengths.append(len(reference_units))
    return ErrorCounts(np.array(edits), np.array(lengths))


def report_text_fraction(transcriber: Transcriber, name: str, clips: Sequence[Clip]) -> None:
    text_count = sum(bool(transcriber.transcribe(read_clip(clip)).text) for clip in clips)
    click.echo(f"{name}: text for {text_count} of {len(clips)} clips")


@click.command(help=__doc__)
@click.argument("artifact", type=Path)
@click.argument("english_speech", metavar="ENGLISH", type=Path)
@click.argument("others", type=Path, nargs=-1)
@click.option(
    "--files",
    "file_count",
    default=40,
    help="Files for each condition. Mixed-language conditions use a quarter as many.",
)
@click.option("--threads", "thread_count", type=int)
def main(
    artifact: Path,
    english_speech: Path,
    others: tuple[Path, ...],
    file_count: int,
    thread_count: int | None,
) -> None:
    transcriber = Transcriber(artifact, thread_count)
    english = load_sentences(read_corpora([english_speech]))
    report_deleted_sentences(transcriber, english, file_count)
    for corpus in others:
        for language, clips in group_by_language(read_corpora([corpus])).items():
            if language != "en" and language in transcriber.manifest.languages:
                report_mixed_errors(transcriber, english, load_sentences(clips), file_count // 4)
            else:
                report_text_fraction(transcriber, corpus.name, clips)


if __name__ == "__main__":
    run_benchmark(main)
