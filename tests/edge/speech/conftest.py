import numpy as np
import pytest
import soundfile

from phoneprune_edge.speech import decoded_audio
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import AudioStream
from tests.edge.speech.corpus_files import RECORDING_SECONDS


@pytest.fixture
def corpus_directory(tmp_path):
    """A directory that contains an empty a.wav."""
    (tmp_path / "a.wav").touch()
    return tmp_path


@pytest.fixture
def recording(tmp_path, samples):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.resize(samples, round(RECORDING_SECONDS * SAMPLE_RATE)), SAMPLE_RATE)
    return path


@pytest.fixture
def decoded_paths(monkeypatch):
    """The path of each decoder that `decoded_audio` opens."""
    paths = []

    def open_stream(path):
        paths.append(path)
        return AudioStream(path)

    monkeypatch.setattr(decoded_audio, "AudioStream", open_stream)
    return paths
