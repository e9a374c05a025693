"""Reference transcripts, and the library's paired comparison for speech that must have them."""

from collections.abc import Sequence

from phoneprune_edge.evaluation.comparison import PairedComparison, compare_hypotheses
from phoneprune_edge.speech.clips import Clip
from phoneprune_runtime import InputError


def list_references(clips: Sequence[Clip]) -> list[str]:
    return [clip.text or "" for clip in clips]


def compare_with_baseline(
    references: Sequence[str],
    hypotheses: Sequence[str],
    baseline_hypotheses: Sequence[str],
    language: str,
) -> PairedComparison:
    """Score both sets of hypotheses. Raise `InputError` if `references` have no words."""
    comparison = compare_hypotheses(references, hypotheses, baseline_hypotheses, language)
    if comparison is None:
        raise InputError(f"the {language} clips must have reference transcripts, got none")
    return comparison


def format_error_ratio(comparison: PairedComparison, digits: int = 3) -> str:
    ratio = comparison.error_ratio
    return ratio.format(digits=digits) if ratio else "-"
