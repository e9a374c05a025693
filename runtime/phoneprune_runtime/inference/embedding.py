"""Read tokens' rows of the quantized embedding matrix from the weights file.

A lookup inside the graph would keep a second copy of the embedding resident, in addition to the one
that ONNX Runtime prepacks for the output projection: the system maps far more than the rows read.
"""

import io
import weakref
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray


class EmbeddingReader:
    """A thread-safe reader of the embedding matrix that starts at `offset_bytes` in `weights`.

    `weights` is the path of the weights file, or its content.
    """

    def __init__(self, weights: Path | bytes, offset_bytes: int, row_shape: list[int]) -> None:
        self.row_shape = row_shape
        self._offset_bytes = offset_bytes
        self._lock = Lock()
        self._file = io.FileIO(weights) if isinstance(weights, Path) else io.BytesIO(weights)
        weakref.finalize(self, self._file.close)

    def read_rows(self, tokens: list[int], out: NDArray[np.uint8]) -> None:
        """Read the row of `tokens[i]` into `out[i]`."""
        with self._lock:
            for token, row in zip(tokens, out, strict=True):
                self._file.seek(self._offset_bytes + token * row.nbytes)
                self._file.readinto(row.data)
