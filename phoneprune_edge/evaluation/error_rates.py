"""WER and CER after Whisper's text normalizers, with bootstrap intervals over clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import jiwer
import numpy as np
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from phoneprune_edge.evaluation.resampling import Counts, bootstrap_mean_ratio
from phoneprune_edge.results.record import ConfidenceInterval
from phoneprune_runtime.languages import UNSPACED_LANGUAGES

_CER_LANGUAGES = UNSPACED_LANGUAGES | {"ko"}  # Korean spacing varies between writers
_ENGLISH_NORMALIZER = EnglishTextNormalizer()
# Combining marks are vowels in Indic scripts; without them most errors there would go uncounted.
_BASIC_NORMALIZER = BasicTextNormalizer(preserve_marks=True)


@dataclass(frozen=True)
class ErrorCounts:
    """Each clip's edit distance and reference length, in words or characters."""

    edits: Counts
    lengths: Counts

    def compute_rate(self) -> ConfidenceInterval:
        return bootstrap_mean_ratio([(self.edits, self.lengths)])


def normalize_text(text: str, language: str) -> str:
    return (_ENGLISH_NORMALIZER if language == "en" else _BASIC_NORMALIZER)(text)


def get_metric_name(language: str) -> str:
    return "CER" if language in _CER_LANGUAGES else "WER"


def split_units(text: str, language: str) -> list[str]:
    """Return the normalized words of `text`, or its characters if the metric is CER."""
    words = normalize_text(text, language).split()
    return list("".join(words)) if language in _CER_LANGUAGES else words


def count_errors(
    references: Sequence[str], hypotheses: Sequence[str], language: str
) -> ErrorCounts:
    edits, lengths = [], []
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        reference_units = split_units(reference, language)
        hypothesis_units = split_units(hypothesis, language)
        result = jiwer.process_words(" ".join(reference_units), " ".join(hypothesis_units))
        edits.append(result.substitutions + result.deletions + result.insertions)
        lengths.append(len(reference_units))
    return ErrorCounts(np.array(edits), np.array(lengths))
