"""Process-wide state: the environment, the cache directory and the C heap."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def override_environment_variable(name: str, value: str) -> Iterator[None]:
    original = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if original is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = original


def get_cache_directory() -> Path:
    """Return `$PHONEPRUNE_CACHE`, or else the platform's user cache directory.

    Raises:
        RuntimeError: If the variable is unset and the user has no home directory.
    """
    if directory := os.environ.get("PHONEPRUNE_CACHE"):
        return Path(directory)
    from platformdirs import user_cache_path  # not needed to load an unpacked artifact

    return user_cache_path("phoneprune-edge").expanduser()


def trim_heap() -> None:
    """Return freed memory to the OS. glibc otherwise keeps blocks of up to 32 MB, and fragments."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
