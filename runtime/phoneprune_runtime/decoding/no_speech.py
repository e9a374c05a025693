"""Decide whether a window holds no speech, so that its decoded text is a hallucination."""

from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.stationarity import is_stationary
from phoneprune_runtime.decoding.hypothesis import Hypothesis

# Thresholds on Whisper's no-speech probability. A single word often exceeds the first.
_NO_SPEECH_THRESHOLD = 0.6  # Whisper's default
_LIKELY_NO_SPEECH_THRESHOLD = 0.8
_CERTAIN_NO_SPEECH_THRESHOLD = 0.9
# Thresholds on the VAD's peak probability. Only speech reaches the second.
_LIKELY_SPEECH_THRESHOLD = 0.9
_CERTAIN_SPEECH_THRESHOLD = 0.99
_MIN_AUDIBLE_PEAK = 1e-4  # -80 dBFS: three quantization steps of 16-bit audio


def is_audible(window: Window) -> bool:
    """Return whether the window's peak amplitude is high enough to be worth decoding."""
    return max(window.samples.max(), -window.samples.min()) >= _MIN_AUDIBLE_PEAK


def has_certain_speech(window: Window) -> bool:
    """Return whether the VAD is certain of speech in the window. Always true without VAD."""
    return window.speech_probs.max() >= _CERTAIN_SPEECH_THRESHOLD


def is_hallucination(window: Window, hypothesis: Hypothesis, has_vad: bool) -> bool:
    """Return whether to discard `hypothesis` because `window` holds no speech.

    The higher the VAD's peak probability, the higher Whisper's no-speech probability must be.
    """
    no_speech_prob, is_low_confidence = hypothesis.no_speech_prob, hypothesis.is_low_confidence
    if not has_vad:
        # Whisper can be confident of the text that it hallucinates for stationary noise.
        return no_speech_prob > _NO_SPEECH_THRESHOLD and (
            is_low_confidence or is_stationary(window.samples)
        )
    if has_certain_speech(window):
        return no_speech_prob > _CERTAIN_NO_SPEECH_THRESHOLD and is_low_confidence
    if window.speech_probs.max() >= _LIKELY_SPEECH_THRESHOLD:
        threshold = _NO_SPEECH_THRESHOLD if is_low_confidence else _LIKELY_NO_SPEECH_THRESHOLD
        return no_speech_prob > threshold
    return no_speech_prob > _NO_SPEECH_THRESHOLD or is_low_confidence
