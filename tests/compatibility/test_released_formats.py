"""What a release wrote still opens and computes the same, and no report loses a key.

Commit 3d00e9f wrote `format1/` from a random-weight checkpoint. Never write those files again.
"""

import json
import os

import numpy as np
import pytest

from phoneprune_edge import export_artifact, inspect_artifact
from phoneprune_edge.reporting.text import format_artifact
from phoneprune_export.checkpoint_storage import load_checkpoint, save_checkpoint
from phoneprune_runtime import Transcriber
from phoneprune_runtime.artifact.manifest import read_manifest, serialize_manifest
from tests.compatibility.key_snapshot import SNAPSHOT, add_to_snapshot, collect_keys
from tests.compatibility.outputs import (
    FORMAT_1,
    compute_artifact_outputs,
    compute_checkpoint_outputs,
)

EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
QUANTIZED_TOLERANCE = 0.03  # nats; 8-bit kernels round differently on each instruction set


def assert_same_log_probabilities(actual, expected, tolerance):
    np.testing.assert_allclose(
        actual["log_probabilities"], expected["log_probabilities"], atol=tolerance
    )


@pytest.mark.parametrize("name", ["artifact", "packed-artifact"])
def test_format_1_artifact_gives_its_recorded_output(name):
    outputs = compute_artifact_outputs(FORMAT_1 / name)
    assert outputs["tokens"] == EXPECTED[name]["tokens"]
    assert_same_log_probabilities(outputs, EXPECTED[name], QUANTIZED_TOLERANCE)


@pytest.mark.parametrize("name", ["artifact", "packed-artifact"])
def test_format_1_manifest_is_read_whole(name, samples):
    stored = json.loads((FORMAT_1 / name / "manifest.json").read_text())
    fields = {k: v for k, v in stored.items() if k not in ("format", "version", "files", "crc32")}
    assert fields.items() <= serialize_manifest(read_manifest(FORMAT_1 / name)).items()
    report = inspect_artifact(FORMAT_1 / name)
    assert fields.items() <= report.to_dict().items()
    assert "Validation: inconclusive" in format_artifact(report)
    assert Transcriber(FORMAT_1 / name).transcribe(samples).language == "en"


def test_format_1_checkpoint_gives_its_recorded_output():
    outputs = compute_checkpoint_outputs(FORMAT_1 / "checkpoint")
    assert_same_log_probabilities(outputs, EXPECTED["checkpoint"], 2e-3)


def test_format_1_checkpoint_is_saved_again_without_loss(tmp_path):
    save_checkpoint(load_checkpoint(FORMAT_1 / "checkpoint"), tmp_path)
    stored, saved = (
        json.loads((directory / "checkpoint.json").read_text())
        for directory in (FORMAT_1 / "checkpoint", tmp_path)
    )
    del stored["crc32"]
    assert (stored.pop("version"), saved.pop("version")) == (1, 2)
    assert stored.items() <= saved.items()  # `files` holds each tensor file's checksum


@pytest.mark.slow
def test_format_1_checkpoint_exports_to_the_recorded_artifact(tmp_path):
    export_artifact(str(FORMAT_1 / "checkpoint"), tmp_path)
    outputs = compute_artifact_outputs(tmp_path)
    assert_same_log_probabilities(outputs, EXPECTED["packed-artifact"], QUANTIZED_TOLERANCE)


@pytest.mark.usefixtures("quick_pipeline")
def test_report_and_header_keys_match_the_snapshot(
    fixed_text_checkpoint, short_corpus, base_artifact, tmp_path
):
    keys = collect_keys(fixed_text_checkpoint, short_corpus, base_artifact, tmp_path)
    if os.environ.get("PHONEPRUNE_UPDATE_SNAPSHOT"):
        add_to_snapshot(keys)
    assert keys == json.loads(SNAPSHOT.read_text())
