"""Install other runtimes' packages in the user's cache, in one directory per package list."""

import logging
import shutil
import sys
import sysconfig
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from phoneprune_edge.hosts.subprocesses import find_executable, run_command
from phoneprune_runtime.process import get_cache_directory

_logger = logging.getLogger(__name__)


def get_environments_directory() -> Path:
    return get_cache_directory() / "hosts"


def ensure_directory(directory: Path, log_message: str, create: Callable[[Path], None]) -> Path:
    """Call `create(directory)` unless an earlier call completed, and return `directory`.

    A file lock serializes concurrent processes. A marker file records completion, so the partial
    output of an interrupted call is deleted and created again. `create` receives a path that does
    not exist, and `log_message` is logged before it runs.
    """
    marker = directory.with_name(f"{directory.name}.done")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        if not (marker.exists() and directory.exists()):
            _logger.info(log_message)
            marker.unlink(missing_ok=True)  # it outlives a directory that the user deleted
            shutil.rmtree(directory, ignore_errors=True)
            create(directory)
            marker.touch()
    return directory


def ensure_python_environment(*packages: str) -> Path:
    """Install `packages` in a cached virtual environment, and return its interpreter.

    The environment falls back to this interpreter's site-packages, so that large shared
    dependencies such as torch are not installed again.
    """

    def install(directory: Path) -> None:
        parent_site_packages = Path(sysconfig.get_path("purelib"))
        # Bootstrapping pip takes about 4 s, as long as an installation, so inherit it if possible.
        venv_flags = ["--without-pip"] if (parent_site_packages / "pip").is_dir() else []
        run_command(sys.executable, "-m", "venv", *venv_flags, directory)
        path_file = _get_venv_path(directory, "purelib") / "parent_environment.pth"
        path_file.write_text(str(parent_site_packages), "utf-8")
        python = _get_venv_path(directory, "scripts") / "python"
        run_command(python, "-m", "pip", "install", "--no-compile", *packages)

    directory = _ensure_environment(packages, f"{sys.prefix} {sys.version}", install)
    return _get_venv_path(directory, "scripts") / "python"


def ensure_node_modules(*packages: str) -> Path:
    """Install `packages` with npm in a cached directory, and return its `node_modules`."""

    def install(directory: Path) -> None:
        npm = find_executable("npm", required_by=f"installing {packages[0]}")
        directory.mkdir()
        flags = ["--ignore-scripts", "--no-audit", "--no-fund"]
        run_command(npm, "install", "--prefix", directory, *flags, *packages)

    return _ensure_environment(packages, "node", install) / "node_modules"


def _ensure_environment(
    packages: Sequence[str], interpreter_id: str, install: Callable[[Path], None]
) -> Path:
    cache_key = zlib.crc32(repr([interpreter_id, *packages]).encode())
    directory = get_environments_directory() / f"{cache_key:08x}"
    log_message = f"Installing {', '.join(packages)} in {directory} (first use only)."
    return ensure_directory(directory, log_message, install)


def _get_venv_path(directory: Path, sysconfig_name: str) -> Path:
    return Path(sysconfig.get_path(sysconfig_name, "venv", {"base": str(directory)}))
