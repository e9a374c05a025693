"""Progress bars on standard error. They are drawn only if the package logs at level INFO."""

import logging
import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_BAR_FORMAT = "{desc:<36}{percentage:3.0f}% {bar:16} {n_fmt}/{total_fmt}, {remaining} left"
_logger = logging.getLogger(__name__)


def track_progress(items: Iterable[_Item], label: str, total: int | None = None) -> Iterable[_Item]:
    """Yield `items` while a bar named `label` counts them. `total` defaults to `len(items)`."""
    if not _logger.isEnabledFor(logging.INFO):
        return items
    return _import_tqdm()(
        items, label, total, bar_format=_BAR_FORMAT, mininterval=_get_interval(), maxinterval=60
    )


def write_line(line: str) -> None:
    """Write `line` to standard error, above any bar that is being drawn."""
    _import_tqdm().write(line, file=sys.stderr)


class AudioProgressBar:
    """A bar that counts seconds of audio. It appears only after a second or more of work."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._first_draw_time = monotonic() + max(_get_interval(), 1)
        self._bar: Any = None

    def update(self, seconds: float, total_seconds: float | None) -> None:
        """Move the bar to `seconds`. `total_seconds` is None for a stream of unknown length."""
        if self._bar is None:
            if monotonic() < self._first_draw_time:
                return
            self._bar = self._create_bar(seconds, total_seconds)
        self._bar.update(round(min(seconds, total_seconds or seconds)) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _create_bar(self, seconds: float, total_seconds: float | None) -> Any:
        bounded_format = _BAR_FORMAT.replace("{total_fmt}", "{total_fmt} s")
        return _import_tqdm()(
            desc=self._label,
            total=round(total_seconds) if total_seconds else None,
            initial=round(seconds),
            bar_format=bounded_format if total_seconds else "{desc:<36}{n_fmt} s",
            mininterval=_get_interval(),
        )


def _get_interval() -> float:
    """Return the minimum number of seconds between redraws, which is long for a log file."""
    return 0.2 if sys.stderr.isatty() else 15


def _import_tqdm() -> Any:
    from tqdm import tqdm  # slow to import, and a short transcription never needs it

    return tqdm
