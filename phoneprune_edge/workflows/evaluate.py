"""`evaluate`: error rate and latency on transcribed speech, alone or against baselines."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from time import perf_counter

from phoneprune_edge.common.progress import track_progress
from phoneprune_edge.conversion.float_reference import open_transcriber
from phoneprune_edge.evaluation.comparison import PairedComparison
from phoneprune_edge.evaluation.error_rates import count_errors, get_metric_name
from phoneprune_edge.results.evaluation import (
    BaselineResult,
    EvaluationReport,
    LanguageEvaluation,
    ModelScore,
)
from phoneprune_edge.speech.clips import Clip, group_by_language, read_clip
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.workflows import arguments
from phoneprune_edge.workflows.arguments import OneOrMoreLanguages, OneOrMorePaths, PathLike
from phoneprune_runtime import InputError, Transcriber
from phoneprune_runtime.languages import UNDETERMINED, require_language
from phoneprune_runtime.profiling import LatencySummary

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ModelOutputs:
    hypotheses: list[str] = field(default_factory=list)
    latencies_seconds: list[float] = field(default_factory=list)


def evaluate_model(
    model: PathLike,
    speech: OneOrMorePaths,
    *,
    languages: OneOrMoreLanguages = (),
    baselines: OneOrMorePaths = (),
    threads: int | None = None,
) -> EvaluationReport:
    """Measure WER or CER and latency in each language, with 95% bootstrap intervals.

    Args:
        model: An artifact, or a checkpoint, which runs in float32 on the full window.
        speech: Corpora or manifests with transcripts. Of a corpus with splits, the test split.
        languages: Score only these. By default, every language of `speech`.
        baselines: Other artifacts or checkpoints. Each gets a paired error ratio.
        threads: The thread count. By default, the physical cores, at most 4.

    Returns:
        One result for each language. `to_dict()["languages"]` is the output of `evaluate --json`.

    Raises:
        OptionError: An argument is invalid.
        InputError: No clip has a transcript, a model lacks a language, or a file cannot be used.
    """
    model_name = arguments.parse_model("model", model)
    speech_paths = arguments.parse_paths("speech", speech, is_required=True)
    codes = arguments.parse_language_codes(languages)
    baseline_names = arguments.parse_models("baselines", baselines)
    thread_count = arguments.parse_thread_count(threads)

    all_clips = read_corpora(speech_paths, codes, split="test")
    clips = [clip for clip in all_clips if clip.text is not None]
    if not clips:
        raise InputError(f'no {"/".join(codes) or "listed"} clip has a "text" to score against')
    if excluded_count := len(all_clips) - len(clips):
        _logger.warning(
            'Excluded %d of %d clips, which have no "text".', excluded_count, len(all_clips)
        )
    with ExitStack() as stack:
        transcriber = stack.enter_context(open_transcriber(model_name, thread_count))
        baseline_transcribers = {
            name: stack.enter_context(open_transcriber(name, thread_count))
            for name in baseline_names
        }
        groups = group_by_language([_fill_language(clip, transcriber) for clip in clips])
        for evaluated in (transcriber, *baseline_transcribers.values()):
            for language in groups:
                require_language(language, evaluated.manifest.languages)
        results = [
            result
            for language_clips in groups.values()
            if (result := _evaluate_language(language_clips, transcriber, baseline_transcribers))
        ]
    if not results:
        raise InputError(f"the transcript of {clips[0].audio} has no words, nor has any other")
    return EvaluationReport(results)


def _fill_language(clip: Clip, transcriber: Transcriber) -> Clip:
    """The metric depends on the language, so the model under test must not detect it."""
    if clip.language != UNDETERMINED:
        return clip
    if len(transcriber.manifest.languages) > 1:
        raise InputError(f"{clip.audio} has no language label: pass one --language")
    return replace(clip, language=transcriber.manifest.languages[0])


def _evaluate_language(
    clips: Sequence[Clip], model: Transcriber, baselines: Mapping[str, Transcriber]
) -> LanguageEvaluation | None:
    """Return None if the transcripts have no words."""
    language, references = clips[0].language, [clip.text or "" for clip in clips]
    model_outputs, *baseline_outputs = _transcribe_interleaved(clips, [model, *baselines.values()])
    model_errors = count_errors(references, model_outputs.hypotheses, language)
    if not model_errors.lengths.any():
        _logger.warning("The %s clips have no words to score against.", language)
        return None
    results = []
    for name, outputs in zip(baselines, baseline_outputs, strict=True):
        baseline_errors = count_errors(references, outputs.hypotheses, language)
        comparison = PairedComparison(model_errors, baseline_errors)
        latency = LatencySummary.from_seconds(outputs.latencies_seconds)
        score = ModelScore(comparison.baseline_rate, latency)
        results.append(BaselineResult(name, score, comparison.error_ratio))
    latency = LatencySummary.from_seconds(model_outputs.latencies_seconds)
    return LanguageEvaluation(
        language=language,
        clips=len(clips),
        metric=get_metric_name(language),
        model=ModelScore(model_errors.compute_rate(), latency),
        baseline=results[0].score if results else None,
        error_ratio=results[0].error_ratio if results else None,
        baselines=results,
    )


def _transcribe_interleaved(
    clips: Sequence[Clip], transcribers: Sequence[Transcriber]
) -> list[_ModelOutputs]:
    """Run every model on each clip before the next, so that changes in load slow them alike."""
    outputs = [_ModelOutputs() for _ in transcribers]
    for clip in track_progress(clips, f"Evaluating ({clips[0].language})"):
        samples = read_clip(clip)
        for transcriber, model_outputs in zip(transcribers, outputs, strict=True):
            start_time = perf_counter()
            model_outputs.hypotheses.append(transcriber.transcribe(samples, clip.language).text)
            model_outputs.latencies_seconds.append(perf_counter() - start_time)
    return outputs
