"""What `CalibrationStatistics` computes, and when."""

from unittest.mock import Mock

from phoneprune_edge.calibration import statistics as statistics_module
from phoneprune_edge.calibration.statistics import CalibrationStatistics
from phoneprune_export.transforms.padding_compression import NO_PADDING_COMPRESSION


def test_reading_an_attribute_starts_no_pass_over_the_audio(checkpoint, monkeypatch):
    """A pass needs the speech, and a model or the cache, so none of those may be used."""
    dependencies = Mock()
    monkeypatch.setattr(statistics_module, "Whisper", dependencies.create_model)
    monkeypatch.setattr(statistics_module, "create_calibration_model", dependencies.create_model)
    statistics = CalibrationStatistics(
        checkpoint=checkpoint,
        speech=dependencies.speech,
        baseline=dependencies.baseline,
        padding_compression=NO_PADDING_COMPRESSION,
        cache=dependencies.cache,
    )
    attributes = {name: getattr(statistics, name) for name in dir(statistics)}
    assert "encoder.layers.0.feed.up" in attributes["matrix_names"]
    assert dependencies.mock_calls == []
