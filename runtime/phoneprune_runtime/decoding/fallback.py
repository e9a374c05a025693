"""Fallbacks after the first decoding pass: retry repetition loops, and decode skipped speech.

A repetition loop is retried without padding compression, and then by splitting the window or by
temperature fallback. Speech that `coverage` finds to be skipped is decoded separately.
"""

from dataclasses import dataclass, field, replace
from functools import cache

from phoneprune_runtime.artifact.vocabulary import Vocabulary
from phoneprune_runtime.audio.constants import SAMPLE_RATE, SAMPLES_PER_ENCODER_FRAME
from phoneprune_runtime.audio.phrases import accumulate_speech_seconds
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES
from phoneprune_runtime.decoding.coverage import Region, find_regions, find_split_frame
from phoneprune_runtime.decoding.hypothesis import Hypothesis
from phoneprune_runtime.decoding.no_speech import has_certain_speech, is_audible, is_hallucination
from phoneprune_runtime.decoding.repetition import find_repetition_start
from phoneprune_runtime.decoding.runner import ModelRunner
from phoneprune_runtime.decoding.segments import Segment, make_segments
from phoneprune_runtime.decoding.utterance import Utterance
from phoneprune_runtime.inference.engine import CrossAttentionCache

_MIN_LOOP_SPLIT_SAMPLES = 6 * SAMPLE_RATE
# Skipped speech is retried only until the retries add up to this multiple of the window's audio,
# which bounds the work on unintelligible speech. A retry counts as at least the minimum.
_RETRY_BUDGET_FACTOR = 3
_MIN_RETRY_SAMPLES = 3 * SAMPLE_RATE
_MIN_REPORTED_SECONDS = 1  # of speech that produced no text


@dataclass(frozen=True)
class DecodingResult:
    """The segments of some speech, with its warnings. `+` concatenates two results."""

    segments: list[Segment] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_truncated_loop: bool = False
    retry_count: int = 0

    def __add__(self, other: "DecodingResult") -> "DecodingResult":
        return DecodingResult(
            segments=self.segments + other.segments,
            warnings=self.warnings + other.warnings,
            has_truncated_loop=self.has_truncated_loop or other.has_truncated_loop,
            retry_count=self.retry_count + other.retry_count,
        )

    @property
    def text_length(self) -> int:
        """In letters and digits, so that punctuation does not decide between two transcripts."""
        return sum(character.isalnum() for segment in self.segments for character in segment.text)


def decode_with_fallback(
    runner: ModelRunner, vocabulary: Vocabulary, utterance: Utterance, first_pass: Hypothesis
) -> DecodingResult:
    """Return the segments of `utterance`, decoding it again where `first_pass` has failed."""
    budget_samples = _RETRY_BUDGET_FACTOR * max(len(utterance.window.samples), _MIN_RETRY_SAMPLES)
    decoder = _FallbackDecoder(runner, vocabulary, budget_samples)
    result = decoder.apply_fallbacks(utterance, first_pass)
    return replace(result, retry_count=decoder.retry_count)


