"""Text-to-speech with a real Piper voice."""

import numpy as np
import pytest

from phoneprune_edge.evaluation.error_rates import count_errors
from phoneprune_edge.speech.piper import get_phones, load_voice, synthesize_speech
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.inference.sessions import onnxruntime


def compute_zero_crossing_rate(samples, words, phone_label):
    phones = [phone for word in words for phone in word.phones if phone.label == phone_label]
    segments = [samples[int(p.start * SAMPLE_RATE) : int(p.end * SAMPLE_RATE)] for p in phones]
    return np.mean(np.diff(np.concatenate(segments) > 0))


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "The old sailor sat by the water, far from here, and he waited.",
        "She saw a small horse at the station. We all sat still for the story.",
    ],
)
def test_synthesized_speech_is_intelligible_and_matches_its_alignment(base_transcriber, text):
    onnxruntime.set_seed(0)
    voice = load_voice("en_US-ljspeech-medium")
    samples, words = synthesize_speech(voice, text, speed=0.9, pitch=1.1)
    hypothesis = base_transcriber.transcribe(samples, "en").text
    assert count_errors([text], [hypothesis], "en").compute_rate().value < 0.3
    for word in words:
        assert [phone.label for phone in word.phones] == get_phones(word.label)
    sibilant_rate = compute_zero_crossing_rate(samples, words, "S")
    assert sibilant_rate > 2 * compute_zero_crossing_rate(samples, words, "AO1")
