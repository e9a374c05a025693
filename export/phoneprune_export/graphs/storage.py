"""ONNX external data: a raw file that hosts memory-map, or a gzip file of records that yield it."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_WRITE_CHUNK_BYTES = 1 << 16
_ALIGNMENT_BYTES = 64
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # deflate, no name or time, unknown OS
_FINAL_DEFLATE_BLOCK = b"\x03\x00"  # empty
# zlib starts a new Huffman code every 2 ** (memory level + 6) bytes.
_HUFFMAN_MEMORY_LEVELS = (6, 7, 9)
_PROBE_BYTES = 1 << 14


def write_uncompressed(file: BinaryIO, data: bytes) -> int:
    """Append `data` to `file` at an aligned offset, and return that."""
    file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
    offset = file.tell()
    # After one large write, Linux caches the file in 2 MB pages, and the lookup of a single
    # embedding would then make a whole such page resident.
    for start in range(0, len(data), _WRITE_CHUNK_BYTES):
        file.write(data[start : start + _WRITE_CHUNK_BYTES])
    return offset


class PackedWeightsFile:
    """The writer of a packed artifact's gzip file. Create it with `open_packed_weights`."""

    def __init__(self, file: BinaryIO) -> None:
        self.expanded_size_bytes = 0
        self._file = file
        self._checksum = 0
        self._content_bytes = 0
        file.write(_GZIP_HEADER)

    def allocate(self, size_bytes: int) -> int:
        """Reserve `size_bytes` of the expanded weights, and return their aligned offset."""
        offset = self.expanded_size_bytes + -self.expanded_size_bytes % _ALIGNMENT_BYTES
        self.expanded_size_bytes = offset + size_bytes
        return offset

    def write_record(self, record: bytes, tensors: Iterable[bytes]) -> int:
        """Append the serialized model `record`, and return its compressed size in bytes.

        `tensors` are substrings of `record`, in order. Each gets deflate blocks of its own.
        """
        content = struct.pack("<I", len(record)) + record
        self._checksum = zlib.crc32(content, self._checksum)
        self._content_bytes += len(content)
        return sum(self._file.write(_compress(part)) for part in _split_at(content, tensors))

    def write_trailer(self) -> None:
        trailer = struct.pack("<II", self._checksum, self._content_bytes % 2**32)
        self._file.write(_FINAL_DEFLATE_BLOCK + trailer)


@contextmanager
def open_packed_weights(path: Path) -> Iterator[PackedWeightsFile]:
    """Create the packed weights file at `path`. Save its graphs before the context ends."""
    with path.open("wb") as file:
        packed_file = PackedWeightsFile(file)
        yield packed_file
        packed_file.write_trailer()


def _split_at(content: bytes, substrings: Iterable[bytes]) -> Iterator[bytes]:
    """Cut `content` before each of `substrings`, so that a part is one of them and what follows."""
    start = search_start = 0
    for substring in substrings:
        end = content.index(substring, search_start)
        yield content[start:end]
        start, search_start = end, end + len(substring)
    yield content[start:]


def _compress(data: bytes) -> bytes:
    """Return the smallest of several encodings of `data`, as non-final deflate blocks.

    String matching helps node lists and tables, but only adds cost to weights, which have no
    repeats. It is also slow, so it is tried on a prefix first.
    """
    candidates = [_deflate(data, zlib.Z_HUFFMAN_ONLY, level) for level in _HUFFMAN_MEMORY_LEVELS]
    probe = data[:_PROBE_BYTES]
    if len(_deflate(probe, zlib.Z_DEFAULT_STRATEGY)) < len(_deflate(probe, zlib.Z_HUFFMAN_ONLY)):
        candidates.append(_deflate(data, zlib.Z_DEFAULT_STRATEGY))
    return min(candidates, key=len)


def _deflate(data: bytes, strategy: int, memory_level: int = 8) -> bytes:
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=memory_level, strategy=strategy)
    return compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)
