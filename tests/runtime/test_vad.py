"""The VAD graph, and its streaming wrapper."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from phoneprune_export.graphs.vad import locate_silero_model
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.vad import (
    VAD_CONTEXT_SAMPLES,
    VAD_FRAME_SAMPLES,
    VAD_STATE_SHAPE,
    SileroVad,
)
from phoneprune_runtime.inference.sessions import onnxruntime


@pytest.fixture(scope="module")
def vad_session(tiny_artifact):
    return Transcriber(tiny_artifact).engine.vad


def test_exported_graph_matches_silero_probabilities(vad_session, samples):
    input_length = VAD_CONTEXT_SAMPLES + VAD_FRAME_SAMPLES
    frames = sliding_window_view(samples, input_length)[::VAD_FRAME_SAMPLES].copy()
    state = np.zeros(VAD_STATE_SHAPE, np.float32)
    silero_session = onnxruntime.InferenceSession(locate_silero_model())
    expected = silero_session.run(None, {"input": frames, "h": state, "c": state})[0]
    actual = vad_session.run(None, {"frames": frames, "hidden": state, "cell": state})[0]
    assert np.ptp(expected) > 0.9
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_speech_probabilities_do_not_depend_on_chunk_size(vad_session, samples):
    quiet_samples = samples[: 200 * VAD_FRAME_SAMPLES] / 50
    vad = SileroVad(vad_session)
    chunked = np.concatenate([vad(chunk) for chunk in np.split(quiet_samples, 40)])
    np.testing.assert_allclose(chunked, SileroVad(vad_session)(quiet_samples), atol=1e-3)
