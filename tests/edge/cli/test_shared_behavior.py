"""What all commands share: repeated options, log records and exhausted resources."""

import errno
import logging
import os
import subprocess
from pathlib import Path

import click
import pytest
import torch
from safetensors import SafetensorError

from phoneprune_edge.cli import cli
from phoneprune_edge.cli.diagnostics import describe_resource_error
from phoneprune_runtime import InputError
from tests.compatibility.outputs import FORMAT_1
from tests.edge.invocation import COMMAND, invoke_main


@pytest.fixture
def run_as_command(monkeypatch, capsys):
    def run_function(function):
        monkeypatch.setitem(cli.commands, "work", click.Command("work", callback=function))
        return invoke_main(capsys, "work")

    return run_function


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("build m -o a --output b", "-o/--output"),
        ("build m -o a --preset small --preset=dense", "--preset"),
        ("prune m -oa --sparsity 0.5 --sparsity 0.6", "--sparsity"),
        ("verify a b --source c --source d", "--source"),
        ("transcribe a b --format srt --format vtt", "--format"),
        ("transcribe a b --vad --no-vad", "--vad/--no-vad"),
        ("serve a --wyoming --wyoming 1", "--wyoming"),
        ("serve a --api-key secret1 --api-key secret2", "--api-key"),
    ],
)
def test_conflicting_option_values_are_refused(capsys, line, option):
    result = invoke_main(capsys, *line.split())
    expected = f"error: {option} was given 2 times with different values, but it takes one\n"
    assert (result.status, result.stderr) == (2, expected)


@pytest.mark.parametrize(
    "line",
    [
        "inspect {missing} --json --json",
        "transcribe {missing} a --format SRT --format srt --hotwords a --hotwords b",
        "transcribe {missing} --prompt --prompt -- --threads=1 --threads=2",
        "profile {missing} a --runs 2 --runs 02",
    ],
)
def test_equal_values_and_repeatable_options_are_accepted(capsys, tmp_path, line):
    arguments = [word.format(missing=tmp_path / "missing") for word in line.split()]
    assert invoke_main(capsys, *arguments).stderr == f"error: {tmp_path}/missing does not exist\n"


def allocate_with_torch():
    torch.empty(2**60, dtype=torch.uint8)


def make_raiser(error):
    def raise_error():
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (allocate_with_torch, "out of memory"),
        (make_raiser(MemoryError()), "out of memory"),
        (make_raiser(torch.OutOfMemoryError("CUDA out of memory.\nSee the docs")), "out of memory"),
        (make_raiser(OSError(errno.ENOMEM, "mmap")), "out of memory"),
        (make_raiser(OSError(errno.ENOSPC, "write")), "out of disk space"),
        (make_raiser(OSError("4096 requested and 0 written")), "out of disk space"),
        (make_raiser(SafetensorError("I/O error: No space left on device")), "out of disk space"),
    ],
)
def test_an_exhausted_resource_gives_one_error_line(run_as_command, function, cause):
    result = run_as_command(function)
    assert result.status == 1 and result.stderr.startswith(f"error: {cause}")
    assert len(result.stderr.splitlines()) == 1


def test_only_a_real_shortage_is_reported_as_one(run_as_command):
    wrapped = InputError("cannot load out of memory.wav")
    assert describe_resource_error(wrapped) is None
    wrapped.__cause__ = RuntimeError("std::bad_alloc")
    assert describe_resource_error(wrapped) == f"out of memory: {wrapped}"
    with pytest.raises(RuntimeError, match="a bug"):
        run_as_command(make_raiser(RuntimeError("a bug")))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output_gives_one_error_line():
    command = [*COMMAND, "inspect", FORMAT_1 / "artifact"]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, text=True, env=environment
        )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: out of disk space")


def test_log_records_are_printed_once(run_as_command, monkeypatch):
    def log_messages():
        server_logger = logging.getLogger("phoneprune_runtime.serving")
        monkeypatch.setattr(server_logger, "handlers", [logging.StreamHandler()])
        monkeypatch.setattr(server_logger, "propagate", True)
        logging.getLogger("phoneprune_edge.speech").warning("%d rows\nskipped", 2)
        logging.getLogger("phoneprune_edge.speech").info("a remark")
        logging.getLogger("phoneprune_runtime").warning("audio lost")
        logging.getLogger("phoneprune_runtime").info("not a warning")
        server_logger.getChild("http").warning("refused")

    for _ in range(2):
        lines = run_as_command(log_messages).stderr.splitlines()
        assert lines == ["warning: 2 rows skipped", "a remark", "warning: audio lost", "refused"]
