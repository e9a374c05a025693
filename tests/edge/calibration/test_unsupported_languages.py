"""Calibrating the threshold above which speech is taken for an unsupported language."""

from dataclasses import replace

import numpy as np
import pytest

from phoneprune_edge.calibration.unsupported_languages import (
    DEFAULT_REJECTION_THRESHOLD,
    measure_rejection_threshold,
)
from phoneprune_edge.speech.utterances import Utterance
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION


@pytest.mark.parametrize(
    ("korean_logit", "languages", "expected"),
    [
        (-9, ["en"], DEFAULT_REJECTION_THRESHOLD),
        (9, ["en"], pytest.approx(9)),  # it detects English speech as Korean
        (9, ["en", "ko", "ja"], None),
    ],
)
def test_the_rejection_threshold_rises_until_calibration_speech_passes(
    checkpoint, clip, samples, korean_logit, languages, expected
):
    # Every logit is 0 on any input, except that of Korean.
    embedding = np.zeros_like(checkpoint.weights["embedding"])
    embedding[checkpoint.special_tokens.languages["ko"], 0] = korean_logit
    weights = checkpoint.weights | {
        "decoder.norm.weight": np.zeros(32, np.float32),
        "decoder.norm.bias": np.eye(32, dtype=np.float32)[0],
        "embedding": embedding,
    }
    biased = replace(checkpoint, weights=weights, languages=languages)
    speech = {"en": [Utterance(clip, samples)] * 2}
    assert measure_rejection_threshold(biased, speech, NO_PADDING_COMPRESSION) == expected
