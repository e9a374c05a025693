"""Find and run external programs, and report their failures as `InputError`."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from phoneprune_runtime import InputError

# The hosts' libraries and converters send telemetry unless these are set.
_TELEMETRY_OPT_OUT = {
    "CI": "true",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_MAX_ERROR_LINES = 4
_MAX_ERROR_CHARACTERS = 600


def find_executable(*names: str, required_by: str) -> str:
    """Return the path of the first of `names` on the PATH. `required_by` is for the error."""
    for name in names:
        if path := shutil.which(name):
            return path
    raise InputError(f"{required_by} requires {' or '.join(names)} on the PATH")


def run_command(
    *command: str | Path, stdin: str | None = None, extra_env: Mapping[str, str] | None = None
) -> None:
    """Run `command` with its output captured, and raise `InputError` if it fails."""
    process = subprocess.run(
        command,
        input=stdin,
        env={**os.environ, **_TELEMETRY_OPT_OUT, **(extra_env or {})},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if process.returncode != 0:
        cause = _summarize_stderr(process.stderr) or f"exit status {process.returncode}"
        raise InputError(f"{Path(command[0]).name} failed: {cause}")


def _summarize_stderr(stderr: str) -> str:
    """Return the last lines that mention an error or, if none does, the last lines."""
    lines = stderr.strip().splitlines()
    error_lines = [line for line in lines if "error" in line.lower()] or lines
    return " ".join(error_lines[-_MAX_ERROR_LINES:])[-_MAX_ERROR_CHARACTERS:]
