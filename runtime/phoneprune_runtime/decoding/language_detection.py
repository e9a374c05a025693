"""Split the windows of a recording into utterances by language."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.artifact.manifest import Manifest
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.decoding.language_scoring import LanguageScorer, PhraseEvidence
from phoneprune_runtime.decoding.language_tracking import LanguageTracker
from phoneprune_runtime.decoding.utterance import Utterance

_DECISION_MARGIN_NATS = 3  # over every other candidate, to fix the first language


@dataclass(frozen=True)
class LanguageDetector:
    """The state of language detection. Immutable, so that a live partial has no side effect."""

    scorer: LanguageScorer
    tracker: LanguageTracker | None = None
    # Each candidate's total score, until one has the decision margin; then None.
    initial_scores: NDArray[np.float64] | None = None
    lookahead_count: int = 0  # the windows in `initial_scores` that `advance` has yet to get

    @property
    def is_initialized(self) -> bool:
        return self.tracker is not None

    def initialize(self, evidence: Iterable[PhraseEvidence]) -> Self:
        """Return a detector whose first language is the most probable candidate in `evidence`.

        A short or accented first utterance is unreliable, so this consumes the evidence of the
        windows that `advance` is going to get, until one candidate has the decision margin.
        """
        detector = replace(self, initial_scores=np.zeros(len(self.scorer.candidates)))
        for count, window_evidence in enumerate(evidence, start=1):
            detector = detector._update_initial_scores(window_evidence)
            detector = replace(detector, lookahead_count=count)
            if detector.initial_scores is None:
                break
        return detector

    def advance(self, window: Window, evidence: PhraseEvidence) -> tuple[Self, list[Utterance]]:
        """Return the next state and the window's utterances, whose language may be unsupported."""
        detector = self if self.lookahead_count else self._update_initial_scores(evidence)
        assert detector.tracker is not None, "initialize must precede advance"
        tracker, path = detector.tracker.advance(self.scorer.compute_scores(evidence))
        utterances = []
        start = 0
        for column, run in groupby(path):
            stop = start + len(list(run))
            frames = slice(evidence.boundaries[start], evidence.boundaries[stop])
            # An unsplit window keeps its identity, so that its encoder output is reused.
            part = window if stop - start == len(path) else window.select(frames)
            phrases = slice(start, stop)
            utterances.append(self.scorer.make_utterance(part, column, evidence, phrases))
            start = stop
        lookahead_count = max(detector.lookahead_count - 1, 0)
        return replace(detector, tracker=tracker, lookahead_count=lookahead_count), utterances

    def _update_initial_scores(self, evidence: PhraseEvidence) -> Self:
        if self.initial_scores is None:
            return self
        candidate_scores = self.scorer.compute_scores(evidence)[:, : len(self.scorer.candidates)]
        totals = self.initial_scores + candidate_scores.sum(axis=0)
        is_decided = (totals > totals.max() - _DECISION_MARGIN_NATS).sum() == 1
        best = int(totals.argmax())
        # With evidence from other windows it is the current language, and leaving it is a switch.
        tracker = LanguageTracker(active=(best,), current=best if self.tracker else None)
        return replace(self, tracker=tracker, initial_scores=None if is_decided else totals)


def create_language_detector(manifest: Manifest, requested: list[str]) -> LanguageDetector | None:
    """Return the detector for the `requested` candidates, or None if there is nothing to detect.

    If `requested` is empty, the candidates are the artifact's languages, and a pruned artifact
    rejects the others.
    """
    candidates = requested or manifest.languages
    threshold = None if requested else (manifest.pruning or {}).get("rejection_threshold")
    if len(candidates) == 1 and threshold is None:
        return None
    languages = list(manifest.special_tokens.languages)
    return LanguageDetector(LanguageScorer(languages, candidates, threshold))
