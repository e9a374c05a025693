"""The no-speech rules, on both sides of each threshold."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.segmentation import Window
from phoneprune_runtime.audio.vad import VAD_FRAME_SAMPLES
from phoneprune_runtime.decoding import fallback, runner
from phoneprune_runtime.decoding.hypothesis import DecodingTask, Hypothesis
from phoneprune_runtime.decoding.no_speech import is_hallucination
from phoneprune_runtime.inference.decoder_state import DecoderOutput
from tests.compatibility.outputs import FORMAT_1
from tests.runtime.simulation import ENCODER_FRAME_COUNT, cover_whole_window, patch_vad

CONFIDENT, UNCONFIDENT = -0.99, -1.01  # avg_logprob, on each side of its threshold
STATIONARY_NOISE = np.random.default_rng(0).uniform(-0.1, 0.1, 2 * SAMPLE_RATE).astype(np.float32)
FADING_NOISE = STATIONARY_NOISE * np.linspace(1, 0.1, len(STATIONARY_NOISE), dtype=np.float32)


class Case(NamedTuple):
    vad_peak: float | None  # None if the VAD is off
    no_speech_prob: float
    avg_logprob: float
    is_discarded: bool
    is_stationary: bool = False

    @property
    def samples(self):
        return STATIONARY_NOISE if self.is_stationary else FADING_NOISE


CASES = [
    # A VAD peak of 0.99 or more: no-speech probability over 0.9, and low confidence.
    Case(0.991, 0.91, UNCONFIDENT, is_discarded=True),
    Case(0.991, 0.89, UNCONFIDENT, is_discarded=False),
    Case(0.991, 0.99, CONFIDENT, is_discarded=False),
    # From 0.9 to 0.99: over 0.8; or over 0.6, and low confidence.
    Case(0.901, 0.81, CONFIDENT, is_discarded=True),
    Case(0.901, 0.79, CONFIDENT, is_discarded=False),
    Case(0.901, 0.61, UNCONFIDENT, is_discarded=True),
    Case(0.901, 0.59, UNCONFIDENT, is_discarded=False),
    Case(0.989, 0.81, CONFIDENT, is_discarded=True),
    Case(0.989, 0.79, CONFIDENT, is_discarded=False),
    Case(0.989, 0.61, UNCONFIDENT, is_discarded=True),
    Case(0.989, 0.59, UNCONFIDENT, is_discarded=False),
    # Below 0.9: over 0.6, or low confidence.
    Case(0.899, 0.61, CONFIDENT, is_discarded=True),
    Case(0.899, 0.59, CONFIDENT, is_discarded=False),
    Case(0.899, 0.01, UNCONFIDENT, is_discarded=True),
    # Without VAD: over 0.6, and either low confidence or stationary audio.
    Case(None, 0.61, UNCONFIDENT, is_discarded=True),
    Case(None, 0.59, UNCONFIDENT, is_discarded=False),
    Case(None, 0.99, CONFIDENT, is_discarded=False),
    Case(None, 0.61, CONFIDENT, is_discarded=True, is_stationary=True),
    Case(None, 0.59, CONFIDENT, is_discarded=False, is_stationary=True),
    # With VAD, stationary audio makes no difference.
    Case(0.991, 0.99, CONFIDENT, is_discarded=False, is_stationary=True),
]


@pytest.fixture(scope="module")
def transcriber():
    return Transcriber(FORMAT_1 / "artifact", threads=1)


def make_window(case):
    speech_probs = np.full(len(case.samples) // VAD_FRAME_SAMPLES + 1, 0.5, np.float32)
    speech_probs[10] = case.vad_peak or 1
    return Window(0, case.samples, speech_probs)


def make_hypothesis(special_tokens, case, finish_reason="eot"):
    return Hypothesis(
        task=DecodingTask(special_tokens, [], temperature=0, stop_on_repetition=False),
        max_tokens=9,
        sot_logprobs=np.full(special_tokens.no_timestamps, np.log(case.no_speech_prob)),
        frame_multiplicity=np.ones(ENCODER_FRAME_COUNT, int),
        step_logprobs=(case.avg_logprob,),
        finish_reason=finish_reason,
    )


def patch_model(monkeypatch, special_tokens, case):
    """Make the VAD and the decoder give the values of `case`, with the text "hi"."""

    class FixedDecoder:
        def __init__(self, engine, cross_cache):
            self.vocabulary_size = engine.vocabulary_size
            self.frame_multiplicity = np.ones((1, ENCODER_FRAME_COUNT), int)
            self.remaining_tokens = iter([*b"hi", special_tokens.end])

        def run_step(self, tokens, skip=0):
            shape = (1, len(tokens[0]) - skip)
            logprobs = np.full((*shape, self.vocabulary_size), -30, np.float32)
            if tokens[0][skip] == special_tokens.start:
                logprobs[0, 0, special_tokens.no_speech] = np.log(case.no_speech_prob)
            logprobs[0, -1, next(self.remaining_tokens)] = case.avg_logprob
            return DecoderOutput(logprobs, np.ones((*shape, ENCODER_FRAME_COUNT), np.float32))

    def detect_speech(samples):
        return np.full(len(samples) // VAD_FRAME_SAMPLES, case.vad_peak, np.float32)

    monkeypatch.setattr(runner, "DecoderState", FixedDecoder)
    monkeypatch.setattr(fallback, "find_regions", cover_whole_window)  # attention is uniform
    patch_vad(monkeypatch, detect_speech)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_hallucination_thresholds(transcriber, case):
    hypothesis = make_hypothesis(transcriber.manifest.special_tokens, case)
    has_vad = case.vad_peak is not None
    assert is_hallucination(make_window(case), hypothesis, has_vad) == case.is_discarded


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_transcript_omits_exactly_the_hallucinations(transcriber, monkeypatch, case):
    patch_model(monkeypatch, transcriber.manifest.special_tokens, case)
    transcript = transcriber.transcribe(case.samples, "en", vad=case.vad_peak is not None)
    expected = [] if case.is_discarded else [(" hi", case.no_speech_prob)]
    assert [(segment.text, segment.no_speech) for segment in transcript.segments] == expected
    # Discarded text is a warning only if the VAD is certain of speech.
    assert bool(transcript.warnings) == (case.is_discarded and case.vad_peak == 0.991)


@pytest.mark.parametrize(
    ("finish_reason", "is_discarded"), [("eot", False), ("length", True), ("repetition", True)]
)
def test_truncated_hypothesis_has_low_confidence(transcriber, finish_reason, is_discarded):
    case = Case(0.991, 0.91, CONFIDENT, is_discarded)
    hypothesis = make_hypothesis(transcriber.manifest.special_tokens, case, finish_reason)
    assert is_hallucination(make_window(case), hypothesis, has_vad=True) == is_discarded


def test_no_speech_probability_is_zero_without_its_token(transcriber):
    special_tokens = replace(transcriber.manifest.special_tokens, no_speech=None)
    case = Case(0.899, 0.99, CONFIDENT, is_discarded=False)
    hypothesis = make_hypothesis(special_tokens, case)
    assert hypothesis.no_speech_prob == 0
    assert not is_hallucination(make_window(case), hypothesis, has_vad=True)


@pytest.mark.parametrize(
    ("peak", "expected"), [(1.1e-4, "hi"), (-1.1e-4, "hi"), (0.9e-4, ""), (-0.9e-4, "")]
)
def test_window_below_minus_80_dbfs_is_not_decoded(transcriber, monkeypatch, peak, expected):
    case = Case(0.991, 0.01, CONFIDENT, is_discarded=False)
    patch_model(monkeypatch, transcriber.manifest.special_tokens, case)
    samples = np.zeros(SAMPLE_RATE, np.float32)
    samples[100] = peak
    assert transcriber.transcribe(samples, "en").text == expected
