"""The on-disk cache of expanded weights, which lets ONNX Runtime memory-map a packed artifact.

An entry is a directory that is named by the SHA-256 of `weights.gz` and the expanded size. It holds
`weights.bin`, followed by a checksum. It also holds an empty *marker* file for each `weights.gz`
that had this hash, named by that file's metadata, so that a later load need not compute the hash.

Writers hold one lock and publish by renaming, so readers need no lock. An evicted file stays valid
in each process that has it open or mapped.
"""

import os
import re
import shutil
import zlib
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from phoneprune_runtime.artifact.directories import get_directory_size
from phoneprune_runtime.artifact.manifest import WEIGHTS_FILE
from phoneprune_runtime.inference.expansion import iterate_tensors
from phoneprune_runtime.process import get_cache_directory, trim_heap

_MAX_CACHE_BYTES = 2 * 10**9  # the newest entry is kept even if it is larger
_MAX_MARKER_COUNT = 32  # in one entry
_LOCK_TIMEOUT_SECONDS = 120
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}-\d+")
_MARKER_PREFIX = "source-"
_LOCK_FILE = "writer.lock"
_PARTIAL_FILE = "partial.bin"  # the next writer replaces the one that a killed writer leaves
_GZIP_TRAILER_BYTES = 8  # the CRC-32 and the size of the content
_CHECKSUM_BLOCK_BYTES = 1 << 18
# After one large write, Linux caches the file in 2 MB pages, and an access to one row of a matrix
# would then make a whole such page resident.
_WRITE_CHUNK_BYTES = 1 << 16


def get_cached_weights(packed_path: Path, size_bytes: int) -> Path | None:
    """Return the path of the expansion of `packed_path`, or None if the cache is unusable.

    A missing or corrupt entry is written first.
    """
    try:
        root = get_cache_directory().resolve() / "weights"
        if root.is_relative_to(packed_path.parent.resolve()):
            return None
        marker_name = _get_marker_name(packed_path)
        marker = next(root.glob(f"*-{size_bytes}/{marker_name}"), None)
        entry = marker.parent if marker else root / f"{_compute_sha256(packed_path)}-{size_bytes}"
        if not _is_intact(entry, size_bytes):
            _create_entry(entry, packed_path, size_bytes, marker_name)
        _require_unchanged(packed_path, marker_name)
    except (OSError, RuntimeError):  # RuntimeError: no home directory, or no file locking
        return None
    with suppress(OSError):  # a read-only cache still serves its entries
        _record_use(entry, marker_name)
    return entry / WEIGHTS_FILE


def _get_marker_name(packed_path: Path) -> str:
    """Return a name that changes whenever the file is modified or replaced."""
    with packed_path.open("rb") as file:
        status = os.fstat(file.fileno())
        file.seek(-_GZIP_TRAILER_BYTES, os.SEEK_END)  # in case the timestamps are coarse or fixed
        trailer = int.from_bytes(file.read())
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _MARKER_PREFIX + "-".join(f"{field:x}" for field in (*fields, trailer))


def _require_unchanged(packed_path: Path, marker_name: str) -> None:
    if _get_marker_name(packed_path) != marker_name:
        raise OSError(f"{packed_path} changed while it was read")


def _compute_sha256(path: Path) -> str:
    import hashlib  # loads OpenSSL, which takes 3 MB

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record_use(entry: Path, marker_name: str) -> None:
    markers = list(entry.glob(f"{_MARKER_PREFIX}*"))
    if len(markers) > _MAX_MARKER_COUNT:
        for marker in markers:
            marker.unlink()
    (entry / marker_name).touch(mode=0o600)
    os.utime(entry)


def _is_intact(entry: Path, size_bytes: int) -> bool:
    try:
        with (entry / WEIGHTS_FILE).open("rb") as file:
            return _compute_checksum(file, size_bytes) == file.read()
    except OSError:
        return False


def _compute_checksum(file: BufferedIOBase, size_bytes: int) -> bytes:
    """Read `size_bytes`, and return the CRC-32 of each block's sum of 64-bit words.

    It takes a third of the time of a CRC-32 of the bytes themselves.
    """
    block, checksum = np.empty(_CHECKSUM_BLOCK_BYTES, np.uint8), 0
    for offset in range(0, size_bytes, len(block)):
        read_count = file.readinto(block[: size_bytes - offset].data)
        block[read_count:] = 0
        checksum = zlib.crc32(block.view(np.uint64).sum().tobytes(), checksum)
    return checksum.to_bytes(4)


def _create_entry(entry: Path, packed_path: Path, size_bytes: int, marker_name: str) -> None:
    from filelock import FileLock  # takes 20 ms to import, which a cache hit avoids

    root = entry.parent
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # a fine-tune's weights may be private
    with FileLock(root / _LOCK_FILE, _LOCK_TIMEOUT_SECONDS):
        if _is_intact(entry, size_bytes):  # the previous holder of the lock wrote it
            return
        shutil.rmtree(entry, ignore_errors=True)
        _evict_least_recently_used(root, _MAX_CACHE_BYTES - size_bytes)
        partial_path = root / _PARTIAL_FILE
        try:
            _write_expansion(partial_path, packed_path, size_bytes)
            _require_unchanged(packed_path, marker_name)
            entry.mkdir(mode=0o700, exist_ok=True)
            partial_path.replace(entry / WEIGHTS_FILE)
        finally:
            partial_path.unlink(missing_ok=True)
    trim_heap()


def _write_expansion(path: Path, packed_path: Path, size_bytes: int) -> None:
    path.touch(mode=0o600)
    with path.open("w+b") as file:
        for offset, data in iterate_tensors(packed_path, size_bytes):
            file.seek(offset)
            for start in range(0, len(data), _WRITE_CHUNK_BYTES):
                file.write(data[start : start + _WRITE_CHUNK_BYTES])
        file.truncate(size_bytes)  # extends the file with zeros
        file.seek(0)
        file.write(_compute_checksum(file, size_bytes))


def _evict_least_recently_used(root: Path, max_total_bytes: int) -> None:
    entries = [entry for entry in root.iterdir() if _ENTRY_NAME.fullmatch(entry.name)]
    total_bytes = 0
    for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime_ns):
        total_bytes += get_directory_size(entry)
        if total_bytes > max_total_bytes:
            shutil.rmtree(entry, ignore_errors=True)  # Windows cannot delete a file that is open
