"""Expand the `weights.gz` of a packed artifact into the content of `weights.bin`.

The gzip file holds a sequence of records: a little-endian uint32 byte count, and an ONNX model
without inputs. The name of each output of that model is its byte offset in `weights.bin`.
"""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.artifact.manifest import ARTIFACT_FORMAT
from phoneprune_runtime.errors import get_first_line
from phoneprune_runtime.inference.sessions import evaluate_record

_LENGTH_FIELD_BYTES = 4
_OUTPUT_TYPES = ("uint8", "int8", "int32", "float32")


def expand_weights(packed_path: Path, size_bytes: int) -> bytes:
    """Return the `size_bytes` bytes that `packed_path` expands to."""
    weights = io.BytesIO(bytes(size_bytes))
    for offset, data in iterate_tensors(packed_path, size_bytes):
        weights.seek(offset)
        weights.write(data)
    return weights.getvalue()


def iterate_tensors(packed_path: Path, size_bytes: int) -> Iterator[tuple[int, memoryview]]:
    """Yield the offset and the bytes of each output of each record in `packed_path`.

    Raises:
        InputError: If a record is invalid, or if an output does not lie within `size_bytes`.
    """
    try:
        for record in _read_records(packed_path):
            for name, array in _evaluate_stored_record(record).items():
                yield _parse_offset(name, array, size_bytes), array.reshape(-1).view(np.uint8).data
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        reason = f"{packed_path.name}: {get_first_line(error)}"
        raise ARTIFACT_FORMAT.make_damage_error(packed_path.parent, reason) from error


def _read_records(packed_path: Path) -> Iterator[bytes]:
    with gzip.open(packed_path) as file:
        while length_field := file.read(_LENGTH_FIELD_BYTES):
            length = int.from_bytes(length_field, "little")
            record = file.read(length)
            if len(length_field) + len(record) < _LENGTH_FIELD_BYTES + length:
                raise ValueError(f"a record of {length} bytes extends past the end of the file")
            yield record


def _evaluate_stored_record(record: bytes) -> dict[str, NDArray]:
    try:
        return evaluate_record(record)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        raise ValueError(get_first_line(error)) from error


def _parse_offset(name: str, array: NDArray, size_bytes: int) -> int:
    if array.dtype.name not in _OUTPUT_TYPES:
        raise ValueError(f"output {name!r} has the unsupported type {array.dtype}")
    if not name.isdecimal() or int(name) + array.nbytes > size_bytes:
        raise ValueError(
            f"{array.nbytes} bytes at offset {name!r} lie outside expanded_bytes={size_bytes}"
        )
    return int(name)
