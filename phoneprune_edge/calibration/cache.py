"""The on-disk cache of calibration statistics, which later runs reuse.

Tensors are read back one matrix at a time, so that a large model's factors never sit in memory.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import dacite
import numpy as np
from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file
from torch import Tensor

from phoneprune_edge.common.staging import stage_directory
from phoneprune_edge.model.hardware import get_device
from phoneprune_runtime.artifact.directories import DirectoryFormat, get_directory_size
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.process import get_cache_directory

_Record = TypeVar("_Record")

# Increment the version whenever a cached value would be computed or laid out differently.
_ENTRY_FORMAT = DirectoryFormat("measurement", "measurement.json", version=6)
_MAX_EARLIER_RUN_BYTES = 10 << 30
_logger = logging.getLogger(__name__)


def compute_digest(*parts: Any) -> str:
    """Return a short hash of arrays, and of other values with a stable `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:20]


@dataclass(frozen=True)
class TensorStore:
    """A cache entry with one record, a dataclass of tensors, for each matrix or block."""

    directory: Path

    def load(self, name: str, record_type: type[_Record], device: str | None = None) -> _Record:
        """Read the record of `name` onto `device`, by default the calibration device."""
        values: dict[str, Any] = {}
        for path, tensor in load_file(self.directory / name).items():
            *parents, key = path.split(".")
            node = values
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = tensor.to(device or get_device())
        return dacite.from_dict(record_type, values)


@dataclass(frozen=True)
class StatisticsCache:
    """The cached statistics of one model on one set of audio."""

    directory: Path
    _verified_entries: set[str] = field(default_factory=set, init=False)

    def get_or_compute_tensors(
        self, entry: str, compute: Callable[[], Iterable[tuple[str, object]]]
    ) -> TensorStore:
        """Return `entry`. If it is missing or damaged, store the named records of `compute`."""

        def write_records(directory: Path) -> None:
            for name, record in compute():
                save_file(dict(_flatten_tensors(record)), directory / name)

        return TensorStore(self._get_or_write_entry(entry, write_records))

    def get_or_compute_json(self, entry: str, compute: Callable[[], Any]) -> Any:
        """Return `entry`. If it is missing or damaged, store the JSON value of `compute`."""

        def write_value(directory: Path) -> None:
            (directory / "value").write_text(json.dumps(compute()))

        return json.loads((self._get_or_write_entry(entry, write_value) / "value").read_text())

    def _get_or_write_entry(self, entry: str, write: Callable[[Path], None]) -> Path:
        directory = self.directory / entry
        if entry in self._verified_entries:
            return directory
        try:
            _ENTRY_FORMAT.read_header(directory)
        except InputError:
            shutil.rmtree(directory, ignore_errors=True)
            with stage_directory(directory, _ENTRY_FORMAT) as staging:
                write(staging.output_directory)
                _ENTRY_FORMAT.write_header(staging.output_directory, {})
        self._verified_entries.add(entry)
        return directory


@contextmanager
def open_cache(key: str) -> Iterator[StatisticsCache]:
    """Lock the cache directory of `key`. A second run with that key waits, then reuses it."""
    root = get_cache_directory() / "measurements"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds transcripts of private audio
    directory = root / compute_digest(_ENTRY_FORMAT.version, key)
    if directory.exists():
        _logger.info("Reusing the calibration statistics in %s, once they are unlocked.", directory)
    with FileLock(directory.with_suffix(".lock")):
        directory.mkdir(exist_ok=True)
        os.utime(directory)
        _evict_least_recently_used([other for other in root.glob("*/") if other != directory])
        yield StatisticsCache(directory)


def _flatten_tensors(record: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of a nested dataclass under its dotted path. None is omitted."""
    for record_field in fields(record):
        value, path = getattr(record, record_field.name), prefix + record_field.name
        if is_dataclass(value):
            yield from _flatten_tensors(value, f"{path}.")
        elif value is not None:
            yield path, value.cpu().contiguous()


def _evict_least_recently_used(directories: list[Path]) -> None:
    total_bytes = 0
    with suppress(FileNotFoundError):  # another run is evicting too
        for directory in sorted(directories, key=lambda path: -path.stat().st_mtime):
            with suppress(Timeout), FileLock(directory.with_suffix(".lock"), blocking=False):
                total_bytes += get_directory_size(directory)
                if total_bytes > _MAX_EARLIER_RUN_BYTES:
                    shutil.rmtree(directory)
