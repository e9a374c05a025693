"""The contract of the public functions: lazy imports, validated options and frozen results."""

import dataclasses
import inspect
import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import phoneprune_edge
from phoneprune_edge import InputError, OptionError, build_artifact, inspect_artifact
from phoneprune_edge.conversion import baseline, source_model
from phoneprune_edge.planning.constraints import BALANCED, FIXED_SPARSITY, SMALL, make_budget
from phoneprune_edge.workflows import arguments
from phoneprune_runtime.artifact.manifest import read_manifest, write_manifest
from tests.compatibility.outputs import FORMAT_1

FUNCTION_NAMES = [name for name in phoneprune_edge.__all__ if name.islower()]
NO_GOAL = dict.fromkeys(
    ("preset", "max_size", "max_latency", "max_loss", "sparsity", "method", "recovery", "teacher")
)


def run_python(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_importing_the_package_or_inspecting_does_not_import_torch():
    run_python(f"""
import sys, phoneprune_edge
assert not {{"numpy", "onnxruntime"}} & sys.modules.keys()
phoneprune_edge.inspect_artifact({str(FORMAT_1 / "artifact")!r})
assert not {{"torch", "transformers", "onnx", "click"}} & sys.modules.keys()
""")


@pytest.mark.slow
def test_imports_change_nothing_process_wide():
    run_python("""
import logging, os, signal, sys
import torch, transformers.modeling_utils, peft  # their own changes are not ours

def get_state():
    root = logging.getLogger()
    return (
        dict(os.environ), root.level, list(root.handlers), signal.getsignal(signal.SIGINT),
        sys.unraisablehook, torch.get_num_threads(), torch.is_grad_enabled(),
        transformers.logging.get_verbosity(), logging.getLogger("phoneprune_edge").level,
    )

expected = get_state()
from phoneprune_edge import *
assert get_state() == expected
""")


def test_every_public_name_resolves_and_no_other_does():
    assert all(getattr(phoneprune_edge, name).__name__ == name for name in phoneprune_edge.__all__)
    assert set(phoneprune_edge.__all__) <= set(dir(phoneprune_edge))
    assert not hasattr(phoneprune_edge, "build")


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_options_are_keyword_only_and_documented(name):
    function = getattr(phoneprune_edge, name)
    for parameter in inspect.signature(function).parameters.values():
        is_optional = parameter.default is not parameter.empty
        assert (parameter.kind == parameter.KEYWORD_ONLY) == is_optional
        assert f"{parameter.name}:" in function.__doc__ or f"`{parameter.name}`" in function.__doc__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": "0.5"}, "sparsity must be a number, got '0.5'"),
        ({"sparsity": True}, "sparsity must be a number, got True"),
        ({"triplets": 3.5}, "triplets must be an integer, got 3.5"),
        ({"triplets": 0}, "triplets must be from 1 to 4096, got 0"),
        ({"max_size": 0}, "max_size must be > 0, got 0"),
        ({"max_size": 40}, "max_size is in bytes, got 40: for megabytes write '40MB'"),
        ({"max_latency": float("nan")}, "max_latency must be > 0, got nan"),
        ({"max_loss": "much"}, "max_loss: 'much' is not a fraction"),
        ({"preset": "small", "max_loss": 0.1}, "preset and max_loss exclude each other"),
        ({"max_size": "40MB", "sparsity": 0.5}, "max_size and sparsity exclude each other"),
        ({"preset": "dense", "recovery": 1}, "dense and recovery exclude each other"),
        ({"preset": "dense", "teacher": "large"}, "dense and teacher exclude each other"),
        ({"teacher": "large", "recovery": 0}, "teacher needs recovery > 0, got 0"),
        ({"teacher": ""}, "teacher must be a non-empty string or a path, got ''"),
        ({"preset": "dense", "keep_checkpoint": "kept"}, "dense and keep_checkpoint exclude"),
        ({"target": None}, "target must be one of native"),
        ({"fold": "no"}, "fold must be True or False, got 'no'"),
        ({"languages": [1]}, "languages must be a string or a list of strings"),
        ({"calibration": [3]}, "calibration must be a non-empty string or a path, got 3"),
        ({"validation": ""}, "validation must be a non-empty string or a path, got ''"),
    ],
)
def test_an_invalid_option_is_rejected_before_any_work(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        build_artifact("never/opened", tmp_path / "parent" / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, BALANCED),
        ({"method": "obs"}, FIXED_SPARSITY),
        ({"recovery": 1}, FIXED_SPARSITY),
        ({"teacher": "large", "sparsity": 0.3}, FIXED_SPARSITY),
        ({"teacher": "large"}, BALANCED),
        ({"teacher": "large", "recovery": 1}, BALANCED),
        ({"preset": "small", "recovery": 1}, SMALL),
        ({"max_size": "40MB", "recovery": 1}, make_budget(max_size=40e6)),
        ({"max_size": "40"}, make_budget(max_size=40e6)),
        ({"max_size": 40_000_000}, make_budget(max_size=40e6)),
        ({"max_size": " 1.5 MiB"}, make_budget(max_size=1.5 * 2**20)),
        ({"max_latency": "0.2S", "max_loss": "5 %"}, make_budget(max_latency=200, max_loss=0.05)),
        ({"max_latency": "80ms", "max_loss": ".1"}, make_budget(max_latency=80, max_loss=0.1)),
    ],
)
def test_goal_options_give_their_constraints(options, expected):
    assert arguments.parse_constraints(**NO_GOAL | options) == expected


