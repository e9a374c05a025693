"""Successful runs of evaluate, verify and profile."""

import json
from dataclasses import replace

import pytest

from phoneprune_edge import export_artifact
from phoneprune_runtime import Transcriber
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from tests.edge.invocation import RUNTIME_ONLY_COMMAND, invoke_main, invoke_subprocess
from tests.tiny_models import copy_directory, write_manifest, write_tiny_corpus


@pytest.fixture
def corpus_with_one_error(clip, tmp_path):
    text = clip.text.replace("captain", "pilot")
    return write_manifest(tmp_path, [{"audio": str(clip.audio), "text": text, "language": "en"}])


def test_evaluate_takes_an_artifact_and_a_checkpoint(
    base_artifact, clip, corpus_with_one_error, capsys
):
    arguments = "evaluate", base_artifact, corpus_with_one_error
    output = invoke_main(capsys, *arguments, "--baseline", "openai/whisper-base", "--json")
    (result,) = json.loads(output.get_output())
    assert result["model"]["error"]["value"] == 1 / len(clip.text.split())
    assert result["error_ratio"]["value"] == 1
    assert "WER" in invoke_main(capsys, *arguments).get_output()


@pytest.mark.slow
def test_evaluate_compares_with_each_baseline(
    tiny_artifact, corpus_with_one_error, tmp_path, capsys
):
    names = [str(tiny_artifact), str(copy_directory(tiny_artifact, tmp_path))]
    arguments = (
        "evaluate",
        tiny_artifact,
        corpus_with_one_error,
        *(f"--baseline={n}" for n in names),
    )
    (result,) = json.loads(invoke_main(capsys, *arguments, "--json").get_output())
    first, second = result["baselines"]
    assert [first["name"], second["name"]] == names and second["error_ratio"]["value"] == 1
    assert (result["baseline"], result["error_ratio"]) == (first["score"], first["error_ratio"])
    text = invoke_main(capsys, *arguments).get_output()
    assert all(f"Baseline: {name}\n" in text for name in names)


def test_verify_reports_agreement_with_the_source(base_artifact, corpus_with_one_error, capsys):
    result = invoke_main(
        capsys, "verify", base_artifact, corpus_with_one_error, "--source", base_artifact
    )
    title, _, row = result.get_output().splitlines()
    assert title.startswith("The native artifact in ")
    assert row.split()[:5] == ["en", "WER", "1", "1", "0.0%"]


@pytest.mark.usefixtures("quick_pipeline")
def test_verify_degrades_clips_only_on_request(fixed_text_checkpoint, tmp_path, capsys):
    artifact, speech = tmp_path / "artifact", write_tiny_corpus(tmp_path / "speech", 4, seconds=2)
    export_artifact(fixed_text_checkpoint, artifact, calibration=speech)
    arguments = "verify", artifact, speech, "--source", artifact
    (result,) = json.loads(invoke_main(capsys, *arguments, "--json").get_output())["languages"]
    assert (result["clips"], result["degraded_clips"]) == (4, 0)
    assert "Degraded clips: 1." in invoke_main(capsys, *arguments, "--degrade").get_output()


def test_profile_reports_operators_with_only_the_runtime(base_artifact, clip, samples, capsys):
    arguments = "profile", base_artifact, clip.audio, "--runs", 2
    result = invoke_subprocess(*arguments, "--json", command=RUNTIME_ONLY_COMMAND)
    report = json.loads(result.get_output())
    assert (report["runs"], report["audio_seconds"]) == (2, len(samples) / SAMPLE_RATE)
    calls = {(row["graph"], row["name"]): row["calls"] for row in report["operators"]}
    assert calls["encoder", "Exp"] == 6 * 8 and ("encoder", "Scan") not in calls
    assert report["peak_memory_bytes"] > report["size_bytes"]
    assert "decoder MatMulNBits" in invoke_main(capsys, *arguments).get_output()


@pytest.mark.slow
def test_profile_summarizes_the_timed_runs_without_the_warm_up(
    tiny_artifact, clip, monkeypatch, capsys
):
    requested_languages, encoder_seconds = [], iter([100, 1, 3, 100])
    transcribe = Transcriber.transcribe

    def transcribe_with_known_timings(transcriber, audio, language, **options):
        requested_languages.append(language)
        timings = {"audio": 0.25, "encoder": next(encoder_seconds), "decoder": 0.5, "words": 0.25}
        transcript = transcribe(transcriber, audio, language, vad=False, temperature=0, **options)
        return replace(transcript, timings=timings, duration=12)

    monkeypatch.setattr(Transcriber, "transcribe", transcribe_with_known_timings)
    options = "--language", "ko", "--language", "English", "--runs", 2, "--json"
    result = invoke_main(capsys, "profile", tiny_artifact, clip.audio, *options)
    report = json.loads(result.get_output())
    assert requested_languages == [("ko", "English")] * 4  # warm-up, two timed runs, traced run
    assert report["stages_ms"]["encoder"] == pytest.approx({"mean": 2000, "p50": 2000, "p95": 2900})
    assert report["stages_ms"]["total"]["mean"] == 3000
    assert report["real_time_factor"] == 3 / 12
