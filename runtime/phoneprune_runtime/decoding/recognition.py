"""Convert windows to segments: detect languages, decode in batches, and apply the fallbacks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from phoneprune_runtime.artifact.vocabulary import Vocabulary
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import SileroVad
from phoneprune_runtime.decoding.fallback import DecodingResult, decode_with_fallback
from phoneprune_runtime.decoding.hypothesis import Hypothesis
from phoneprune_runtime.decoding.language_detection import LanguageDetector
from phoneprune_runtime.decoding.language_scoring import (
    PhraseEvidence,
    make_evidence,
    split_into_phrases,
)
from phoneprune_runtime.decoding.runner import ModelRunner
from phoneprune_runtime.decoding.segments import Segment
from phoneprune_runtime.decoding.utterance import Utterance
from phoneprune_runtime.inference.engine import CrossAttentionCache, select_window
from phoneprune_runtime.languages import UNSPACED_LANGUAGES

# The first pass's hypothesis for each utterance, in order; None if it was not decoded.
_FirstPass = dict[Utterance, Hypothesis | None]

_LOOKAHEAD_WINDOWS = 4  # the maximum number that decide a recording's first language


@dataclass
class Recognizer:
    """The decoding state of one recording or stream. A shallow copy advances independently."""

    runner: ModelRunner
    vocabulary: Vocabulary
    prompt_tokens: list[int]
    candidates: list[str]  # language codes
    language_detector: LanguageDetector | None  # None if the only candidate is assumed
    last_language: str | None = None  # of the latest segment

    @property
    def fixed_language(self) -> str | None:
        """The language of any text, if there is only one candidate."""
        return self.candidates[0] if len(self.candidates) == 1 else None

    def create_vad(self) -> SileroVad | None:
        """Return a VAD for one stream, or None if the `vad` option is off."""
        return SileroVad(self.runner.engine.vad) if self.runner.options.vad else None

    def count_needed_windows(self) -> int:
        """Return how many windows to buffer before `recognize`, including the lookahead."""
        detector, batch_size = self.language_detector, self.runner.options.batch_size
        needs_lookahead = detector and not detector.is_initialized and not self.fixed_language
        return max(batch_size, _LOOKAHEAD_WINDOWS) if needs_lookahead else batch_size

    def recognize(
        self, windows: Sequence[Window], lookahead: Sequence[Window] = ()
    ) -> DecodingResult:
        """Return the segments of a batch of audible windows.

        The `lookahead` windows follow the batch. They contribute to the choice of the first
        language, which therefore does not depend on the batch size.
        """
        result = DecodingResult()
        for utterance, hypothesis in self._run_first_pass(windows, lookahead).items():
            result += self._finish_utterance(utterance, hypothesis)
        return replace(result, segments=list(map(self._insert_language_space, result.segments)))

    def _run_first_pass(self, windows: Sequence[Window], lookahead: Sequence[Window]) -> _FirstPass:
        cross_cache = self.runner.encode(windows)
        if self.language_detector is None:
            return self._decode_supported(self._assume_language(windows), windows, cross_cache)
        boundaries = [split_into_phrases(window) for window in windows]
        has_single_phrases = all(len(edges) == 2 for edges in boundaries)
        if self.fixed_language and has_single_phrases and not self.prompt_tokens:
            return self._decode_then_detect(windows, boundaries, cross_cache)
        evidence = [
            self._measure_evidence(window, boundaries[index], select_window(cross_cache, index))
            for index, window in enumerate(windows)
        ]
        lookahead_evidence = (  # lazy: a window is encoded only if the language is still undecided
            self._measure_evidence(window, split_into_phrases(window), self.runner.encode([window]))
            for window in lookahead
        )
        utterances = self._track_languages(windows, evidence, lookahead_evidence)
        return self._decode_supported(utterances, windows, cross_cache)

    def _finish_utterance(
        self, utterance: Utterance, hypothesis: Hypothesis | None
    ) -> DecodingResult:
        """Return the utterance's segments, or a warning if its language is not supported."""
        if hypothesis is None or utterance.language not in self.candidates:
            return self._reject_language(utterance.window, utterance.language)
        # Whisper is less confident of hallucinated text than of heavily accented speech.
        if utterance.suspected_language and hypothesis.is_low_confidence:
            return self._reject_language(utterance.window, utterance.suspected_language)
        return decode_with_fallback(self.runner, self.vocabulary, utterance, hypothesis)

    def _assume_language(self, windows: Sequence[Window]) -> list[Utterance]:
        return [Utterance(window, self.candidates[0]) for window in windows]

    def _decode_then_detect(
        self,
        windows: Sequence[Window],
        boundaries: list[list[int]],
        cross_cache: CrossAttentionCache,
    ) -> _FirstPass:
        """Take the language evidence from the prefill, which saves 5% of a voice command's time.

        This needs one candidate language, no prompt and one phrase in each window.
        """
        hypotheses = self._decode_batch(self._assume_language(windows), cross_cache)
        special_tokens = self.runner.manifest.special_tokens
        evidence = [
            make_evidence(special_tokens, window, edges, hypothesis.sot_logprobs[None])
            for window, edges, hypothesis in zip(windows, boundaries, hypotheses, strict=True)
        ]
        return dict(zip(self._track_languages(windows, evidence), hypotheses, strict=True))

    def _measure_evidence(
        self, window: Window, boundaries: list[int], cross_cache: CrossAttentionCache
    ) -> PhraseEvidence:
        sot_logprobs = self.runner.compute_sot_logprobs(cross_cache, boundaries)
        return make_evidence(self.runner.manifest.special_tokens, window, boundaries, sot_logprobs)

    def _track_languages(
        self,
        windows: Sequence[Window],
        evidence: list[PhraseEvidence],
        lookahead_evidence: Iterable[PhraseEvidence] = (),
    ) -> list[Utterance]:
        detector = self.language_detector
        assert detector is not None
        if not detector.is_initialized:
            initial_evidence = islice(chain(evidence, lookahead_evidence), _LOOKAHEAD_WINDOWS)
            detector = detector.initialize(initial_evidence)
        utterances = []
        for window, window_evidence in zip(windows, evidence, strict=True):
            detector, window_utterances = detector.advance(window, window_evidence)
            utterances += window_utterances
        self.language_detector = detector
        return utterances

    def _decode_supported(
        self,
        utterances: list[Utterance],
        windows: Sequence[Window],
        cross_cache: CrossAttentionCache,
    ) -> _FirstPass:
        """Decode the utterances whose language is a candidate.

        `cross_cache` encodes `windows`, so it is reused only if none was split or rejected.
        """
        first_pass: _FirstPass = dict.fromkeys(utterances)
        supported = [utterance for utterance in utterances if utterance.language in self.candidates]
        if [utterance.window for utterance in supported] == list(windows):
            first_pass |= zip(supported, self._decode_batch(supported, cross_cache), strict=True)
            return first_pass
        cross_cache.clear()
        batch_size = self.runner.options.batch_size
        for start in range(0, len(supported), batch_size):
            batch = supported[start : start + batch_size]
            cross_cache = self.runner.encode([utterance.window for utterance in batch])
            first_pass |= zip(batch, self._decode_batch(batch, cross_cache), strict=True)
        return first_pass

    def _decode_batch(
        self, utterances: Sequence[Utterance], cross_cache: CrossAttentionCache
    ) -> list[Hypothesis]:
        hypotheses = self.runner.decode_first_pass(utterances, cross_cache, self.prompt_tokens)
        cross_cache.clear()  # frees it before the next encoder pass allocates another
        return hypotheses

    def _insert_language_space(self, segment: Segment) -> Segment:
        """Prefix a space to a segment in an unspaced language that follows a spaced language."""
        previous_language, self.last_language = self.last_language, segment.language
        follows_spaced = not (previous_language is None or previous_language in UNSPACED_LANGUAGES)
        if not follows_spaced or segment.text.startswith(" "):
            return segment
        first_word, *other_words = segment.words
        words = [replace(first_word, text=f" {first_word.text}"), *other_words]
        return replace(segment, text=f" {segment.text}", words=words)

    def _reject_language(self, window: Window, language: str) -> DecodingResult:
        warning = (
            f"the speech {window.describe_span()} was not transcribed: its detected language is "
            f"{language}, and this artifact was pruned for {', '.join(self.candidates)} only. "
            "Specify a language to transcribe it regardless"
        )
        return DecodingResult(warnings=[warning])
