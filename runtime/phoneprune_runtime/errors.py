"""The exception for invalid input, and functions that interpret other exceptions."""

import errno
import re
from collections.abc import Iterator

# EAGAIN is what pthread_create returns when it cannot allocate a stack.
_MEMORY_ERRNOS = (errno.ENOMEM, errno.EAGAIN)
# CPython, the dynamic loader, ONNX Runtime and torch report allocation failures by message only.
_MEMORY_MESSAGE = re.compile(
    r"can't start new thread|pthread_create failed|failed to map segment|mmap failed"
    r"|allocate memory|not enough memory|out of memory|bad[_ ]alloc",
    re.IGNORECASE,
)


class InputError(Exception):
    """Invalid input or a damaged artifact. The message is one line that names the cause."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an exception that it wraps, is an allocation failure."""
    return any(map(_is_allocation_failure, iterate_causes(error)))


def _is_allocation_failure(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    # The messages of `OSError` and `InputError` may quote any file name, so they are not searched.
    if isinstance(error, OSError):
        return error.errno in _MEMORY_ERRNOS
    return not isinstance(error, InputError) and bool(_MEMORY_MESSAGE.search(str(error)))


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the chain of exceptions that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__
