"""The cache of the hosts' packages. These tests need no network."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from zipfile import ZipFile

import pytest

from phoneprune_edge.hosts import environments
from phoneprune_edge.hosts.environments import (
    ensure_directory,
    ensure_node_modules,
    ensure_python_environment,
)
from phoneprune_edge.hosts.subprocesses import run_command
from phoneprune_runtime import InputError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PHONEPRUNE_CACHE", str(tmp_path / "cache"))


def test_each_package_list_is_installed_once(monkeypatch):
    installed = []
    monkeypatch.setattr(environments, "find_executable", lambda name, required_by: name)
    monkeypatch.setattr(environments, "run_command", lambda *command: installed.append(command[-1]))
    first, second, repeated = map(ensure_node_modules, ["a@1", "a@2", "a@1"])
    assert first == repeated != second
    assert installed == ["a@1", "a@2"]


@pytest.mark.parametrize("has_stale_marker", [False, True])
def test_interrupted_installation_is_discarded_and_repeated(tmp_path, has_stale_marker):
    directory = tmp_path / "environment"

    def create_partially(path):
        (path / "partial").mkdir(parents=True)
        raise KeyboardInterrupt

    def create(path):
        (path / "complete").mkdir(parents=True)

    if has_stale_marker:
        shutil.rmtree(ensure_directory(directory, "Installing", create))
    with pytest.raises(KeyboardInterrupt):
        ensure_directory(directory, "Installing", create_partially)
    ensure_directory(directory, "Installing", create)
    assert [path.name for path in directory.iterdir()] == ["complete"]


def test_concurrent_callers_wait_for_one_installation(tmp_path):
    created = []

    def create(path):
        path.mkdir()
        time.sleep(0.1)  # the other caller arrives while the directory is incomplete
        (path / "complete").touch()
        created.append(path)

    def is_complete_on_return():
        directory = ensure_directory(tmp_path / "environment", "Installing", create)
        return (directory / "complete").exists()

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(is_complete_on_return) for _ in range(2)]
    assert [future.result() for future in futures] == [True, True]
    assert len(created) == 1


@pytest.mark.slow
def test_python_environment_adds_its_packages_to_the_parent_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheel = tmp_path / "stub_host-1-py3-none-any.whl"
    with ZipFile(wheel, "w") as archive:
        archive.writestr("stub_host.py", "import filelock")
        archive.writestr(
            "stub_host-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: stub-host\nVersion: 1\nRequires-Dist: filelock\n",
        )
        archive.writestr("stub_host-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("stub_host-1.dist-info/RECORD", "")
    python = ensure_python_environment(str(wheel))
    assert subprocess.run([python, "-c", "import stub_host"]).returncode == 0
    parent = subprocess.run([sys.executable, "-c", "import stub_host"], capture_output=True)
    assert b"No module named 'stub_host'" in parent.stderr


def test_failed_command_reports_its_error_line():
    with pytest.raises(InputError, match=r"failed: ERROR: no such package$"):
        run_command(sys.executable, "-c", r"raise SystemExit('ERROR: no such package\nA hint')")
