"""Write an output directory atomically, without overwriting files that this tool did not write."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from phoneprune_runtime.artifact.directories import DirectoryFormat, is_os_metadata, list_entries
from phoneprune_runtime.errors import InputError


@dataclass(frozen=True)
class Staging:
    """Two empty directories on the destination's file system."""

    output_directory: Path  # renamed to the destination on success
    scratch_directory: Path  # for temporary files; always removed


class DestinationError(InputError):
    """The output is complete but could not replace its destination; see `output_directory`."""

    def __init__(self, message: str, output_directory: Path) -> None:
        super().__init__(message)
        self.output_directory = output_directory

    def __reduce__(self) -> tuple[type, tuple[str, Path]]:  # for process pools
        return type(self), (str(self), self.output_directory)


@contextmanager
def stage_directory(
    destination: Path,
    directory_format: DirectoryFormat,
    precondition: Callable[[], object] = lambda: None,
) -> Iterator[Staging]:
    """Yield a `Staging` whose output directory replaces `destination` if the block succeeds.

    Args:
        destination: Must be absent, empty, or an earlier output in `directory_format`.
        directory_format: Its header lists the files in `destination` that may be replaced.
        precondition: Runs before and after the block. It raises `InputError` to forbid the
            replacement.

    Raises:
        InputError: Before the block, if `destination` cannot be replaced or is locked.
        DestinationError: After the block, if the replacement is forbidden or fails.
    """
    destination = destination.resolve()
    _require_replaceable(destination, directory_format)
    if Path.cwd().is_relative_to(destination) or destination.is_mount():
        raise InputError(
            f"{destination} is a mount point or contains the working directory, so it cannot be "
            "replaced: choose a subdirectory of it"
        )
    precondition()
    root = destination.with_name(f".{destination.name}.phoneprune-partial")
    output, scratch, backup = root / "output", root / "scratch", root / "replaced"
    recovered: Path | None = None
    with _create_parents(root), _lock_directory(root, destination):
        try:
            _restore_backup(backup, destination)
            for leftover in root.iterdir():  # from a killed process
                if leftover.is_dir():
                    shutil.rmtree(leftover)
            output.mkdir()
            scratch.mkdir()
            yield Staging(output, scratch)
            try:
                precondition()
                _swap_directories(output, destination, backup, directory_format)
            except (InputError, OSError) as error:
                if not output.is_dir():
                    raise
                recovered = _recover_output(output, destination)
                message = f"{error}. The finished {directory_format.kind} is in {recovered}"
                if recovered == output:
                    message += ", which the next run removes"
                raise DestinationError(message, recovered) from error
        finally:
            _restore_backup(backup, destination)
            shutil.rmtree(scratch if recovered == output else root, ignore_errors=True)


@contextmanager
def _create_parents(path: Path) -> Iterator[None]:
    """Create the missing parents of `path`, and on exit remove those that are still empty."""
    missing_parents = list(takewhile(lambda parent: not os.path.lexists(parent), path.parents))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for directory in missing_parents:  # deepest first
            with suppress(OSError):
                _remove_if_empty(directory)


def _remove_if_empty(directory: Path) -> None:
    entries = list(directory.iterdir())
    if not all(is_os_metadata(entry.name) for entry in entries):
        return
    for entry in entries:
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    directory.rmdir()


@contextmanager
def _lock_directory(root: Path, destination: Path) -> Iterator[None]:
    root.mkdir(exist_ok=True)
    lock = FileLock(root / "lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"another run is writing {destination}") from error
    try:
        yield
    finally:
        lock.release()


def _swap_directories(
    output: Path, destination: Path, backup: Path, directory_format: DirectoryFormat
) -> None:
    # Files may have been added during a long run, or between this check and the rename.
    _require_replaceable(destination, directory_format)
    if destination.exists():
        destination.rename(backup)
        _require_only_listed_files(backup, destination, directory_format)
    output.rename(destination)


def _recover_output(output: Path, destination: Path) -> Path:
    """Rename `output` to an unused sibling of `destination`, if possible, and return its path."""
    suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
    paths = (destination.with_name(f"{destination.name}-recovered{suffix}") for suffix in suffixes)
    try:
        return output.rename(next(path for path in paths if not os.path.lexists(path)))
    except OSError:
        return output


def _restore_backup(backup: Path, destination: Path) -> None:
    """Roll back a swap that was interrupted between its two renames."""
    if backup.exists() and not destination.exists():
        backup.rename(destination)


def _require_replaceable(destination: Path, directory_format: DirectoryFormat) -> None:
    if destination.is_symlink():  # `destination` was resolved on entry, so the link is new
        raise InputError(f"{destination} became a symbolic link during the run")
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file: the output must be a directory")
    _require_only_listed_files(destination, destination, directory_format)


def _require_only_listed_files(
    directory: Path, destination: Path, directory_format: DirectoryFormat
) -> None:
    """Raise, naming `destination`, if `directory` contains a file that its header omits."""
    listed_names = directory_format.get_owned_files(directory)
    for name in list_entries(directory):
        if name not in listed_names:
            raise InputError(
                f"{destination} contains {name}, which is not part of an earlier "
                f"{directory_format.kind}: choose a new or empty directory"
            )
