import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
SOURCES = {
    "phoneprune_edge": "phoneprune_edge",
    "phoneprune_export": "export/phoneprune_export",
    "phoneprune_runtime": "runtime/phoneprune_runtime",
    "phoneprune_web": "runtime/web",
}


def list_files(directory):
    return {
        p.relative_to(directory) for p in directory.rglob("*.*") if "__pycache__" not in p.parts
    }


@pytest.mark.slow
@pytest.mark.network  # pip fetches setuptools
def test_an_installed_wheel_is_complete_and_runs_outside_the_checkout(
    tiny_artifact, clip, tmp_path
):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in SOURCES.values():
        shutil.copytree(PROJECT / name, copy / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, copy)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", site, copy], check=True)
    for package, source in SOURCES.items():
        assert list_files(site / package) == list_files(PROJECT / source)
    command = [
        sys.executable,
        "-v",
        site / "bin/phoneprune-edge",
        "transcribe",
        tiny_artifact,
        clip.audio,
    ]
    environment = os.environ | {"PYTHONPATH": str(site)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
    assert bytes(site / "phoneprune_runtime/inference/engine.py") in result.stderr
