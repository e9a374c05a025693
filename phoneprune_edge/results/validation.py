"""The result of validating a build on held-out speech.

Three models appear. `source` is the input checkpoint in float32 on the full window, `dense` is its
unpruned 8-bit artifact, and `built` is the artifact under validation.
"""

from dataclasses import dataclass
from typing import Literal

from phoneprune_edge.results.record import ConfidenceInterval, Record

Verdict = Literal["failed", "inconclusive", "passed"]
SpeechOrigin = Literal[
    "other speakers", "speakers that calibration may have heard", "synthetic speech"
]
UNSEEN_SPEAKERS: SpeechOrigin = "other speakers"
CALIBRATION_SPEAKERS: SpeechOrigin = "speakers that calibration may have heard"
SYNTHETIC_SPEECH: SpeechOrigin = "synthetic speech"


@dataclass(frozen=True)
class ContrastResult(Record):
    """Substitutions and deletions of one contrast's target phones."""

    name: str
    phones: int
    dense_errors: int
    built_errors: int


@dataclass(frozen=True)
class LanguageValidation(Record):
    """The error rates of one language, their paired ratios, and the verdict."""

    language: str
    clips: int
    origin: SpeechOrigin
    metric: str  # "WER" or "CER"; without transcripts, "disagreement" with the source model
    source: ConfidenceInterval | None  # None without transcripts
    dense: ConfidenceInterval
    built: ConfidenceInterval
    over_source: ConfidenceInterval | None  # built ÷ source; None if source makes no error
    over_dense: ConfidenceInterval | None  # built ÷ dense
    verdict: Verdict
    reason: str
    contrasts: list[ContrastResult]
    degraded_clips: int = 0  # those of `clips` with a simulated telephone line, codec or noise


@dataclass(frozen=True)
class ChangedClip(Record):
    """A clip that `built` transcribes differently from `dense`."""

    language: str
    name: str
    reference: str | None
    dense: str
    built: str
    edits: int  # the edit distance between `dense` and `built`


@dataclass(frozen=True)
class StageLatency(Record):
    """Mean milliseconds for one clip."""

    encoder: float  # including the log-mel features
    decoder: float
    total: float
    retried: int  # clips that needed fallback decoding
    includes_retried: bool = False  # whether the means include those clips


@dataclass(frozen=True)
class ValidationSummary(Record):
    """The part of a validation that quotes no speech."""

    verdict: Verdict
    max_loss: float  # the tolerated relative increase in error rate
    languages: list[LanguageValidation]
    unchecked: list[str]  # languages without held-out speech
    dense_size_bytes: int
    dense_ms: StageLatency | None
    built_ms: StageLatency | None
    timed_seconds: float  # the mean duration of the timed clips
    threads: int


@dataclass(frozen=True)
class ValidationReport(ValidationSummary):
    """A validation with its most changed clips, which are never stored in an artifact."""

    changed: list[ChangedClip]


@dataclass(frozen=True)
class StoredValidation(ValidationSummary):
    """A validation as the manifest stores it."""

    goal: str  # a preset's name, "budget" or "sparsity"
    expected_loss: float | None  # as in `BuildAttempt`
    earlier_attempts: list[str]
