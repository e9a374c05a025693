"""What `build` and `verify` print, write and raise when they fail."""

import json
import pickle
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from phoneprune_edge import BuildError, InfeasiblePlanError, build_artifact, inspect_artifact
from phoneprune_edge.compression.pipeline import compress_model
from phoneprune_edge.evaluation import validation
from phoneprune_edge.workflows import build_stages, verify
from phoneprune_export.checkpoint_storage import load_checkpoint
from phoneprune_runtime import Transcriber
from tests.compatibility.outputs import FORMAT_1
from tests.edge.invocation import invoke_main
from tests.tiny_models import write_manifest


@pytest.fixture
def run_build(quick_pipeline, fixed_text_checkpoint, short_corpus, tmp_path, capsys):
    def invoke_build(*options):
        arguments = fixed_text_checkpoint, "-o", tmp_path / "out", "--calibration", short_corpus
        return invoke_main(capsys, "build", *arguments, *options)

    return invoke_build


@pytest.fixture
def empty_hypotheses(monkeypatch):
    """Make every artifact, but not the source model, give no text during validation."""

    def transcribe_nothing(_transcriber, validation_sets, _model_name):
        return {code: [""] * len(validation_sets[code].samples) for code in validation_sets}

    for module in (validation, build_stages):
        monkeypatch.setattr(module, "transcribe_validation_sets", transcribe_nothing)


@pytest.fixture
def earlier_artifact(tmp_path):
    return shutil.copytree(FORMAT_1 / "artifact", tmp_path / "out")


@pytest.fixture
def single_failing_plan(monkeypatch):
    """Replace the search, whose statistics are slow, with one magnitude pruning that fails."""

    def search_once(_cost_model, _latency_scale, _constraints, build_plan, _start_at_limit):
        assert build_plan(None).verdict == "failed"
        raise InfeasiblePlanError("no plan fits")

    def prune_by_magnitude(statistics, config, *arguments):
        return compress_model(statistics, replace(config, method="l1"), *arguments)

    monkeypatch.setattr(build_stages, "calibrate_cost_model", lambda *_: (None, 1))
    monkeypatch.setattr(build_stages, "search_plans", search_once)
    monkeypatch.setattr(build_stages, "compress_model", prune_by_magnitude)


@pytest.fixture
def private_cache(tmp_path_factory, monkeypatch):
    """Keep stubbed hypotheses out of the cache that other tests share."""
    monkeypatch.setenv("PHONEPRUNE_CACHE", str(tmp_path_factory.mktemp("private-cache")))


@pytest.mark.usefixtures("empty_hypotheses", "single_failing_plan", "private_cache")
@pytest.mark.parametrize("preset", ["dense", "balanced"])
def test_a_failed_preset_reports_and_keeps_the_earlier_artifact(
    run_build, earlier_artifact, preset
):
    result = run_build("--preset", preset, "--json")
    assert result.status == 1
    assert "validation failed in en (empty output on" in result.get_error_line()
    report = json.loads(result.stdout)
    assert (report["check"]["verdict"], report["page"]) == ("failed", None)
    assert inspect_artifact(earlier_artifact) == inspect_artifact(FORMAT_1 / "artifact")
    assert list(earlier_artifact.parent.iterdir()) == [earlier_artifact]


@pytest.mark.usefixtures("empty_hypotheses", "private_cache")
def test_a_failed_sparsity_build_writes_its_files(run_build, earlier_artifact, tmp_path):
    result = run_build("--sparsity", 0.8, "--method", "l1")
    assert result.status == 1
    assert "validation failed in en (empty output on" in result.get_error_line()
    assert inspect_artifact(earlier_artifact).check.verdict == "failed"
    assert "Validation: failed" in result.stdout
    assert "Validation: failed" in (tmp_path / "out-report.html").read_text()


def write_file_during_validation(monkeypatch, path):
    validate = validation.AccuracyValidator.validate

    def write_and_validate(*arguments):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
        return validate(*arguments)

    monkeypatch.setattr(validation.AccuracyValidator, "validate", write_and_validate)


@pytest.mark.usefixtures("quick_pipeline")
@pytest.mark.parametrize("name", ["out/notes.txt", "out-report.html"])
def test_a_file_created_during_a_build_and_the_artifact_both_survive(
    fixed_text_checkpoint, tmp_path, monkeypatch, name
):
    write_file_during_validation(monkeypatch, tmp_path / name)
    with pytest.raises(BuildError, match=f"artifact is in {tmp_path}/out-recovered$") as raised:
        build_artifact(fixed_text_checkpoint, tmp_path / "out", preset="dense")
    assert (tmp_path / name).read_text() == "mine"
    assert inspect_artifact(tmp_path / "out-recovered").check.goal == "dense"
    assert "Validation: " in (tmp_path / "out-recovered-report.html").read_text()
    copied = pickle.loads(pickle.dumps(raised.value))  # as a process pool returns it
    assert (str(copied), copied.report) == (str(raised.value), raised.value.report)


def test_a_blocked_checkpoint_directory_does_not_discard_the_artifact(
    run_build, tmp_path, monkeypatch
):
    write_file_during_validation(monkeypatch, tmp_path / "pruned" / "notes.txt")
    result = run_build("--method", "l1", "--keep-checkpoint", tmp_path / "pruned")
    assert result.status == 1 and f"is in {tmp_path}/pruned-recovered" in result.get_error_line()
    assert load_checkpoint(tmp_path / "pruned-recovered").languages == ["en"]
    assert inspect_artifact(tmp_path / "out").check.goal == "sparsity"


@pytest.mark.parametrize(
    ("is_transcribed", "control_error_count", "host_error_count", "cause"),
    [
        (True, 0, 43, "43% of 100 words differ from the reference"),
        (False, 0, 43, "43% of 100 words differ from the reference"),
        (False, 0, 10, None),
        (False, 35, 43, None),  # the source itself is that unstable
        (False, 60, 60, "60% disagreement, over the limit of 50%"),
    ],
)
def test_verify_fails_on_gross_damage_after_its_report(
    clip,
    tmp_path,
    monkeypatch,
    capsys,
    is_transcribed,
    control_error_count,
    host_error_count,
    cause,
):
    source_text, control_text, host_text = (
        "wrong " * count + "right " * (100 - count)
        for count in (0, control_error_count, host_error_count)
    )
    row = {"audio": str(clip.audio), "language": "en"}
    write_manifest(tmp_path, [row | {"text": source_text} if is_transcribed else row])

    def transcribe_stub(*_, vad=True, **__):  # only the control is decoded with VAD
        return SimpleNamespace(text=control_text if vad else source_text, language="en")

    monkeypatch.setattr(Transcriber, "transcribe", transcribe_stub)
    host_result = SimpleNamespace(texts=[host_text], latencies_seconds=[1], version="a host")
    monkeypatch.setattr(verify, "transcribe_in_host", lambda *_: host_result)
    artifact = FORMAT_1 / "artifact"
    result = invoke_main(capsys, "verify", artifact, tmp_path, "--source", artifact, "--json")
    (english,) = json.loads(result.stdout)["languages"]
    if cause:
        assert result.status == 1 and cause in english["failure"] in result.get_error_line()
    else:
        assert (result.status, english["failure"]) == (0, None)