def test_paths_and_languages_take_one_value_or_several(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert arguments.parse_paths("speech", "~/audio") == [tmp_path / "audio"]
    assert arguments.parse_paths("speech", iter([tmp_path, "~x.wav"])) == [tmp_path, Path("~x.wav")]
    assert arguments.parse_language_codes("Korean") == ["ko"]
    assert arguments.parse_language_codes(("Korean", "auto", "eng", "en-US")) == ["ko", "en"]
    with pytest.raises(OptionError, match="speech must name at least one"):
        phoneprune_edge.evaluate_model("never/opened", [])


def test_a_missing_path_object_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(InputError, match=r"^openai/whisper-tiny does not exist$"):
        phoneprune_edge.export_artifact(Path("openai/whisper-tiny"), tmp_path / "out")


def test_an_artifact_report_round_trips_and_an_incomplete_one_is_an_input_error(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "artifact", tmp_path / "artifact")
    report = inspect_artifact(directory)
    assert type(report).from_dict(report.to_dict()) == report
    manifest = read_manifest(directory)
    del manifest.pruning["covers"]
    write_manifest(manifest, directory)
    with pytest.raises(InputError, match=r"is damaged.*pruning"):
        inspect_artifact(directory)


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


@pytest.mark.usefixtures("quick_pipeline")
def test_a_build_on_unlabelled_audio_loads_and_exports_its_source_once(
    fixed_text_checkpoint, short_corpus, tmp_path, monkeypatch
):
    unlabelled = shutil.ignore_patterns("*Grid", "*.jsonl")
    calibration = shutil.copytree(short_corpus, tmp_path / "calibration", ignore=unlabelled)
    validation = shutil.copytree(short_corpus, tmp_path / "validation", ignore=unlabelled)
    loads = count_calls(monkeypatch, source_model, "load_model")
    baseline_exports = count_calls(monkeypatch, baseline, "convert_checkpoint")
    report = build_artifact(
        fixed_text_checkpoint, tmp_path / "out", calibration=calibration, validation=validation
    )
    assert (len(loads), len(baseline_exports)) == (1, 1)
    assert report.export.languages == ["en"] and report.check.languages[0].clips == 10


@pytest.mark.usefixtures("quick_pipeline")
def test_a_build_logs_without_printing_and_returns_a_frozen_result(
    fixed_text_checkpoint, short_corpus, tmp_path, capsys, caplog
):
    options = {"calibration": [str(short_corpus)], "languages": ["en"], "target": "ort-mobile"}
    capsys.readouterr()
    report = build_artifact(str(fixed_text_checkpoint), str(tmp_path / "out"), **options)
    assert capsys.readouterr() == ("", "")
    assert ("phoneprune_edge", logging.WARNING) in [
        (record.name.partition(".")[0], record.levelno) for record in caplog.records
    ]
    assert type(report).from_dict(json.loads(json.dumps(report.to_dict()))) == report
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.goal = "small"
    inspected = inspect_artifact(tmp_path / "out")
    assert (inspected.target, inspected.size_bytes) == ("ort-mobile", report.export.size_bytes)
    assert (inspected.pruning, inspected.check) == (report.pruning, report.to_stored_validation())
