from dataclasses import replace

import pytest

from phoneprune_edge.calibration import examples
from phoneprune_edge.calibration.statistics import open_statistics
from phoneprune_edge.calibration.unsupported_languages import load_foreign_speech
from phoneprune_edge.compression.config import PruningConfig
from phoneprune_edge.conversion.baseline import BaselineModel
from phoneprune_edge.conversion.source_model import SourceModel
from phoneprune_edge.speech.bundled_data import read_sample_clips
from phoneprune_edge.speech.utterances import Utterance
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from phoneprune_runtime.audio.reading import read_audio


@pytest.hookimpl(tryfirst=True)  # `-m` deselects in this hook, so the marker must precede it
def pytest_collection_modifyitems(items):
    for item in items:
        if "statistics" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def statistics(tiny_checkpoint, tmp_path_factory):
    """The tiny model's `CalibrationStatistics` on under 30 s of speech, with K-FAC factors.

    The clips have no alignments, so selecting triplets runs forced alignment. Every test shares
    the cache, so a test that patches a computation must not store its result there.
    """
    utterances = [
        Utterance(
            replace(clip, text="latter tie ladder"), read_audio(clip.audio)[: 5 * SAMPLE_RATE]
        )
        for clip in read_sample_clips()
    ]
    baseline = BaselineModel(SourceModel(str(tiny_checkpoint)), tmp_path_factory.mktemp("scratch"))
    with open_statistics(baseline, {"en": utterances}) as statistics:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(examples, "load_foreign_speech", lambda: load_foreign_speech()[:2])
            statistics.compute_kfac_factors()
            statistics.compute_conditions()
        yield statistics


@pytest.fixture(scope="session")
def pruning_config():
    """The defaults with few triplets. Tests that share it also share the cached focus scores."""
    return PruningConfig(triplet_count=3)
