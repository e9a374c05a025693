"""Invalid input gives one error line and a non-zero exit status, and writes nothing."""

import pytest

from tests.compatibility.outputs import FORMAT_1
from tests.edge.invocation import RUNTIME_ONLY_COMMAND, invoke_main, invoke_subprocess


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("transcribe {artifact} {tmp}/missing.wav", "missing.wav does not exist"),
        ("transcribe {artifact} {artifact}/manifest.json", "cannot be read as audio"),
        ("transcribe {artifact} {clip} --language de", "'de'"),
        ("transcribe {artifact} {clip} --threads 0", "threads must be from 1"),
        ("transcribe {artifact} {clip} --temperature 0,hot", "list like"),
        ("transcribe {artifact} {clip} --sample-rate 8000", "--sample-rate requires --live"),
        ("transcribe {artifact} {artifact}", "contains no audio"),
        ("transcribe {model} {clip}", "not a phoneprune-edge artifact"),
        ("build {model} -o {out} --sparsity 50", "sparsity must be > 0 and <= 0.9, got 50"),
        ("prune {model} -o {out} --sparsity nan", "sparsity must be"),
        ("prune {model} -o {out} --gamma -1", "gamma must be"),
        ("prune {model} -o {out} --recovery -1", "recovery must be"),
        ("prune {model} -o {out} --method l2", "method must be one of phoneprune, obs"),
        ("build {model} -o {out} --preset dense --sparsity 0.5", "exclude each other"),
        ("build {model} -o {out} --preset dense --gamma 0.5", "exclude each other"),
        ("build {model} -o {out} --preset small --max-size 9MB", "exclude each other"),
        ("build {model} -o {out} --max-loss 5% --method obs", "exclude each other"),
        ("build {model} -o {out} --preset tiny", "preset must be one of dense, balanced, small"),
        ("build {model} -o {out} --max-size 40,5MB", "not a size like"),
        ("build {model} -o {out} --max-latency 0", "max_latency must be > 0, got 0"),
        ("build {model} -o {out} --max-loss 1.05", "write 5% or 0.05"),
        ("build {model} -o {out} --keep-checkpoint {out}/in", "must not contain each other"),
        ("build {model} -o {out} --contrasts {tmp}/missing.toml", "missing.toml is not a file"),
        ("build {model} -o {out}", "no calibration audio"),
        ("inspect {model}", "not a phoneprune-edge artifact"),
        ("align {model} -o {out}", "contains no audio files"),
        ("export {model} -o {out} --target coreml", "target must be one of native"),
        ("export {tmp}/missing -o {out}", "does not exist"),
        ("export {model} -o {model}", "choose a new or empty directory"),
        ("verify {artifact} {clip} --host deno", "host must be one of"),
    ],
)
def test_invalid_input_gives_one_error_line(tiny_checkpoint, clip, tmp_path, capsys, line, cause):
    paths = {
        "model": tiny_checkpoint,
        "artifact": FORMAT_1 / "artifact",
        "clip": clip.audio,
        "tmp": tmp_path,
        "out": tmp_path / "out",
    }
    invoke_main(capsys, *(word.format(**paths) for word in line.split())).assert_only_error(cause)
    assert not list(tmp_path.iterdir())


def test_another_file_at_the_reports_path_is_not_overwritten(tiny_checkpoint, tmp_path, capsys):
    (tmp_path / "out-report.html").write_text("mine")
    result = invoke_main(
        capsys, "build", tiny_checkpoint, "-o", tmp_path / "out", "--preset", "dense"
    )
    result.assert_only_error("is not a phoneprune-edge report")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["build", "prune", "export", "align", "evaluate", "verify"])
def test_a_command_names_the_extra_that_it_needs(tiny_checkpoint, tmp_path, name):
    rest = [tmp_path] if name in ("evaluate", "verify") else ["-o", tmp_path / "out"]
    result = invoke_subprocess(name, tiny_checkpoint, *rest, command=RUNTIME_ONLY_COMMAND)
    result.assert_only_error("pip install '.[build]'")
