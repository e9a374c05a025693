"""The results of evaluating a model, and of verifying an artifact in its host."""

from dataclasses import dataclass

from phoneprune_edge.results.record import ConfidenceInterval, Record
from phoneprune_runtime.profiling import LatencySummary


@dataclass(frozen=True)
class ModelScore(Record):
    """One model's error rate and latency on one language."""

    error: ConfidenceInterval
    latency_ms: LatencySummary  # from samples in memory to text


@dataclass(frozen=True)
class BaselineResult(Record):
    """A baseline's score, and the paired ratio of the model's errors to its errors."""

    name: str
    score: ModelScore
    error_ratio: ConfidenceInterval | None  # None if the baseline makes no error


@dataclass(frozen=True)
class LanguageEvaluation(Record):
    """The scores of the model and of each baseline on one language."""

    language: str
    clips: int
    metric: str  # "WER" or "CER"
    model: ModelScore
    baseline: ModelScore | None  # this and `error_ratio` repeat the first of `baselines`
    error_ratio: ConfidenceInterval | None
    baselines: list[BaselineResult]


@dataclass(frozen=True)
class EvaluationReport(Record):
    """The scores on each language that has reference text."""

    languages: list[LanguageEvaluation]


@dataclass(frozen=True)
class LanguageVerification(Record):
    """How a host's hypotheses compare with the source model's on one language."""

    language: str
    metric: str  # "WER" or "CER"
    clips: int
    same_texts: int  # clips with equal hypotheses after normalization
    disagreement: ConfidenceInterval  # the error rate with the source's hypotheses as references
    latency_ms: LatencySummary
    source_error: ConfidenceInterval | None  # these three use the clips that have a transcript
    error: ConfidenceInterval | None
    error_ratio: ConfidenceInterval | None
    failure: str | None  # why this language fails verification, if it does
    degraded_clips: int = 0  # those of `clips` with a simulated telephone line, codec or noise


@dataclass(frozen=True)
class HostDifference(Record):
    """A clip that the host transcribes differently from the source model."""

    audio: str
    source: str
    host: str


@dataclass(frozen=True)
class VerificationReport(Record):
    """An artifact in its host, against the source model in float32."""

    target: str
    host: str  # its name and version
    source: str
    languages: list[LanguageVerification]
    most_changed: list[HostDifference]
