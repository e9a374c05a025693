"""The validation that `build_artifact` runs and stores."""

import json

import pytest

from phoneprune_edge import BuildReport, build_artifact, inspect_artifact
from phoneprune_runtime.artifact.manifest import read_manifest
from tests.tiny_models import write_tiny_corpus


@pytest.mark.slow
def test_a_build_validates_every_clip_and_stores_no_hypotheses(tiny_checkpoint, tmp_path):
    corpus = write_tiny_corpus(tmp_path / "corpus", 2)
    report = build_artifact(tiny_checkpoint, tmp_path / "out", preset="dense", validation=corpus)
    assert report.check.languages[0].clips == 2
    assert "changed" not in read_manifest(tmp_path / "out").validation
    assert inspect_artifact(tmp_path / "out").check == report.to_stored_validation()
    assert BuildReport.from_dict(json.loads(json.dumps(report.to_dict()))) == report
