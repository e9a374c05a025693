"""Assign a language to each phrase by Viterbi search, given the languages of earlier windows.

The assignment maximizes the phrases' weighted log probabilities, less a penalty for each switch
and a larger one for a language that is new to the recording. All scores are in nats.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

LanguageScores = NDArray[np.float64]  # [phrases, languages]

_SWITCH_PENALTY = 0.5
NEW_LANGUAGE_PENALTY = 2.0
_GAIN_DECAY_PER_WINDOW = 0.5  # so that weak evidence never accumulates to a switch


class _Path(NamedTuple):
    """A language for each phrase. Paths compare by score, and then by their languages."""

    score: float
    languages: list[int]


@dataclass(frozen=True)
class LanguageTracker:
    """The state between windows. Languages are column indices of the scores."""

    active: tuple[int, ...]  # the languages so far; at first, the best one for the first speech
    current: int | None = None
    pending: int | None = None  # the best new language that the last window did not switch to
    pending_gain: float = 0  # the score that `pending` would have added, after decay

    def advance(self, scores: LanguageScores) -> tuple[Self, list[int]]:
        """Return the state after one window, and the language of each of its phrases."""
        active = self.active
        path = _run_viterbi(scores, active, self.current)
        while True:  # add the best new language while its gain covers the penalty
            advantages = scores - scores[np.arange(len(scores)), path.languages, None]
            advantages[:, active] = -np.inf
            candidate = int(advantages.clip(min=0).sum(axis=0).argmax())
            extended_path = _run_viterbi(scores, (*active, candidate), self.current)
            gain = extended_path.score - path.score
            if gain > 0 and candidate == self.pending:
                gain += self.pending_gain
            if candidate in active or gain < NEW_LANGUAGE_PENALTY:
                break
            active, path = (*active, candidate), extended_path
        tracker = replace(
            self,
            active=active,
            current=path.languages[-1],
            pending=candidate,
            pending_gain=max(gain - _GAIN_DECAY_PER_WINDOW, 0),
        )
        return tracker, path.languages


def _run_viterbi(scores: LanguageScores, languages: tuple[int, ...], previous: int | None) -> _Path:
    """Return the best path over `languages`. `previous` is the language before the first phrase."""
    # The best path that ends in each language.
    paths = [
        _Path(0.0 if previous in (None, language) else -_SWITCH_PENALTY, [])
        for language in languages
    ]
    for phrase_scores in scores.tolist():
        best = max(paths)
        switched = _Path(best.score - _SWITCH_PENALTY, best.languages)
        predecessors = [max(path, switched) for path in paths]
        paths = [
            _Path(path.score + phrase_scores[language], [*path.languages, language])
            for language, path in zip(languages, predecessors, strict=True)
        ]
    return max(paths)
