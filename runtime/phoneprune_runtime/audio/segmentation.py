"""VAD-based segmentation: split a stream at its pauses into windows of at most 30 s."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES, Samples
from phoneprune_runtime.audio.reading import Audio, read_audio_chunks
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES

Vad = Callable[[Samples], Samples]  # maps whole VAD frames to their speech probabilities

_SPEECH_THRESHOLD = 0.3  # below Silero's usual 0.5: a lost word costs more than decoded silence
_LEADING_PADDING_FRAMES = SAMPLE_RATE // VAD_FRAME_SAMPLES  # kept before the first speech
_MAX_WINDOW_FRAMES = WINDOW_SAMPLES // VAD_FRAME_SAMPLES
# The range in which speech that exceeds one window is split.
_MIN_SPLIT_FRAME = 15 * SAMPLE_RATE // VAD_FRAME_SAMPLES
_MAX_SPLIT_FRAME = 28 * SAMPLE_RATE // VAD_FRAME_SAMPLES
# Longer than the closure of a stop consonant, so that a split falls between words.
_SMOOTHING_KERNEL = np.bartlett(21)


@dataclass(frozen=True, eq=False)
class Window:
    """A span of a stream with its VAD output. Frame indices count VAD frames from its start."""

    start_sample: int  # in the stream
    samples: Samples
    speech_probs: Samples  # one for each VAD frame

    @property
    def frame_count(self) -> int:
        """The number of VAD frames, including an incomplete last one."""
        return len(self.speech_probs)

    def split(self, frame: int) -> tuple["Window", "Window"]:
        """Return the part of the window before `frame`, and the part from it on."""
        sample = frame * VAD_FRAME_SAMPLES
        return (
            Window(self.start_sample, self.samples[:sample], self.speech_probs[:frame]),
            Window(self.start_sample + sample, self.samples[sample:], self.speech_probs[frame:]),
        )

    def select(self, frames: slice) -> "Window":
        """Return the part of the window in `frames`."""
        head, _ = self.split(frames.stop)
        _, selected = head.split(frames.start)
        return selected

    def describe_span(self) -> str:
        """Return the window's position in the stream, for a message."""
        start_seconds = self.start_sample / SAMPLE_RATE
        end_seconds = (self.start_sample + len(self.samples)) / SAMPLE_RATE
        return f"from {start_seconds:.1f} s to {end_seconds:.1f} s"

    def find_best_pause(self, start_frame: int, stop_frame: int) -> int:
        """Return the middle frame of the longest and quietest pause in this range of frames."""
        samples = self.samples[start_frame * VAD_FRAME_SAMPLES : stop_frame * VAD_FRAME_SAMPLES]
        energy = samples.reshape(-1, VAD_FRAME_SAMPLES).std(axis=1)
        activity = self.speech_probs[start_frame:stop_frame] + energy / (energy.mean() + 1e-9)
        smoothed = np.convolve(activity, _SMOOTHING_KERNEL, "valid")
        return start_frame + int(smoothed.argmin()) + len(_SMOOTHING_KERNEL) // 2


@dataclass(frozen=True)
class PendingWindow:
    """The window in progress, before its endpoint."""

    window: Window
    is_stable: bool  # it will be the final window, unless more speech follows


class VadSegmenter:
    """Splits a stream into windows that never overlap and do not depend on its chunk sizes.

    The endpoint of a window is `pause_seconds` without speech, of which it keeps the first half.
    If `vad` is None, all audio counts as speech and every sample is in a window.
    """

    def __init__(self, vad: Vad | None = None, pause_seconds: float = 2) -> None:
        self._vad = vad or _assume_speech
        self._pause_frames = round(pause_seconds * SAMPLE_RATE / VAD_FRAME_SAMPLES)
        self._buffer = Window(0, np.empty(0, np.float32), np.empty(0, np.float32))
        self._incomplete_frame: Samples = np.empty(0, np.float32)

    def push(self, samples: Samples) -> list[Window]:
        """Append `samples` to the stream, and return the windows that they complete."""
        samples = np.concatenate([self._incomplete_frame, samples])
        complete_count = len(samples) - len(samples) % VAD_FRAME_SAMPLES
        self._incomplete_frame = samples[complete_count:]
        self._extend_buffer(samples[:complete_count])
        return list(self._pop_windows(is_end_of_stream=False))

    def finish(self) -> list[Window]:
        """End the stream, and return the remaining windows."""
        self._extend_buffer(self._incomplete_frame)
        self._incomplete_frame = self._incomplete_frame[:0]
        return list(self._pop_windows(is_end_of_stream=True))

    def get_pending_window(self) -> PendingWindow | None:
        """Return the window in progress, or None if the buffer holds no speech."""
        speech_frames = self._find_speech_frames()
        if not len(speech_frames):
            return None
        end_frame = int(speech_frames[-1]) + 1 + self._pause_frames // 2
        window, _ = self._buffer.split(min(end_frame, _MAX_WINDOW_FRAMES))
        return PendingWindow(window, is_stable=window.frame_count == end_frame)

    def _find_speech_frames(self) -> np.ndarray:
        return np.flatnonzero(self._buffer.speech_probs >= _SPEECH_THRESHOLD)

    def _extend_buffer(self, samples: Samples) -> None:
        if not len(samples):
            return
        speech_probs = self._vad(np.pad(samples, (0, -len(samples) % VAD_FRAME_SAMPLES)))
        self._buffer = Window(
            self._buffer.start_sample,
            np.concatenate([self._buffer.samples, samples]),
            np.concatenate([self._buffer.speech_probs, speech_probs]),
        )

    def _drop_leading_silence(self) -> None:
        speech_frames = self._find_speech_frames()
        silent_count = int(speech_frames[0]) if len(speech_frames) else self._buffer.frame_count
        _, self._buffer = self._buffer.split(max(silent_count - _LEADING_PADDING_FRAMES, 0))

    def _pop_windows(self, is_end_of_stream: bool) -> Iterator[Window]:
        while True:
            self._drop_leading_silence()
            speech_frames = self._find_speech_frames()
            if not len(speech_frames):
                return
            buffer_end = np.inf if is_end_of_stream else self._buffer.frame_count
            precedes_pause = np.diff(speech_frames, append=buffer_end) > self._pause_frames
            has_endpoint = precedes_pause.any()
            last_speech_frame = int(speech_frames[precedes_pause.argmax() if has_endpoint else -1])
            end_frame = last_speech_frame + 1 + self._pause_frames // 2
            if min(end_frame * VAD_FRAME_SAMPLES, len(self._buffer.samples)) > WINDOW_SAMPLES:
                end_frame = self._buffer.find_best_pause(_MIN_SPLIT_FRAME, _MAX_SPLIT_FRAME)
            elif not has_endpoint:
                return
            window, self._buffer = self._buffer.split(end_frame)
            yield window


def iterate_windows(audio: Audio) -> Iterator[Samples]:
    """Yield every sample once, without VAD, in windows that end at minima of the energy."""
    segmenter = VadSegmenter()
    for chunk in read_audio_chunks(audio):
        yield from (window.samples for window in segmenter.push(chunk))
    yield from (window.samples for window in segmenter.finish())


def _assume_speech(samples: Samples) -> Samples:
    return np.ones(len(samples) // VAD_FRAME_SAMPLES, np.float32)
