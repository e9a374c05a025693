"""The stored form of result records."""

import json

import pytest

from phoneprune_edge import (
    AlignmentReport,
    BuildReport,
    EvaluationReport,
    ExportReport,
    VerificationReport,
    inspect_artifact,
)
from phoneprune_edge.reporting.text import format_artifact
from phoneprune_edge.results.build import BuildAttempt
from phoneprune_edge.results.evaluation import (
    BaselineResult,
    HostDifference,
    LanguageEvaluation,
    LanguageVerification,
    ModelScore,
)
from phoneprune_edge.results.export import Agreement, PaddingReport
from phoneprune_edge.results.record import ConfidenceInterval
from phoneprune_edge.results.validation import ChangedClip, ValidationReport
from phoneprune_runtime.profiling import LatencySummary
from tests.compatibility.outputs import FORMAT_1

INTERVAL = ConfidenceInterval(value=0.2, low=0.1, high=0.3)
LATENCY = LatencySummary(mean=2.5, p50=2, p95=4)
SCORE = ModelScore(error=INTERVAL, latency_ms=LATENCY)
ALIGNMENT = AlignmentReport({"en": 2}, transcribed=1, read_by_letter=["sw"], unaligned=["a.wav"])
EXPORT = ExportReport(
    target="native",
    size_bytes=1000,
    languages=["en"],
    fold=PaddingReport(margin=16, groups=64),
    logit_error=1e-6,
    agreement=Agreement(divergence=0.01, same_tokens=0.9, new_loops=0),
    synthetic_speech=True,
)
LANGUAGE_EVALUATION = LanguageEvaluation(
    language="en",
    clips=2,
    metric="WER",
    model=SCORE,
    baseline=SCORE,
    error_ratio=None,
    baselines=[BaselineResult("dense", SCORE, error_ratio=None)],
)
LANGUAGE_VERIFICATION = LanguageVerification(
    language="ko",
    metric="CER",
    clips=2,
    same_texts=1,
    disagreement=INTERVAL,
    latency_ms=LATENCY,
    source_error=INTERVAL,
    error=INTERVAL,
    error_ratio=None,
    failure=None,
)
VERIFICATION = VerificationReport(
    target="web",
    host="node 22",
    source="tiny",
    languages=[LANGUAGE_VERIFICATION],
    most_changed=[HostDifference(audio="a.wav", source="닭", host="달")],
)


def assert_round_trips(record):
    assert type(record).from_dict(record.to_dict()) == record
    assert type(record).from_dict(json.loads(json.dumps(record.to_dict()))) == record


@pytest.mark.parametrize(
    "record",
    [ALIGNMENT, EXPORT, EvaluationReport([LANGUAGE_EVALUATION]), VERIFICATION],
    ids=lambda record: type(record).__name__,
)
def test_a_report_round_trips_through_json(record):
    assert_round_trips(record)


def test_a_build_report_and_its_stored_validation_round_trip_through_json():
    artifact = inspect_artifact(FORMAT_1 / "artifact")
    changed_clip = ChangedClip("en", "a.wav", reference=None, dense="a", built="b", edits=1)
    validation = ValidationReport.from_dict(
        artifact.check.to_dict() | {"changed": [changed_clip.to_dict()]}
    )
    attempt = BuildAttempt(1000, None, artifact.check.expected_loss, verdict="inconclusive")
    report = BuildReport("balanced", artifact.pruning, EXPORT, validation, [attempt], page=None)
    assert_round_trips(report)
    assert report.to_stored_validation() == artifact.check  # without the changed clip
    assert_round_trips(artifact.check)


def test_unknown_keys_are_ignored():
    assert ExportReport.from_dict(EXPORT.to_dict() | {"added_later": 1}) == EXPORT


@pytest.mark.parametrize("name", ["artifact", "packed-artifact"])
def test_a_format_1_manifest_parses_with_defaults_and_renders(name):
    manifest = json.loads((FORMAT_1 / name / "manifest.json").read_text("utf-8"))
    assert "includes_retried" not in manifest["check"]["built_ms"]
    assert "rejection_threshold" not in manifest["pruning"]

    artifact = inspect_artifact(FORMAT_1 / name)
    assert artifact.check.built_ms.includes_retried is False
    assert artifact.pruning.rejection_threshold is None
    stored = artifact.to_dict()  # the defaults do not appear in `inspect --json`
    assert (stored["check"], stored["pruning"]) == (manifest["check"], manifest["pruning"])

    text = format_artifact(artifact)
    assert f"{manifest['pruning']['sparsity']:.1%} of the matrix weights pruned" in text
    assert "Validation: inconclusive, at a limit of 1.05x" in text
    assert "Retried clips, excluded: 4 in dense, 4 in built." in text
