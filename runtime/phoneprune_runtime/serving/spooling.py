"""Temporary storage for a request's audio."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import IO

from phoneprune_runtime.errors import is_out_of_memory
from phoneprune_runtime.serving.request_errors import RequestError

_MAX_MEMORY_BYTES = 1 << 20


@contextmanager
def open_spool() -> Iterator[IO[bytes]]:
    """Yield a file that moves to disk above 1 MiB. An `OSError` in the block becomes a 503."""
    spool = SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
    try:
        yield spool
    except OSError as error:
        if is_out_of_memory(error):
            raise
        message = f"the server cannot store the audio in a temporary file: {error.strerror}"
        raise RequestError(503, "storage_unavailable", message) from error
    finally:
        with suppress(OSError):  # closing repeats a failed write, and closes the file regardless
            spool.close()
