"""What every command writes to standard error: log records, and exhausted resources."""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from phoneprune_edge.common.progress import write_line
from phoneprune_runtime.errors import InputError, get_first_line, is_out_of_memory, iterate_causes

_LOGGER_LEVELS = {"phoneprune_edge": logging.INFO, "phoneprune_runtime": logging.WARNING}
# safetensors and NumPy report a full disk in exception types of their own.
_DISK_PATTERN = re.compile(
    r"no space left on device|not enough space on the disk|disk quota exceeded"
    r"|\d+ requested and \d+ written",
    re.IGNORECASE,
)
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger and logger.name not in _LOGGER_LEVELS:
            if logger.handlers:  # the server's log, which has printed the record already
                return
            logger = logger.parent
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        write_line(prefix + " ".join(record.getMessage().splitlines()))


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print our packages' warnings, and `phoneprune_edge`'s INFO records, on standard error."""
    handler = _StderrHandler()
    loggers = [logging.getLogger(name) for name in _LOGGER_LEVELS]
    saved_states = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(_LOGGER_LEVELS[logger.name])
        logger.propagate = False  # a dependency may have given the root logger a handler
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, saved_states, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


def describe_resource_error(error: BaseException) -> str | None:
    """Return a message if `error` or one of its causes is a lack of memory or disk space."""
    if is_out_of_memory(error):
        resource = "out of memory"
    elif any(map(_is_disk_full, iterate_causes(error))):
        resource = "out of disk space"
    else:
        return None
    return f"{resource}: {get_first_line(error)}" if str(error) else resource


def _is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in _DISK_ERRNOS
    # An InputError may quote any file name.
    return not isinstance(error, InputError) and bool(_DISK_PATTERN.search(str(error)))
