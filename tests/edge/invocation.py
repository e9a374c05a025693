"""Run the command line: in this process, where a test can patch what it calls, or in another."""

import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest

from phoneprune_edge import cli

COMMAND = [Path(sys.executable).with_name("phoneprune-edge")]
_EXTRA_MODULES = [
    *("torch", "transformers", "onnx", "safetensors", "jiwer", "jinja2", "huggingface_hub"),
    *("h11", "python_multipart", "wyoming"),
]
# The same command, where importing anything from an extra fails.
RUNTIME_ONLY_COMMAND = [
    sys.executable,
    "-c",
    f"import sys; sys.modules.update(dict.fromkeys({_EXTRA_MODULES}))\n"
    "from phoneprune_edge.cli import main; main()",
]


@dataclass(frozen=True)
class Invocation:
    status: int
    stdout: str
    stderr: str

    def get_output(self):
        assert self.status == 0, self.stderr
        return self.stdout

    def get_error_line(self):
        (line,) = (line for line in self.stderr.splitlines() if "error:" in line)
        assert line.startswith("error: ")
        return line

    def assert_only_error(self, cause):
        assert self.status != 0 and self.stdout == ""
        assert self.stderr.splitlines() == [self.get_error_line()]
        assert cause in self.stderr


def invoke_main(capsys, *arguments):
    capsys.readouterr()
    status = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["phoneprune-edge", *map(str, arguments)])
        patch.setattr(cli, "raise_on_interrupt", nullcontext)  # pytest keeps its signal handlers
        try:
            cli.main()
        except SystemExit as system_exit:
            status = system_exit.code
    return Invocation(status, *capsys.readouterr())


def invoke_subprocess(*arguments, command=COMMAND, stdin=b""):
    result = subprocess.run([*command, *map(str, arguments)], input=stdin, capture_output=True)
    return Invocation(result.returncode, result.stdout.decode(), result.stderr.decode())
