"""Compare ARTIFACT with float32 MODEL on excerpts of 1 to 3 s with noise and reverberation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from benchmarks.command import run_benchmark
from benchmarks.reference_alignments import require_alignment
from benchmarks.scoring import compare_with_baseline, format_error_ratio
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.conversion.float_reference import open_transcriber
from phoneprune_edge.evaluation.error_rates import get_metric_name
from phoneprune_edge.reporting.sections import format_rate
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.augmentation import augment_audio
from phoneprune_edge.speech.clips import Clip, group_by_language
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import Transcriber, Transcript
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.decoding.options import GREEDY_WITHOUT_VAD

_THREAD_COUNT = 2
_MIN_EXCERPT_SECONDS = 1
_PADDING_SAMPLES = SAMPLE_RATE // 5  # without speech, on each side


@dataclass(frozen=True)
class _Excerpt:
    samples: Samples
    reference: str


@click.command(help=__doc__)
@click.argument("model")
@click.argument("artifact", type=Path)
@click.argument("aligned_speech", type=Path, nargs=-1, required=True)
@click.option("--every", "stride", type=click.IntRange(1), default=1, help="Use every Nth clip.")
def main(model: str, artifact: Path, aligned_speech: tuple[Path, ...], stride: int) -> None:
    transcriber = Transcriber(artifact, _THREAD_COUNT)
    rng = np.random.default_rng(1)
    error_headers = ["source", "artifact", "ratio (95% interval)"]
    rows = [["", "excerpts", *error_headers, "source ms", "artifact ms"]]
    with open_transcriber(model, _THREAD_COUNT) as source:
        for language, clips in group_by_language(read_corpora(aligned_speech)).items():
            excerpts = [excerpt for clip in clips[::stride] if (excerpt := _cut_excerpt(clip, rng))]
            source_transcripts, transcripts = [], []
            for excerpt in track_progress(excerpts, language):
                source_transcripts.append(
                    source.transcribe(excerpt.samples, language, **GREEDY_WITHOUT_VAD)
                )
                transcripts.append(transcriber.transcribe(excerpt.samples, language))
            comparison = compare_with_baseline(
                [excerpt.reference for excerpt in excerpts],
                [transcript.text for transcript in transcripts],
                [transcript.text for transcript in source_transcripts],
                language,
            )
            rows.append(
                [
                    f"{language} {get_metric_name(language)}",
                    str(len(excerpts)),
                    format_rate(comparison.baseline_rate),
                    format_rate(comparison.model_rate),
                    format_error_ratio(comparison),
                    _format_mean_ms(source_transcripts),
                    _format_mean_ms(transcripts),
                ]
            )
    click.echo(format_table(rows))


def _cut_excerpt(clip: Clip, rng: np.random.Generator) -> _Excerpt | None:
    """Return the first words of `clip`, augmented, or None if they are too short."""
    all_words = require_alignment(clip.alignment)
    max_seconds = rng.uniform(1.5, 3)
    words = [word for word in all_words if word.end - all_words[0].start <= max_seconds]
    if not words or words[-1].end - words[0].start < _MIN_EXCERPT_SECONDS:
        return None
    start, end = int(words[0].start * SAMPLE_RATE), int(words[-1].end * SAMPLE_RATE)
    samples = np.pad(read_audio(clip.audio)[start:end], _PADDING_SAMPLES)
    return _Excerpt(augment_audio(samples, rng), " ".join(word.label for word in words))


def _format_mean_ms(transcripts: Sequence[Transcript]) -> str:
    latencies_seconds = [sum(transcript.timings.values()) for transcript in transcripts]
    return f"{1000 * np.mean(latencies_seconds):.0f}"


if __name__ == "__main__":
    run_benchmark(main)
