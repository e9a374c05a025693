"""Measure the error rate of each artifact with each decoding option, relative to the first."""

from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import click
import wordfreq

from benchmarks.command import run_benchmark
from benchmarks.scoring import compare_with_baseline, format_error_ratio, list_references
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.reporting.sections import format_rate
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.reading import read_audio

_THREAD_COUNT = 2
_RARE_ZIPF_FREQUENCY = 3  # once in a million words


@click.command(help=__doc__)
@click.argument("speech", type=Path)
@click.argument("artifacts", type=Path, nargs=-1, required=True)
@click.option("--every", "stride", type=click.IntRange(1), default=1, help="Use every Nth clip.")
def main(speech: Path, artifacts: tuple[Path, ...], stride: int) -> None:
    clips = read_corpora([speech])[::stride]
    language = clips[0].language
    audio = [read_audio(clip.audio) for clip in clips]
    references = list_references(clips)
    previous_references = references[-1:] + references[:-1]
    rare_words = [_list_rare_words(text, language) for text in references]
    conditions: dict[str, list[dict[str, Any]]] = {  # the options of each clip
        "greedy": [{}] * len(clips),
        "beam 5": [{"beam_size": 5}] * len(clips),
        "another clip as prompt": [{"prompt": text.capitalize()} for text in previous_references],
        "rare words as hotwords": [{"hotwords": words} for words in rare_words],
    }
    transcribers = {artifact.name: Transcriber(artifact, _THREAD_COUNT) for artifact in artifacts}
    rows = [["", "error rate", "errors ÷ first", "rare word recall", "mean ms"]]
    for condition, clip_options in conditions.items():
        requests = list(zip(audio, clip_options, strict=True))
        baseline_hypotheses: list[str] = []
        for name, transcriber in transcribers.items():
            start_time = perf_counter()
            hypotheses = [
                transcriber.transcribe(samples, language, **options).text
                for samples, options in track_progress(requests, name)
            ]
            mean_ms = 1000 * (perf_counter() - start_time) / len(clips)
            baseline_hypotheses = baseline_hypotheses or hypotheses
            comparison = compare_with_baseline(
                references, hypotheses, baseline_hypotheses, language
            )
            rows.append(
                [
                    f"{condition}, {name}",
                    format_rate(comparison.model_rate),
                    format_error_ratio(comparison, digits=2),
                    _format_recall(rare_words, hypotheses),
                    f"{mean_ms:.0f}",
                ]
            )
    click.echo(format_table(rows))


def _list_rare_words(text: str, language: str) -> list[str]:
    return [
        word
        for word in text.lower().split()
        if wordfreq.zipf_frequency(word, language) < _RARE_ZIPF_FREQUENCY
    ]


def _format_recall(expected_words: Sequence[list[str]], hypotheses: Sequence[str]) -> str:
    recalled_count = 0
    for words, hypothesis in zip(expected_words, hypotheses, strict=True):
        recalled_count += sum(word in hypothesis.lower() for word in words)
    return f"{recalled_count} of {sum(map(len, expected_words))}"


if __name__ == "__main__":
    run_benchmark(main)
