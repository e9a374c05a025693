"""The server's log: one bounded line for each error or warning, with a rate limit."""

import asyncio
import logging
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from phoneprune_runtime.errors import get_first_line, iterate_causes
from phoneprune_runtime.serving.request_errors import RequestError

LOGGER = logging.getLogger("phoneprune_runtime.serving")

_MAX_LINE_LENGTH = 500
_BURST_LINE_COUNT = 100
_REFILL_SECONDS = 10


@dataclass(frozen=True)
class _TokenBucket:
    token_count: float  # one token allows one line
    update_time: float


class ServerLog:
    """Limits each error code with its own token bucket, so a flood of one hides no other."""

    def __init__(self) -> None:
        self._buckets: dict[str, _TokenBucket] = {}
        self._suppressed_counts: Counter[str] = Counter()

    def write_request_error(
        self, peer_address: str, request_error: RequestError, error: BaseException
    ) -> None:
        """Log `request_error`. For a failure of the server, add the root cause of `error`."""
        line = f"{peer_address} {request_error.status} {request_error.code}: {request_error}"
        *_, cause = iterate_causes(error)
        if request_error.status >= 500 and cause is not request_error:
            self._write_line(
                logging.ERROR, request_error.code, f"{line} ({_describe_exception(cause)})"
            )
        else:
            self._write_line(logging.WARNING, request_error.code, line)

    def write_warning(self, peer_address: str, warning: str) -> None:
        self._write_line(logging.WARNING, "warning", f"{peer_address} warning: {warning}")

    def write_error(self, context: str, error: BaseException | None) -> None:
        """Log a failure that has no request to respond to."""
        suffix = f" ({_describe_exception(error)})" if error else ""
        self._write_line(logging.ERROR, "server_error", context + suffix)

    def write_summary(self) -> None:
        """Log how many lines the rate limit has suppressed since the last summary."""
        if counts := self._suppressed_counts:
            summary = ", ".join(f"{count} {code}" for code, count in counts.items())
            counts.clear()
            LOGGER.warning("lines suppressed by the rate limit: %s", summary)

    def _write_line(self, level: int, code: str, line: str) -> None:
        now = monotonic()
        bucket = self._buckets.get(code) or _TokenBucket(_BURST_LINE_COUNT, now)
        refill_count = (now - bucket.update_time) / _REFILL_SECONDS
        token_count = min(bucket.token_count + refill_count, _BURST_LINE_COUNT)
        if token_count >= 1:
            token_count -= 1
            LOGGER.log(level, "%s", _sanitize_line(line))
        else:
            if not self._suppressed_counts:
                asyncio.get_running_loop().call_later(_REFILL_SECONDS, self.write_summary)
            self._suppressed_counts[code] += 1
        self._buckets[code] = _TokenBucket(token_count, now)


def _sanitize_line(line: str) -> str:
    """Escape control characters and truncate, since messages quote what clients send."""
    escaped = "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in line[: _MAX_LINE_LENGTH + 1]
    )
    return escaped if len(escaped) <= _MAX_LINE_LENGTH else f"{escaped[:_MAX_LINE_LENGTH]}..."


def _describe_exception(error: BaseException) -> str:
    """Return the exception's type, the location that raised it and its message."""
    location = ""
    if frames := list(traceback.walk_tb(error.__traceback__)):
        frame, line_number = frames[-1]
        location = f" at {Path(frame.f_code.co_filename).name}:{line_number}"
    return f"{type(error).__name__}{location}: {get_first_line(error)}"
