"""Detect gross damage with tests that hold on any number of clips, with or without transcripts.

A bootstrap over clips is uninformative on a sample of one or two. These tests instead compare error
counts with a fixed model of an undamaged model: an overdispersed binomial count of errors, and
rare outlier clips that loop or give no text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, lgamma, log, sqrt

import numpy as np
from numpy.typing import NDArray

from phoneprune_edge.evaluation.error_rates import count_errors, get_metric_name, split_units
from phoneprune_edge.evaluation.resampling import SIGNIFICANCE_LEVEL
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_MIN_ERROR_GROWTH = 0.2  # relative to the source's errors; `max_loss` applies if it is larger
_DISAGREEMENT_GROWTH = 0.5  # relative to the control's disagreement with the source
_ERROR_MARGIN = 0.1  # errors per reference unit, beyond that growth
_Z_SCORE = 2
_MIN_CLIPS_TO_TRIM = 5  # from this sample size, the worst clip is taken for an outlier
_OUTLIER_PROBABILITY = 0.01  # that an undamaged model loses half of a clip
_MIN_OUTLIER_FRACTION = 0.05  # of the clips
_UNRELATED_ERROR_RATE = 0.85  # that of a text unrelated to the reference
_MAX_LENGTH_RATIO = 3  # output length over expected length
_CONTROL_DELAY_SAMPLES = SAMPLE_RATE // 100  # half of an encoder frame
_CONTROL_NOISE_GAIN = 0.03  # 30 dB below the signal


@dataclass(frozen=True)
class ClipTexts:
    """One clip's texts. `control` is read only if there is no transcript."""

    transcript: str | None
    source: str
    control: str  # see `transcribe_control`
    built: str


@dataclass(frozen=True)
class _Metric:
    unit_name: str
    burst_length: int  # units that one misrecognition changes: the count's overdispersion
    window_length: int  # units in 30 s of speech, which bounds the errors of one loop
    disagreement_margin: float  # replaces `_ERROR_MARGIN` without a transcript


_METRICS = {"WER": _Metric("words", 2, 100, 0.12), "CER": _Metric("characters", 4, 250, 0.17)}


@dataclass(frozen=True)
class _Counts:
    """Per clip. Errors are capped at the reference length, so a loop weighs as one lost clip."""

    lengths: NDArray[np.int64]
    baseline_errors: NDArray[np.int64]
    built_errors: NDArray[np.int64]
    tolerated_errors: NDArray[np.float64]  # the most that an undamaged model makes on average


def transcribe_control(source: Transcriber, samples: Samples, language: str) -> str:
    """Return the source model's text for a slightly delayed and noisy copy of `samples`.

    Its disagreement with the text for `samples` measures how unstable the source itself is. It is
    decoded with the built model's default options, so it also omits non-speech and retries loops.
    """
    delayed = np.pad(samples, (_CONTROL_DELAY_SAMPLES, 0))
    noise = np.random.default_rng(0).standard_normal(len(delayed), np.float32)
    return source.transcribe(delayed + _CONTROL_NOISE_GAIN * delayed.std() * noise, language).text


def find_gross_damage(clips: Sequence[ClipTexts], language: str, max_loss: float) -> str | None:
    """Return a description of the damage, or None if chance and `max_loss` explain the errors."""
    metric = _METRICS[get_metric_name(language)]
    counts = _count_clip_errors(clips, language, max_loss, metric)
    return (
        _find_degenerate_output(clips, language, metric)
        or _find_excess_errors(counts, metric)
        or _find_excess_outliers(counts, metric)
    )


def _select_reference(clip: ClipTexts) -> str:
    return clip.source if clip.transcript is None else clip.transcript


def _select_baseline(clip: ClipTexts) -> str:
    return clip.control if clip.transcript is None else clip.source


def _count_clip_errors(
    clips: Sequence[ClipTexts], language: str, max_loss: float, metric: _Metric
) -> _Counts:
    references = list(map(_select_reference, clips))
    baseline = count_errors(references, list(map(_select_baseline, clips)), language)
    built = count_errors(references, [clip.built for clip in clips], language)
    baseline_errors, built_errors = np.minimum([baseline.edits, built.edits], built.lengths)
    has_transcript = [clip.transcript is not None for clip in clips]
    growth = np.where(has_transcript, max(max_loss, _MIN_ERROR_GROWTH), _DISAGREEMENT_GROWTH)
    margin = np.where(has_transcript, _ERROR_MARGIN, metric.disagreement_margin)
    tolerated_errors = (1 + growth) * baseline_errors + margin * built.lengths
    return _Counts(built.lengths, baseline_errors, built_errors, tolerated_errors)


