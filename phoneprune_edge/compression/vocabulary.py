"""Trim the vocabulary to some languages. Every byte token stays, so any text can be encoded."""

import unicodedata
from collections import Counter
from dataclasses import fields, replace
from itertools import islice

import numpy as np
import wordfreq
from numpy.typing import NDArray

from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_edge.common.progress import track_progress
from phoneprune_export.arrays import FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import EMBEDDING, PROJECTION
from phoneprune_runtime.artifact.vocabulary import Vocabulary

_LATIN = "LATIN"
_MAX_WORD_COUNT = 120_000  # of each word list
_MIN_TOKEN_FREQUENCY = 1e-7  # one English word in 10,000 is then encoded in smaller pieces
_ENGLISH_LOANWORD_FRACTION = 0.02  # names and terms, in every other language
# A script with fewer tokens is always kept: it costs nothing, and is often another script's marks.
_MIN_TRIMMED_SCRIPT_TOKENS = 30
_MIN_SCRIPT_FRACTION = 0.003  # of a language's tokens; less is taken for recognition errors
_MIN_LATIN_FRACTION = 0.25  # of a language's tokens, for it to count as written in Latin script
_KEPT_TOKEN_FREQUENCY = 1e-12  # of a token that is kept although no word list has it


def load_or_compute_token_frequencies(statistics: CalibrationStatistics) -> list[float]:
    """Return `compute_token_frequencies` for the pseudo-labels, from the cache if possible."""

    def compute_frequencies() -> list[float]:
        token_ids = {
            language: [token_id for clip in clips for token_id in clip.tokens]
            for language, clips in statistics.compute_pseudo_labels().items()
        }
        return compute_token_frequencies(statistics.checkpoint, token_ids)

    return statistics.cache.get_or_compute_json("frequencies", compute_frequencies)


def estimate_token_usage(statistics: CalibrationStatistics) -> FloatArray:
    """Return each token's probability: the mean of the calibration speech's and the word lists'."""
    listed = np.array(load_or_compute_token_frequencies(statistics), np.float32)
    predicted = statistics.compute_kfac_factors().load_embedding_statistics().token_probabilities
    return (predicted.cpu().numpy() + listed / listed.sum()) / 2


def compute_token_frequencies(
    checkpoint: Checkpoint, observed_token_ids: dict[str, list[int]]
) -> list[float]:
    """Return each token's frequency in word lists, or 0 if the languages can do without it.

    `observed_token_ids` are the model's outputs in each language, which show the scripts in use.
    Only Latin script is shared by so many languages that its tokens are selected by frequency.
    """
    vocabulary, pieces = checkpoint.vocabulary, checkpoint.vocabulary.list_pieces()
    texts = [piece.decode(errors="ignore") for piece in pieces]
    token_scripts = [set(map(_get_script, filter(str.isalpha, text))) for text in texts]
    kept_scripts, language_weights = _select_scripts(checkpoint, token_scripts, observed_token_ids)
    frequencies = np.zeros(len(pieces))
    if any(len(text) > 1 for text in texts):  # a byte-level vocabulary has nothing to select
        for language in sorted(language_weights.keys() & wordfreq.available_languages().keys()):
            frequencies += language_weights[language] * _count_word_list(vocabulary, language)
    is_kept = frequencies >= _MIN_TOKEN_FREQUENCY
    for token_id, scripts in enumerate(token_scripts):
        is_latin_letter = scripts == {_LATIN} and len(texts[token_id].strip()) == 1
        if scripts <= kept_scripts or len(pieces[token_id]) == 1 or is_latin_letter:
            is_kept[token_id] = True
    is_kept[checkpoint.special_tokens.end :] = True  # including those that a fine-tune added
    for token_ids in observed_token_ids.values():
        is_kept[token_ids] = True
    for token_id in np.flatnonzero(is_kept).tolist():  # BPE reaches a token only through its merges
        is_kept[vocabulary.apply_bpe(pieces[token_id])[1]] = True
    return (frequencies.clip(min=_KEPT_TOKEN_FREQUENCY) * is_kept).tolist()


def trim_vocabulary(checkpoint: Checkpoint, kept_token_ids: NDArray[np.intp]) -> Checkpoint:
    """Renumber the kept tokens in order, which preserves BPE ranks and consecutive timestamps."""
    new_ids = {old_id: new_id for new_id, old_id in enumerate(kept_token_ids.tolist())}
    special_tokens, pieces = checkpoint.special_tokens, checkpoint.vocabulary.list_pieces()
    special_ids = {f.name: getattr(special_tokens, f.name) for f in fields(special_tokens)}
    new_special_ids = {
        name: new_ids[old_id] for name, old_id in special_ids.items() if isinstance(old_id, int)
    }
    language_ids = {code: new_ids[old_id] for code, old_id in special_tokens.languages.items()}
    tables = {
        name: weight[kept_token_ids]
        for name, weight in checkpoint.weights.items()
        if name in (EMBEDDING, PROJECTION)
    }

    def renumber(token_ids: list[int]) -> list[int]:
        return [new_ids[token_id] for token_id in token_ids if token_id in new_ids]

    return replace(
        checkpoint,
        weights=checkpoint.weights | tables,
        vocabulary=Vocabulary.from_pieces([pieces[old_id] for old_id in new_ids]),
        special_tokens=replace(special_tokens, **new_special_ids, languages=language_ids),
        suppress_tokens=renumber(checkpoint.suppress_tokens),
        begin_suppress_tokens=renumber(checkpoint.begin_suppress_tokens),
        source_token_ids=list(new_ids),
    )


def _select_scripts(
    checkpoint: Checkpoint, token_scripts: list[set[str]], observed_token_ids: dict[str, list[int]]
) -> tuple[set[str], dict[str, float]]:
    """Return the scripts whose tokens all stay, and the weight of each Latin-script word list."""
    script_sizes = Counter(script for scripts in token_scripts for script in scripts)
    kept_scripts = {s for s, size in script_sizes.items() if size < _MIN_TRIMMED_SCRIPT_TOKENS}
    language_weights = {"en": _ENGLISH_LOANWORD_FRACTION}
    for language, token_ids in observed_token_ids.items():
        counts = Counter(script for token_id in token_ids for script in token_scripts[token_id])
        total = counts.total()
        kept_scripts |= {s for s, count in counts.items() if count >= _MIN_SCRIPT_FRACTION * total}
        if counts[_LATIN] >= _MIN_LATIN_FRACTION * total:
            language_weights["en" if checkpoint.special_tokens.always_translates else language] = 1
    if language_weights.keys() <= wordfreq.available_languages().keys():
        return kept_scripts - {_LATIN}, language_weights
    return kept_scripts | {_LATIN}, language_weights


def _count_word_list(vocabulary: Vocabulary, language: str) -> NDArray[np.float64]:
    """Return each token's occurrences per word of `language`."""
    totals = [0.0] * len(vocabulary.get_text_mask())
    words = list(islice(wordfreq.get_frequency_dict(language).items(), _MAX_WORD_COUNT))
    for word, frequency in track_progress(words, f"Counting token frequencies ({language})"):
        # The list has lower case only, and any word may be a name.
        for spelling, fraction in (
            (f" {word}", 0.6),
            (f" {word.capitalize()}", 0.3),
            (f" {word.upper()}", 0.02),
            (word, 0.02),
            (word.capitalize(), 0.02),
        ):
            for token_id in vocabulary.encode(spelling):
                totals[token_id] += fraction * frequency
    return np.array(totals)


def _get_script(letter: str) -> str:
    return unicodedata.name(letter, "UNNAMED").split()[0]
