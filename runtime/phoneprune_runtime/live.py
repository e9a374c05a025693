"""Streaming recognition: partial results during an utterance, and a final one at its endpoint."""

from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.audio.pcm import PcmDecoder
from phoneprune_runtime.audio.resampling import Resampler
from phoneprune_runtime.audio.segmentation import VadSegmenter, Window
from phoneprune_runtime.decoding.fallback import DecodingResult
from phoneprune_runtime.decoding.no_speech import is_audible
from phoneprune_runtime.decoding.recognition import Recognizer
from phoneprune_runtime.decoding.segments import (
    Segment,
    count_language_seconds,
    find_main_language,
    join_text,
)
from phoneprune_runtime.errors import InputError

DEFAULT_PAUSE_SECONDS = 1.0  # at 0.7, sentences are split into phrases and errors rise by a tenth
_MIN_PAUSE_SECONDS = 0.2
_MAX_PAUSE_SECONDS = 5
_MIN_PARTIAL_INTERVAL_SECONDS = 0.5  # of audio
_MAX_PARTIAL_DUTY_CYCLE = 1 / 3  # so that a slow device keeps up with real time


@dataclass(frozen=True)
class Update:
    """The current result for one utterance. It replaces the updates since the last final one.

    Attributes:
        segments: The utterance's segments so far.
        final: Whether the utterance has ended, so that no later update replaces this one.
        language: The language spoken longest; None if there are several candidates and no text.
        warnings: A line for each span of speech that may be missing. Empty unless `final`.
    """

    segments: list[Segment]
    final: bool
    language: str | None
    warnings: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text of `segments`."""
        return join_text(self.segments)


@dataclass(frozen=True)
class _Recognition:
    """The result for one window, cached so that its endpoint needs no second decoding pass."""

    sample_range: range  # of the window, in the stream
    result: DecodingResult
    recognizer: Recognizer  # the state after the window; a copy, so a partial has no side effect
    is_drafted: bool  # then it cannot serve as a final result


class LiveStream:
    """Recognizes audio as it arrives. `Transcriber.live` creates it, for use by one thread.

    Attributes:
        position: The seconds of audio fed so far.
    """

    def __init__(
        self, recognizer: Recognizer, pcm: PcmDecoder, pause_seconds: float, emit_partials: bool
    ) -> None:
        if not _MIN_PAUSE_SECONDS <= pause_seconds <= _MAX_PAUSE_SECONDS:
            raise InputError(
                f"pause must be from {_MIN_PAUSE_SECONDS} to {_MAX_PAUSE_SECONDS} seconds, "
                f"got {pause_seconds:g}"
            )
        self.position = 0.0
        self._recognizer = recognizer
        self._pcm = pcm
        self._emit_partials = emit_partials
        self._resampler = Resampler()
        self._segmenter = VadSegmenter(recognizer.create_vad(), pause_seconds)
        self._last_recognition: _Recognition | None = None
        self._incomplete_frame: NDArray[Any] = np.empty(0)
        self._partial_text = ""  # emitted, and not yet replaced by a final update
        self._next_partial_position = 0.0

    def feed(self, chunk: bytes | NDArray[Any]) -> list[Update]:
        """Append audio to the stream.

        Args:
            chunk: PCM bytes or a flat array of interleaved samples, which may end within a frame;
                or an array of shape [samples, channels].

        Returns:
            A final update for each utterance that has ended, or else at most one partial update.

        Raises:
            InputError: If the array's shape, dtype or values are invalid.
        """
        if isinstance(chunk, np.ndarray):
            array = self._deinterleave(chunk)
        else:
            array = self._pcm.decode_chunk(chunk)
        samples = self._resampler.convert_array(array, self._pcm.sample_rate)
        self.position += len(array) / self._pcm.sample_rate
        final_updates = self._make_final_updates(self._segmenter.push(samples))
        return final_updates or self._make_partial_updates()

    def finish(self) -> list[Update]:
        """End the stream.

        Returns:
            The final updates for the audio that is still buffered.
        """
        windows = self._segmenter.push(self._resampler.flush()) + self._segmenter.finish()
        return self._make_final_updates(windows)

    def _deinterleave(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return [samples, channels]. An incomplete last frame is buffered for the next chunk."""
        channel_count = self._pcm.channel_count
        if array.ndim not in (1, 2):
            raise InputError(f"an audio array must have 1 or 2 axes, got shape {array.shape}")
        if array.ndim == 2:
            is_channels_first = array.shape[0] == channel_count != array.shape[1]
            return array.T if is_channels_first else array
        if len(self._incomplete_frame):
            array = np.concatenate([self._incomplete_frame, array])
        complete_count = len(array) - len(array) % channel_count
        self._incomplete_frame = array[complete_count:].copy()
        return array[:complete_count].reshape(-1, channel_count)

    def _make_final_updates(self, windows: list[Window]) -> list[Update]:
        updates = []
        for window in windows:
            recognition = self._recognize_window(window, may_be_final=True)
            result = recognition.result
            # An empty final update retracts a partial one.
            if result.segments or result.warnings or self._partial_text:
                updates.append(self._make_update(result, final=True))
            self._recognizer = recognition.recognizer  # with the languages that it has detected
            self._partial_text = ""
        return updates

    def _make_partial_updates(self) -> list[Update]:
        pending = self._segmenter.get_pending_window()
        if pending is None:
            self._next_partial_position = self.position + _MIN_PARTIAL_INTERVAL_SECONDS
            return []
        is_partial_due = self._emit_partials and self.position >= self._next_partial_position
        # A window is stable halfway through the pause. Decoding it then hides that latency.
        if not pending.is_stable and not is_partial_due:
            return []
        recognition = self._recognize_window(pending.window, may_be_final=pending.is_stable)
        update = self._make_update(recognition.result, final=False)
        if not self._emit_partials or update.text == self._partial_text:
            return []
        self._partial_text = update.text
        return [update]

    def _make_update(self, result: DecodingResult, final: bool) -> Update:
        language = find_main_language(count_language_seconds(result.segments))
        return Update(
            segments=result.segments,
            final=final,
            language=language or self._recognizer.fixed_language,
            warnings=result.warnings if final else [],
        )

    def _recognize_window(self, window: Window, *, may_be_final: bool) -> _Recognition:
        """Return the result for `window`. Unless it `may_be_final`, the last result is its draft.

        Steps of several tokens round differently, which can decide a near tie. A final result has
        no draft, so that it does not depend on the timing of the partial ones.
        """
        sample_range = range(window.start_sample, window.start_sample + len(window.samples))
        last = self._last_recognition
        if last and last.sample_range == sample_range and not (may_be_final and last.is_drafted):
            return last
        draft_tokens = [] if may_be_final else self._get_draft_tokens(window)
        runner = replace(self._recognizer.runner, draft_tokens=draft_tokens)
        recognizer = replace(self._recognizer, runner=runner)
        start_time = perf_counter()
        result = recognizer.recognize([window]) if is_audible(window) else DecodingResult()
        interval_seconds = (perf_counter() - start_time) / _MAX_PARTIAL_DUTY_CYCLE
        interval_seconds = max(interval_seconds, _MIN_PARTIAL_INTERVAL_SECONDS)
        self._next_partial_position = self.position + interval_seconds
        self._last_recognition = _Recognition(sample_range, result, recognizer, bool(draft_tokens))
        return self._last_recognition

    def _get_draft_tokens(self, window: Window) -> list[int]:
        """Return the tokens of the last result, if its audio overlaps `window`."""
        previous = self._last_recognition
        if previous is None or window.start_sample not in previous.sample_range:
            return []
        return [token for segment in previous.result.segments for token in segment.tokens]
