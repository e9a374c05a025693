"""Errors on the phones that the contrast tables target."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from phoneprune_edge.evaluation.error_rates import ErrorCounts, normalize_text
from phoneprune_edge.phonetics.contrasts import ContrastTable, Triphone, list_triphones
from phoneprune_edge.phonetics.g2p import run_g2p


@dataclass(frozen=True)
class ContrastCounts:
    """By contrast name. A phone counts for every contrast that targets it."""

    phones: Counter[str]
    errors: Counter[str]


@dataclass(frozen=True)
class _TargetPhone:
    contrast_names: list[str]
    is_error: bool  # substituted or deleted


def count_contrast_errors(
    references: Sequence[str], hypotheses: Sequence[str], language: str, table: ContrastTable
) -> ErrorCounts:
    """Return each clip's target phones, and how many of them were substituted or deleted."""
    error_counts, phone_counts = [], []
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        phones = list(_score_target_phones(reference, hypothesis, language, table))
        error_counts.append(sum(phone.is_error for phone in phones))
        phone_counts.append(len(phones))
    return ErrorCounts(np.array(error_counts), np.array(phone_counts))


def count_errors_by_contrast(
    references: Sequence[str], hypotheses: Sequence[str], language: str, table: ContrastTable
) -> ContrastCounts:
    counts = ContrastCounts(Counter(), Counter())
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        for phone in _score_target_phones(reference, hypothesis, language, table):
            counts.phones.update(phone.contrast_names)
            if phone.is_error:
                counts.errors.update(phone.contrast_names)
    return counts


def _score_target_phones(
    reference: str, hypothesis: str, language: str, table: ContrastTable
) -> Iterator[_TargetPhone]:
    """Both texts go through G2P first, so a homophone is no error."""
    reference_triphones = _convert_to_triphones(reference, language)
    edits = Levenshtein.editops(
        [table.get_phoneme(triphone.center) for triphone in reference_triphones],
        [table.get_phoneme(t.center) for t in _convert_to_triphones(hypothesis, language)],
    )
    error_indices = {edit.src_pos for edit in edits if edit.tag != "insert"}
    for index, triphone in enumerate(reference_triphones):
        names = [c.name for c in table.contrasts if table.matches_pattern(c.target, triphone)]
        if names:
            yield _TargetPhone(names, is_error=index in error_indices)


def _convert_to_triphones(text: str, language: str) -> list[Triphone]:
    words = run_g2p(normalize_text(text, language), language)
    return [triphone for word in words for triphone in list_triphones(word.phones)]