def _find_degenerate_output(
    clips: Sequence[ClipTexts], language: str, metric: _Metric
) -> str | None:
    """Test output lengths, which show damage on short clips and with a poor source model too."""
    speech_count = empty_count = overlong_count = 0
    for clip in clips:
        texts = clip.built, _select_reference(clip), _select_baseline(clip)
        built_length, *expected_lengths = (len(split_units(text, language)) for text in texts)
        if min(expected_lengths):
            speech_count += 1
            empty_count += built_length == 0
            max_length = _MAX_LENGTH_RATIO * max(expected_lengths) + metric.burst_length
            overlong_count += built_length > max_length
    if 2 * (empty_count + overlong_count) <= speech_count:
        return None
    symptom_counts = {"empty": empty_count, "overlong": overlong_count}
    symptoms = [symptom for symptom, count in symptom_counts.items() if count]
    return (
        f"{' or '.join(symptoms)} output on {empty_count + overlong_count} of {speech_count} clips"
    )


def _find_excess_errors(counts: _Counts, metric: _Metric) -> str | None:
    """Test the pooled error count, less what one outlier clip can add to it."""
    excess = counts.built_errors - counts.baseline_errors
    weights = np.ones(len(excess))
    if len(excess) >= _MIN_CLIPS_TO_TRIM and excess.max() > 0:
        weights[excess.argmax()] = max(1 - metric.window_length / excess.max(), 0)
    length, baseline, built, tolerated = (
        float(weights @ values)
        for values in (
            counts.lengths,
            counts.baseline_errors,
            counts.built_errors,
            counts.tolerated_errors,
        )
    )
    if built <= _compute_error_bound(length, baseline, tolerated, metric):
        return None
    total = counts.lengths.sum()
    return (
        f"{counts.built_errors.sum() / total:.0%} of {total} {metric.unit_name} differ from the "
        f"reference, against {counts.baseline_errors.sum() / total:.0%} for the source model"
    )


def _find_excess_outliers(counts: _Counts, metric: _Metric) -> str | None:
    """Test the number of clips that lost half of their text, which pooling would dilute."""
    # One clip's baseline is a noisy estimate, so the pooled rate is its floor.
    pooled_rate = counts.tolerated_errors.sum() / max(counts.lengths.sum(), 1)
    rows = zip(
        counts.lengths,
        counts.baseline_errors,
        counts.built_errors,
        np.maximum(counts.tolerated_errors, pooled_rate * counts.lengths),
        strict=True,
    )
    outlier_count = sum(
        2 * (built - baseline) >= length
        and built > _compute_error_bound(length, baseline, tolerated, metric)
        for length, baseline, built, tolerated in rows
    )
    clip_count = int(np.count_nonzero(counts.lengths))
    if (
        outlier_count < _MIN_OUTLIER_FRACTION * clip_count
        or _compute_outlier_p_value(outlier_count, clip_count) > SIGNIFICANCE_LEVEL
    ):
        return None
    return f"{outlier_count} of {clip_count} clips lost at least half of their {metric.unit_name}"


def _compute_error_bound(
    length: float, baseline_errors: float, tolerated_errors: float, metric: _Metric
) -> float:
    """Return the error count in `length` units that an undamaged model almost never exceeds."""
    if not length:
        return 0
    # Losing half of what the baseline gets right is damage, however poor the baseline is.
    mean = min(tolerated_errors, (baseline_errors + length) / 2)
    variance = metric.burst_length * mean * max(1 - mean / length, 0)
    bound = mean + _Z_SCORE * sqrt(variance) + metric.burst_length
    if 2 * baseline_errors > length:
        return bound
    # In a short sample the bound can exceed `length`, which would let an unrelated text pass.
    return min(
        bound, max(_UNRELATED_ERROR_RATE * length, baseline_errors + 2 * metric.burst_length)
    )


def _compute_outlier_p_value(outlier_count: int, clip_count: int) -> float:
    """Return the binomial probability of `outlier_count` or more outliers in `clip_count` clips."""
    return sum(
        exp(
            lgamma(clip_count + 1)
            - lgamma(count + 1)
            - lgamma(clip_count - count + 1)
            + count * log(_OUTLIER_PROBABILITY)
            + (clip_count - count) * log(1 - _OUTLIER_PROBABILITY)
        )
        for count in range(outlier_count, clip_count + 1)
    )
