"""The verdict for one language: from the tests for gross damage, then from a paired interval."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from phoneprune_edge.evaluation.comparison import PairedComparison, compare_hypotheses
from phoneprune_edge.evaluation.contrast_errors import count_errors_by_contrast
from phoneprune_edge.evaluation.damage import ClipTexts, find_gross_damage
from phoneprune_edge.evaluation.error_rates import count_errors, get_metric_name
from phoneprune_edge.evaluation.held_out import ValidationSet
from phoneprune_edge.evaluation.resampling import SIGNIFICANCE_LEVEL, compute_permutation_p_value
from phoneprune_edge.phonetics.contrasts import ContrastTable
from phoneprune_edge.results.validation import (
    UNSEEN_SPEAKERS,
    ChangedClip,
    ContrastResult,
    LanguageValidation,
    Verdict,
)

# Below these, a bootstrap interval is too narrow to trust.
_MIN_CLIP_COUNT, _MIN_ERROR_COUNT = 10, 30
_MIN_CLIPS_WITHOUT_PERMUTATION = 100  # below this, the interval alone fails undamaged models


@dataclass(frozen=True)
class Hypotheses:
    """Each model's text for each sample of one validation set."""

    source: list[str]  # float32, on the full window
    dense: list[str]
    built: list[str]
    control: list[str] | None = None  # from `transcribe_control`, if transcripts are missing


def validate_language(
    language: str,
    validation_set: ValidationSet,
    hypotheses: Hypotheses,
    max_loss: float,
    contrast_table: ContrastTable | None = None,
) -> LanguageValidation | None:
    """Score against the transcripts, or else the source's text. None means no words to score."""
    is_transcribed, references = validation_set.is_transcribed, hypotheses.source
    if is_transcribed:
        references = [sample.transcript or "" for sample in validation_set.samples]
    over_source = compare_hypotheses(references, hypotheses.built, hypotheses.source, language)
    over_dense = compare_hypotheses(references, hypotheses.built, hypotheses.dense, language)
    if over_source is None or over_dense is None:
        return None
    verdict, reason = _decide_verdict(language, validation_set, hypotheses, over_source, max_loss)
    contrasts = []
    if contrast_table:
        contrasts = _compare_contrasts(references, hypotheses, language, contrast_table)
    return LanguageValidation(
        language=language,
        clips=len(references),
        origin=validation_set.origin,
        metric=get_metric_name(language) if is_transcribed else "disagreement",
        source=over_source.baseline_rate if is_transcribed else None,
        dense=over_dense.baseline_rate,
        built=over_source.model_rate,
        over_source=over_source.error_ratio,
        over_dense=over_dense.error_ratio if is_transcribed else None,
        verdict=verdict,
        reason=reason,
        contrasts=contrasts,
        degraded_clips=sum(sample.degradation is not None for sample in validation_set.samples),
    )


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst of `verdicts`. None at all is inconclusive."""
    distinct = set(verdicts)
    if "failed" in distinct:
        return "failed"
    return "passed" if distinct == {"passed"} else "inconclusive"


def list_changed_clips(
    language: str, validation_set: ValidationSet, hypotheses: Hypotheses
) -> list[ChangedClip]:
    """Return the samples whose built and dense texts differ, by descending edit distance."""
    edit_counts = count_errors(hypotheses.dense, hypotheses.built, language).edits.tolist()
    rows = zip(validation_set.samples, hypotheses.dense, hypotheses.built, edit_counts, strict=True)
    changed = [
        ChangedClip(language, sample.name, sample.transcript, dense, built, edit_count)
        for sample, dense, built, edit_count in rows
        if edit_count
    ]
    return sorted(changed, key=lambda clip: -clip.edits)


def _decide_verdict(
    language: str,
    validation_set: ValidationSet,
    hypotheses: Hypotheses,
    comparison: PairedComparison,
    max_loss: float,
) -> tuple[Verdict, str]:
    controls = hypotheses.control or hypotheses.source
    rows = zip(validation_set.samples, hypotheses.source, controls, hypotheses.built, strict=True)
    clips = [
        ClipTexts(sample.transcript, source, control, built)
        for sample, source, control, built in rows
    ]
    if damage := find_gross_damage(clips, language, max_loss):
        return "failed", damage
    if len(clips) < _MIN_CLIP_COUNT:
        return "inconclusive", f"fewer than {_MIN_CLIP_COUNT} clips"
    if not validation_set.is_transcribed:
        return "inconclusive", "no transcripts"
    verdict, reason = _test_error_ratio(comparison, max_ratio=1 + max_loss)
    if verdict == "passed" and validation_set.origin != UNSEEN_SPEAKERS:
        return "inconclusive", f"within the limit, but on {validation_set.origin}"
    return verdict, reason


def _test_error_ratio(comparison: PairedComparison, max_ratio: float) -> tuple[Verdict, str]:
    built_errors, source_errors = comparison.model.edits, comparison.baseline.edits
    ratio, excess_errors = comparison.error_ratio, built_errors - max_ratio * source_errors
    if ratio is None or source_errors.sum() < _MIN_ERROR_COUNT:
        if excess_errors.sum() >= _MIN_ERROR_COUNT and _is_significant(excess_errors):
            counts = f"{built_errors.sum()} errors, against {source_errors.sum()}"
            return "failed", f"{counts} for the source model"
        return "inconclusive", f"the source model makes fewer than {_MIN_ERROR_COUNT} errors"
    if ratio.high <= max_ratio:
        return "passed", "the whole interval is within the limit"
    if ratio.low <= max_ratio:
        return "inconclusive", "the interval contains the limit"
    if len(excess_errors) >= _MIN_CLIPS_WITHOUT_PERMUTATION or _is_significant(excess_errors):
        estimate = f"{ratio.value:.2f}x the source's errors"
        return "failed", f"{estimate}, and the whole interval is over the limit"
    return (
        "inconclusive",
        "the interval is over the limit, but the permutation test is not significant",
    )


def _is_significant(excess_errors: NDArray[np.float64]) -> bool:
    return compute_permutation_p_value(excess_errors) <= SIGNIFICANCE_LEVEL


def _compare_contrasts(
    references: Sequence[str], hypotheses: Hypotheses, language: str, table: ContrastTable
) -> list[ContrastResult]:
    dense = count_errors_by_contrast(references, hypotheses.dense, language, table)
    built = count_errors_by_contrast(references, hypotheses.built, language, table)
    return [
        ContrastResult(name, phone_count, dense.errors[name], built.errors[name])
        for name, phone_count in sorted(dense.phones.items())
    ]
