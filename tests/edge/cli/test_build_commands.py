"""Successful runs of build, prune, export, align and inspect."""

import json
import re
import shutil

import pytest

from phoneprune_edge import export_artifact
from phoneprune_edge.calibration import data
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_export.checkpoint_storage import load_checkpoint
from phoneprune_runtime import Transcriber
from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.artifact.manifest import read_manifest
from tests.edge.invocation import RUNTIME_ONLY_COMMAND, invoke_main, invoke_subprocess
from tests.tiny_models import TRANSCRIPT, write_tiny_checkpoint

pytestmark = pytest.mark.usefixtures("quick_pipeline")


@pytest.fixture
def run_build(fixed_text_checkpoint, tmp_path, capsys):
    def invoke_build(*options, model=fixed_text_checkpoint):
        return invoke_main(capsys, "build", model, "-o", tmp_path / "out", *options)

    return invoke_build


def test_build_reaches_a_sparsity_and_inspect_repeats_its_report(
    run_build, short_corpus, tmp_path, capsys
):
    output = run_build("--calibration", short_corpus, "--triplets", 3, "--sparsity", 0.4)
    for expected in ("Pruned 40.0%", "en WER", "other speakers", "Too few occurrences of: en: un"):
        assert expected in output.get_output()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out-report.html"]
    inspected = invoke_subprocess(
        "inspect", tmp_path / "out", "--json", command=RUNTIME_ONLY_COMMAND
    )
    manifest = json.loads(inspected.get_output())
    assert manifest["languages"] == ["en"] and manifest["check"]["verdict"] == "inconclusive"
    blocks = manifest["pruning"]["blocks"]
    assert {bits for block in blocks for bits in block["bits"]} == {8}
    assert 0.7 * manifest["size_bytes"] < sum(manifest["sizes"].values()) < manifest["size_bytes"]
    rescued_count = sum(block["rescued"] for block in blocks)
    assert rescued_count > 0
    text = invoke_main(capsys, "inspect", tmp_path / "out").get_output()
    page = (tmp_path / "out-report.html").read_text()
    for expected in (
        "Validation: inconclusive",
        "Size by component",
        "decoder 1 cross-attention",
        f"Weights rescued by the focus score: {rescued_count:,}",
        next(block["most_lifted"] for block in blocks if block["rescued"]),
    ):
        assert expected in text and expected in page


def test_build_meets_a_budget_or_names_the_nearest_plan(run_build, short_corpus, tmp_path):
    options = "--calibration", short_corpus, "--triplets", 3
    result = run_build(*options, "--max-size", "10kB")
    assert result.status == 1 and not list(tmp_path.iterdir())
    assert re.search(r"no plan fits .* nearest is estimated at [\d.]+ MiB", result.get_error_line())
    options += "--max-size", "0.55MB", "--keep-checkpoint", tmp_path / "kept", "--json"
    report = json.loads(run_build(*options).get_output())
    assert report["export"]["size_bytes"] == get_directory_size(tmp_path / "out") <= 550_000
    assert report["check"]["dense_size_bytes"] > 550_000
    export_artifact(tmp_path / "kept", tmp_path / "again", calibration=short_corpus)
    for name in ("weights.gz", "tokens.bin"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()


def test_an_unpacked_target_meets_a_budget(
    run_build, fixed_text_checkpoint, short_corpus, tmp_path
):
    dense = export_artifact(
        fixed_text_checkpoint, tmp_path / "dense", calibration=short_corpus, target="ort-mobile"
    )
    max_bytes = dense.size_bytes - 1000  # most of this artifact is overhead that no plan changes
    options = "--calibration", short_corpus, "--triplets", 3, "--target", "ort-mobile", "--json"
    report = json.loads(run_build(*options, "--max-size", f"{max_bytes / 1000}kB").get_output())
    assert report["export"]["size_bytes"] == get_directory_size(tmp_path / "out") <= max_bytes
    assert len(report["attempts"]) <= 2


def test_a_preset_takes_recovery(run_build, short_corpus, tmp_path):
    options = "--calibration", short_corpus, "--triplets", 3, "--target", "sherpa-onnx", "--json"
    report = json.loads(run_build(*options, "--preset", "small", "--recovery", 0.5).get_output())
    assert (report["goal"], report["export"]["target"]) == ("small", "sherpa-onnx")
    assert (report["pruning"]["recovery_passes"], report["pruning"]["teacher"]) == (0.5, None)
    assert report["pruning"]["sparsity"] > 0.45
    (attempt,) = report["attempts"]
    assert attempt["expected_mean_loss"] == attempt["expected_loss"] > 0  # of one language


def test_english_alone_builds_on_the_built_in_speech(run_build, short_corpus, monkeypatch):
    monkeypatch.setattr(data, "load_synthetic_clips", lambda: read_corpora([short_corpus]))
    report = json.loads(run_build("--language", "English", "--json").get_output())
    assert (report["goal"], report["export"]["languages"]) == ("balanced", ["en"])
    assert report["pruning"]["synthetic_speech"] and report["pruning"]["triplets"]["count"] > 0
    (english,) = report["check"]["languages"]
    assert (english["origin"], english["verdict"]) == ("synthetic speech", "inconclusive")


def test_untranscribed_audio_in_a_language_without_a_table_builds(
    run_build, short_corpus, tmp_path
):
    model = write_tiny_checkpoint(tmp_path / "model", languages=["de", "en"], fixed_text=TRANSCRIPT)
    shutil.copytree(
        short_corpus, tmp_path / "audio", ignore=shutil.ignore_patterns("*Grid", "*.jsonl")
    )
    options = "--calibration", tmp_path / "audio", "--language", "de", "--target", "optimum"
    output = run_build(*options, model=model).get_output()
    assert "No contrast table for de: scored on all speech frames" in output
    assert "Validation: inconclusive" in output and "de disagreement" in output
    assert "no distillation" in output and read_manifest(tmp_path / "out").languages == ["de"]


def test_a_dense_build_needs_no_calibration(run_build):
    report = json.loads(run_build("--preset", "DENSE", "--json").get_output())
    assert report["pruning"] is None and report["export"]["languages"] == ["en", "ko", "ja"]
    (english,) = report["check"]["languages"]
    assert (english["origin"], english["clips"]) == ("synthetic speech", 6)
    assert report["check"]["unchecked"] == ["ja", "ko"]


def test_prune_then_export_gives_an_artifact_that_transcribes(
    fixed_text_checkpoint, short_corpus, samples, tmp_path, capsys
):
    options = "--calibration", short_corpus, "--method", "L1", "--sparsity", 0.25
    result = invoke_main(
        capsys, "prune", fixed_text_checkpoint, "-o", tmp_path / "pruned", *options
    )
    assert "Pruned 25.0% of the transformer matrices: l1, no distillation" in result.get_output()
    assert load_checkpoint(tmp_path / "pruned").languages == ["en"]
    result = invoke_main(capsys, "export", tmp_path / "pruned", "-o", tmp_path / "out", "--no-fold")
    assert re.match(r"Exported [\d.]+ MiB for en, full window", result.get_output())
    assert Transcriber(tmp_path / "out").transcribe(samples).text == TRANSCRIPT


def test_align_writes_a_textgrid_for_each_clip(clip, tmp_path, capsys):
    result = invoke_main(capsys, "align", clip.audio.parent, "-o", tmp_path / "out")
    assert result.get_output() == "Aligned recordings: 6 in en.\n"
    assert len(list((tmp_path / "out").glob("*.TextGrid"))) == 6
