import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from phoneprune_edge import export_artifact
from phoneprune_edge.calibration import data, unsupported_languages
from phoneprune_edge.conversion import convert, parity
from phoneprune_edge.hosts.environments import get_environments_directory
from phoneprune_edge.model.loading import load_model
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_export.transforms.padding_compression import PaddingCompressionConfig
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio import read_audio
from phoneprune_runtime.decoding import fallback
from tests.tiny_models import TRANSCRIPT, write_tiny_checkpoint, write_tiny_corpus

# Evaluated during collection, before `isolated_cache` redirects PHONEPRUNE_CACHE.
USER_ENVIRONMENTS_DIRECTORY = get_environments_directory().resolve()
_SLOW_FIXTURES = {"base_artifact", "real_speech", "quick_pipeline"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Give each worker its own cores, or their thread pools would spin against each other."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        worker_count = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        worker_cores = cores[int(worker.removeprefix("gw")) :: worker_count] or cores
        os.sched_setaffinity(0, worker_cores)
        torch.set_num_threads(len(worker_cores))


@pytest.hookimpl(tryfirst=True)  # `-m` deselects in this hook, so the markers must precede it
def pytest_collection_modifyitems(items):
    for item in items:
        if "base_artifact" in item.fixturenames:
            item.add_marker(pytest.mark.network)
        if _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    # Workers take whole files in this order, so the longest ones must not come last.
    items.sort(key=lambda item: item.path.parent.name != "end_to_end")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Statistics cached by an earlier run would skip the code under test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PHONEPRUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def persistent_environments(isolated_cache):
    """Reuse the hosts' packages in the user's cache, while the rest of the cache stays isolated.

    A symbolic link, unlike a patched function, also applies to commands that run as subprocesses.
    """
    USER_ENVIRONMENTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    link = get_environments_directory()
    link.symlink_to(USER_ENVIRONMENTS_DIRECTORY, target_is_directory=True)
    yield
    link.unlink()


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """The directory of a two-layer Whisper with random weights."""
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny-checkpoint"))


@pytest.fixture(scope="session")
def checkpoint(tiny_checkpoint):
    return load_model(str(tiny_checkpoint))


@pytest.fixture(scope="session")
def tiny_artifact(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny-artifact")
    export_artifact(tiny_checkpoint, directory)
    return directory


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_tiny_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def clip():
    return read_sample_clips()[0]


@pytest.fixture(scope="session")
def samples(clip):
    return read_audio(clip.audio)


@pytest.fixture(scope="session")
def base_artifact(tmp_path_factory):
    """The real whisper-base from the model hub, exported once for all workers."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "base-artifact"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            export_artifact("openai/whisper-base", directory)
    return directory


@pytest.fixture(scope="session")
def base_transcriber(base_artifact):
    return Transcriber(base_artifact)


@pytest.fixture(scope="session")
def real_speech():
    if not (directory := os.environ.get("PHONEPRUNE_SPEECH")):
        pytest.skip("PHONEPRUNE_SPEECH is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def fixed_text_checkpoint(tmp_path_factory):
    """A tiny checkpoint that transcribes every clip of a tiny corpus correctly."""
    return write_tiny_checkpoint(tmp_path_factory.mktemp("fixed-text"), fixed_text=TRANSCRIPT)


@pytest.fixture(scope="session")
def short_corpus(tmp_path_factory):
    """Five speakers with two clips of 2 s each. Calibration accepts it with `quick_pipeline`."""
    return write_tiny_corpus(tmp_path_factory.mktemp("short-corpus"), clips=10, seconds=2)


@pytest.fixture
def quick_pipeline(monkeypatch):
    """Shrink a build's fixed workloads, so that it takes seconds on `fixed_text_checkpoint`."""
    monkeypatch.setattr(data, "_MIN_MINUTES", 0)
    monkeypatch.setattr(parity, "PROBE_CLIP_COUNT", 2)
    monkeypatch.setattr(convert, "PADDING_CONFIGS", (PaddingCompressionConfig(16, 8),))
    monkeypatch.setattr(unsupported_languages, "read_corpora", lambda p: read_corpora(p)[::11])
    # The fixed text ignores the audio, so retrying the speech that it skips would repeat it.
    monkeypatch.setattr(fallback, "find_regions", lambda *_: [SimpleNamespace(gap=None)])
