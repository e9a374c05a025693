"""Time artifacts on a few validation clips."""

from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import fmean

from phoneprune_edge.evaluation.held_out import ValidationSet
from phoneprune_edge.results.validation import StageLatency
from phoneprune_edge.speech.clips import interleave_groups
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import WINDOW_SAMPLES, Samples

TimedClip = tuple[Samples, str]  # audio and language

_TIMED_CLIP_COUNT = 15


def select_timed_clips(validation_sets: Mapping[str, ValidationSet]) -> list[TimedClip]:
    """Return the first window of a few samples, round-robin over the languages."""
    clips_by_language = [
        [(sample.audio[:WINDOW_SAMPLES], language) for sample in validation_set.samples]
        for language, validation_set in validation_sets.items()
    ]
    return list(islice(interleave_groups(clips_by_language), _TIMED_CLIP_COUNT))


def measure_latency(
    clips: Sequence[TimedClip], transcribers: Sequence[Transcriber], include_retried: bool = True
) -> list[StageLatency]:
    """Time `transcribers` after one warm-up clip, interleaved so that load slows them alike.

    Without `include_retried`, the means omit each clip that was retried, unless all were.
    """
    for transcriber in transcribers:
        transcriber.transcribe(*clips[0])
    runs = [[transcriber.transcribe(*clip) for transcriber in transcribers] for clip in clips]
    single_pass_runs = [run for run in runs if not any(result.retries for result in run)]
    include_retried = include_retried or not single_pass_runs
    latencies = []
    for index in range(len(transcribers)):
        timings = [run[index].timings for run in (runs if include_retried else single_pass_runs)]
        latency = StageLatency(
            encoder=1000 * fmean(seconds["encoder"] for seconds in timings),
            decoder=1000 * fmean(seconds["decoder"] for seconds in timings),
            total=1000 * fmean(sum(seconds.values()) for seconds in timings),
            retried=sum(run[index].retries > 0 for run in runs),
            includes_retried=include_retried,
        )
        latencies.append(latency)
    return latencies
