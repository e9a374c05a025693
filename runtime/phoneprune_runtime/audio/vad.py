"""Voice activity detection (VAD): Silero VAD's speech probability for each 32 ms of a stream."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

VAD_FRAME_SAMPLES = 512
VAD_CONTEXT_SAMPLES = 64  # the end of the previous frame, which precedes each frame in the input
VAD_STATE_SHAPE = (1, 1, 128)  # of the LSTM's hidden state and of its cell state
_MAX_FRAMES_PER_RUN = 128  # bounds the graph's memory
_TARGET_PEAK = 0.1  # quieter audio is amplified to this peak, or the VAD would miss its speech
_MAX_GAIN = 100
_LOG_RELEASE_PER_FRAME = np.log(10) * 0.1 * VAD_FRAME_SAMPLES / SAMPLE_RATE  # 2 dB per second


class SileroVad:
    """Silero VAD with automatic gain control. An instance holds the state of one stream."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._hidden = self._cell = np.zeros(VAD_STATE_SHAPE, np.float32)
        self._context = np.zeros(VAD_CONTEXT_SAMPLES, np.float32)
        self._log_peak = -np.inf

    def __call__(self, samples: Samples) -> Samples:
        """Return the speech probability of each frame. `samples` is one or more whole frames."""
        run_samples = _MAX_FRAMES_PER_RUN * VAD_FRAME_SAMPLES
        starts = range(0, len(samples), run_samples)
        return np.concatenate([self._run_graph(samples[i : i + run_samples]) for i in starts])

    def _run_graph(self, samples: Samples) -> Samples:
        samples = np.concatenate([self._context, samples])
        self._context = samples[-VAD_CONTEXT_SAMPLES:]
        input_length = VAD_CONTEXT_SAMPLES + VAD_FRAME_SAMPLES
        frames = sliding_window_view(samples, input_length)[::VAD_FRAME_SAMPLES]
        amplified = frames * self._compute_gains(frames)[:, None]
        inputs = {"frames": amplified, "hidden": self._hidden, "cell": self._cell}
        speech_probs, self._hidden, self._cell = self._session.run(None, inputs)
        return speech_probs

    def _compute_gains(self, frames: Samples) -> Samples:
        """Return each frame's gain, from a peak envelope with instant attack and slow release."""
        peaks = np.abs(frames).max(axis=1).clip(_TARGET_PEAK / _MAX_GAIN, _TARGET_PEAK)
        release = _LOG_RELEASE_PER_FRAME * np.arange(1, len(frames) + 1)
        running_maximum = np.maximum.accumulate(np.maximum(np.log(peaks) + release, self._log_peak))
        log_envelope = running_maximum - release
        self._log_peak = log_envelope[-1]
        return (_TARGET_PEAK / np.exp(log_envelope)).astype(np.float32)
