"""Measure a live stream in 32 ms chunks: its errors against offline decoding, and its latency."""

from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import click
import numpy as np

from benchmarks.command import run_benchmark
from benchmarks.scoring import compare_with_baseline, format_error_ratio, list_references
from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.reporting.sections import format_rate
from phoneprune_edge.reporting.text import format_table
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_runtime import LiveStream, Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.reading import read_audio
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES
from phoneprune_runtime.live import DEFAULT_PAUSE_SECONDS

_THREAD_COUNT = 2
_EXTRA_SILENCE_SECONDS = 0.5  # after the pause that ends the last utterance


@dataclass(frozen=True)
class _FinalResult:
    text: str
    latency_seconds: float  # from the arrival of the chunk that ended the utterance


@click.command(help=__doc__)
@click.argument("artifact", type=Path)
@click.argument("speech", type=Path)
@click.option("--every", "stride", type=click.IntRange(1), default=1, help="Use every Nth clip.")
@click.option("--pause", "pause_seconds", default=DEFAULT_PAUSE_SECONDS, show_default=True)
@click.option("--partials/--no-partials", default=True)
def main(artifact: Path, speech: Path, stride: int, pause_seconds: float, partials: bool) -> None:
    transcriber = Transcriber(artifact, _THREAD_COUNT)
    clips = read_corpora([speech])[::stride]
    silence_samples = int((pause_seconds + _EXTRA_SILENCE_SECONDS) * SAMPLE_RATE)
    offline_hypotheses, live_hypotheses, latencies_ms = [], [], []
    compute_seconds = audio_seconds = 0.0
    for clip in track_progress(clips, "Streaming"):
        samples = read_audio(clip.audio)
        offline_hypotheses.append(transcriber.transcribe(samples, clip.language).text)
        stream = transcriber.live(clip.language, pause=pause_seconds, partials=partials)
        start_time = perf_counter()
        results = _stream_audio(stream, np.pad(samples, (0, silence_samples)))
        compute_seconds += perf_counter() - start_time
        audio_seconds += stream.position
        live_hypotheses.append(" ".join(result.text for result in results))
        latencies_ms += [1000 * result.latency_seconds for result in results]

    comparison = compare_with_baseline(
        list_references(clips), live_hypotheses, offline_hypotheses, clips[0].language
    )
    rates = [format_rate(comparison.baseline_rate), format_rate(comparison.model_rate)]
    percentiles = [f"{ms:.0f} ms" for ms in np.percentile(latencies_ms, [50, 95, 100])]
    rows = [
        ["clips, utterances", f"{len(clips)}, {len(latencies_ms)}"],
        ["error rate: offline, live", ", ".join(rates)],
        ["live ÷ offline", format_error_ratio(comparison)],
        ["endpoint to final text: p50, p95, max", ", ".join(percentiles)],
        ["compute time ÷ audio duration", f"{compute_seconds / audio_seconds:.0%}"],
    ]
    click.echo(format_table(rows))


def _stream_audio(stream: LiveStream, samples: Samples) -> list[_FinalResult]:
    """Feed `samples` on a simulated real-time clock, and return the final results.

    The clock skips idle time. A chunk that arrives during the processing of another is delayed.
    """
    results = []
    clock_seconds = 0.0
    for offset in range(0, len(samples), VAD_FRAME_SAMPLES):
        arrival_seconds = (offset + VAD_FRAME_SAMPLES) / SAMPLE_RATE
        start_time = perf_counter()
        updates = stream.feed(samples[offset : offset + VAD_FRAME_SAMPLES])
        clock_seconds = max(clock_seconds, arrival_seconds) + perf_counter() - start_time
        latency_seconds = clock_seconds - arrival_seconds
        results += [
            _FinalResult(update.text, latency_seconds) for update in updates if update.final
        ]
    return results


if __name__ == "__main__":
    run_benchmark(main)