@dataclass
class _FallbackDecoder:
    """The retry budget of one utterance. The fallbacks apply recursively to each retry."""

    runner: ModelRunner
    vocabulary: Vocabulary
    budget_samples: int
    retry_count: int = 0

    def apply_fallbacks(self, utterance: Utterance, hypothesis: Hypothesis) -> DecodingResult:
        window, prompt_tokens = utterance.window, hypothesis.task.prompt_tokens
        has_vad = self.runner.options.vad
        can_retry = has_vad and self.budget_samples > 0
        if is_hallucination(window, hypothesis, has_vad):
            if prompt_tokens and can_retry and has_certain_speech(window):
                return self._decode_again(utterance, prompt_tokens=[])
            return self._report_missing_text(window)
        if hypothesis.is_truncated:
            hypothesis = self._retry_loop(utterance, hypothesis)
        if hypothesis.is_truncated:
            if len(window.samples) < _MIN_LOOP_SPLIT_SAMPLES:
                return self._truncate_loop(utterance, hypothesis)
            # Truncating the loop would lose the speech after it.
            frame = window.find_best_pause(window.frame_count // 3, 2 * window.frame_count // 3)
            return self._decode_in_two_parts(utterance, frame, prompt_tokens)
        result = self._make_result(utterance, hypothesis)
        if can_retry:
            with self.runner.measure_time("words"):
                regions = find_regions(window, hypothesis, self.vocabulary)
            if len(regions) > 1:
                return self._retry_regions(utterance, hypothesis, regions, result)
            if gap := regions[0].gap:
                result = self._retry_window(utterance, gap, prompt_tokens, result)
        return result if result.segments else self._report_missing_text(window)

    def _retry_regions(
        self,
        utterance: Utterance,
        hypothesis: Hypothesis,
        regions: list[Region],
        original: DecodingResult,
    ) -> DecodingResult:
        """Decode each uncovered region separately. The others keep the tokens of `hypothesis`."""
        combined = DecodingResult()
        has_improved = False
        for region in regions:
            part = utterance.select(region.frames)
            first_frame = region.frames.start * VAD_FRAME_SAMPLES // SAMPLES_PER_ENCODER_FRAME
            result = self._make_result(part, hypothesis.select(region.tokens, first_frame))
            if region.gap:
                retried = self._decode_again(part, hypothesis.task.prompt_tokens)
                is_longer = retried.text_length > result.text_length
                has_improved |= is_longer
                if is_longer or not result.segments:
                    result = retried
            combined += result
        return combined if has_improved else replace(original, warnings=combined.warnings)

    def _retry_window(
        self, utterance: Utterance, gap: slice, prompt_tokens: list[int], original: DecodingResult
    ) -> DecodingResult:
        """Decode a window that has no covered region in two parts, or without the prompt."""
        frame = find_split_frame(utterance.window, gap)
        if prompt_tokens and (frame is None or not original.segments):
            retried = self._decode_again(utterance, prompt_tokens=[])
        elif frame is not None:
            retried = self._decode_in_two_parts(utterance, frame, prompt_tokens)
        else:
            return original
        return retried if retried.text_length > original.text_length else original

    def _decode_in_two_parts(
        self, utterance: Utterance, frame: int, prompt_tokens: list[int]
    ) -> DecodingResult:
        result = DecodingResult()
        for window in utterance.window.split(frame):
            result += self._decode_again(replace(utterance, window=window), prompt_tokens)
        return result

    def _decode_again(self, utterance: Utterance, prompt_tokens: list[int]) -> DecodingResult:
        if not is_audible(utterance.window):
            return DecodingResult()
        self._count_retry(utterance.window)
        # No variable holds the cross-attention cache, so that it is freed before a further retry.
        (hypothesis,) = self.runner.decode_first_pass(
            [utterance], self.runner.encode([utterance.window]), prompt_tokens
        )
        return self.apply_fallbacks(utterance, hypothesis)

    def _retry_loop(self, utterance: Utterance, hypothesis: Hypothesis) -> Hypothesis:
        """Decode on the full window; then use temperature fallback if it is too short to split."""
        runner, window = self.runner, utterance.window
        prompt_tokens = hypothesis.task.prompt_tokens
        first_temperature, *fallback_temperatures = runner.options.temperatures

        @cache
        def encode_full_window() -> CrossAttentionCache:
            return runner.encode([window], full_window=True)

        def decode(temperature: float, stop_on_repetition: bool) -> Hypothesis:
            self._count_retry(window)
            (retried,) = runner.decode(
                [utterance],
                encode_full_window(),
                prompt_tokens,
                temperature=temperature,
                stop_on_repetition=stop_on_repetition,
            )
            return retried

        if not runner.uses_full_window:
            hypothesis = decode(first_temperature, stop_on_repetition=False)
        if hypothesis.is_truncated and len(window.samples) < _MIN_LOOP_SPLIT_SAMPLES:
            for temperature in fallback_temperatures:
                sampled = decode(temperature, stop_on_repetition=True)
                if not sampled.is_low_confidence:
                    return sampled
        return hypothesis

    def _count_retry(self, window: Window) -> None:
        self.retry_count += 1
        self.budget_samples -= max(len(window.samples), _MIN_RETRY_SAMPLES)

    def _truncate_loop(self, utterance: Utterance, hypothesis: Hypothesis) -> DecodingResult:
        """Keep the text up to the end of the repeated phrase's first occurrence."""
        truncated = hypothesis.select(slice(0, find_repetition_start(hypothesis.tokens)))
        span = utterance.window.describe_span()
        return DecodingResult(
            segments=self._make_result(utterance, truncated).segments,
            warnings=[f"a repetition loop was truncated {span}; words may be missing"],
            has_truncated_loop=True,
        )

    def _report_missing_text(self, window: Window) -> DecodingResult:
        is_speech = self.runner.options.vad and has_certain_speech(window)
        if is_speech and accumulate_speech_seconds(window)[-1] >= _MIN_REPORTED_SECONDS:
            warning = f"the speech {window.describe_span()} produced no text"
            return DecodingResult(warnings=[warning])
        return DecodingResult()

    def _make_result(self, utterance: Utterance, hypothesis: Hypothesis) -> DecodingResult:
        options, manifest = self.runner.options, self.runner.manifest
        is_translation = options.translate or manifest.special_tokens.always_translates
        with self.runner.measure_time("words"):
            segments = make_segments(
                utterance,
                hypothesis,
                self.vocabulary,
                text_language="en" if is_translation else utterance.language,
                word_offset_seconds=manifest.word_offset_seconds,
            )
        return DecodingResult(segments)
