"""Score each phrase of a window for each language, from Whisper's distribution after SOT."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.artifact.vocabulary import SpecialTokens
from phoneprune_runtime.audio.phrases import accumulate_speech_seconds, find_phrase_boundaries
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.decoding.language_tracking import NEW_LANGUAGE_PENALTY, LanguageScores
from phoneprune_runtime.decoding.utterance import Utterance
from phoneprune_runtime.inference.engine import Floats

_REJECTION_MARGIN_NATS = 3
# About a second of speech. The text of a single word often has low confidence.
_MIN_SUSPECT_WEIGHT = 0.4
_MIN_WEIGHT = 1e-6  # so that a window without speech still has a most probable language
_FULL_WEIGHT_SECONDS = 1.5  # of speech; the weight of a shorter phrase is quadratic in its length
_MIN_PAUSE_SECONDS = 0.2
_MIN_PHRASE_SECONDS = 1.0  # of speech


@dataclass(frozen=True)
class PhraseEvidence:
    """The output of language identification for each phrase of one window."""

    boundaries: list[int]  # in VAD frames
    weights: NDArray[np.float64]
    logprobs: LanguageScores  # of every language in the vocabulary


def split_into_phrases(window: Window) -> list[int]:
    """Return the boundaries, in VAD frames, of the phrases that each get a language."""
    return find_phrase_boundaries(window, _MIN_PAUSE_SECONDS, _MIN_PHRASE_SECONDS)


def make_evidence(
    special_tokens: SpecialTokens, window: Window, boundaries: list[int], sot_logprobs: Floats
) -> PhraseEvidence:
    """Weight the phrases of `window`. `sot_logprobs` has the shape [phrases, vocabulary]."""
    speech_seconds = np.diff(accumulate_speech_seconds(window)[boundaries])
    # Whisper is overconfident about the language of a single word.
    weights = np.minimum(speech_seconds / _FULL_WEIGHT_SECONDS, 1) ** 2
    if special_tokens.no_speech is not None:
        # Music and noise have no language. Speech often has a no-speech probability of up to 0.5.
        no_speech_probs = np.exp(sot_logprobs[:, special_tokens.no_speech])
        weights *= (2 - 2 * no_speech_probs).clip(max=1)
    logprobs = sot_logprobs[:, list(special_tokens.languages.values())].astype(np.float64)
    return PhraseEvidence(boundaries, weights.clip(min=_MIN_WEIGHT), logprobs)


class LanguageScorer:
    """Scores the `candidates` among `languages`, which are all languages in the vocabulary.

    If `rejection_threshold` is set, the other languages together form one more class. An utterance
    whose log odds of that class exceed the threshold gets a `suspected_language`, and an isolated
    phrase is assigned to the class at `_REJECTION_MARGIN_NATS` above the threshold.
    """

    def __init__(
        self, languages: list[str], candidates: list[str], rejection_threshold: float | None
    ) -> None:
        self.candidates = candidates
        self._rejection_threshold = rejection_threshold
        self._other_languages = [code for code in languages if code not in candidates]
        indices = {code: index for index, code in enumerate(languages)}
        self._candidate_indices = [indices[code] for code in candidates]
        self._other_indices = [indices[code] for code in self._other_languages]

    def compute_scores(self, evidence: PhraseEvidence) -> LanguageScores:
        """Return weighted log probabilities: a column for each candidate, then any other class."""
        scores = evidence.logprobs[:, self._candidate_indices]
        if self._rejection_threshold is not None:
            offset = self._rejection_threshold + _REJECTION_MARGIN_NATS - NEW_LANGUAGE_PENALTY
            scores = np.column_stack([scores, self._compute_other_logprobs(evidence) - offset])
        return scores * evidence.weights[:, None]

    def make_utterance(
        self, window: Window, column: int, evidence: PhraseEvidence, phrases: slice
    ) -> Utterance:
        """Return the utterance for a run of `phrases` that is assigned to this score `column`."""
        if column == len(self.candidates):
            return Utterance(window, self._find_best_other_language(evidence, phrases))
        probability = _average_probabilities(evidence, phrases, self._candidate_indices)[column]
        suspected_language = None
        if self._is_suspect(column, evidence, phrases):
            suspected_language = self._find_best_other_language(evidence, phrases)
        return Utterance(
            window, self.candidates[column], round(float(probability), 3), suspected_language
        )

    def _is_suspect(self, column: int, evidence: PhraseEvidence, phrases: slice) -> bool:
        if self._rejection_threshold is None:
            return False
        candidate_logprobs = evidence.logprobs[phrases, self._candidate_indices[column]]
        other_logprobs = self._compute_other_logprobs(evidence)[phrases]
        weights = evidence.weights[phrases]
        log_odds = weights @ (other_logprobs - candidate_logprobs) / max(weights.sum(), 1)
        return bool(log_odds > self._rejection_threshold and weights.sum() >= _MIN_SUSPECT_WEIGHT)

    def _find_best_other_language(self, evidence: PhraseEvidence, phrases: slice) -> str:
        probabilities = _average_probabilities(evidence, phrases, self._other_indices)
        return self._other_languages[int(probabilities.argmax())]

    def _compute_other_logprobs(self, evidence: PhraseEvidence) -> NDArray[np.float64]:
        """Return each phrase's log probability of any language that is not a candidate."""
        return np.logaddexp.reduce(evidence.logprobs[:, self._other_indices], axis=1)


def _average_probabilities(
    evidence: PhraseEvidence, phrases: slice, language_indices: list[int]
) -> NDArray[np.float64]:
    """Return the softmax over `language_indices`, as a weighted mean over `phrases`."""
    logprobs = evidence.logprobs[phrases, language_indices]
    probabilities = np.exp(logprobs - np.logaddexp.reduce(logprobs, axis=1, keepdims=True))
    return np.average(probabilities, axis=0, weights=evidence.weights[phrases])
