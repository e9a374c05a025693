"""Random access to long recordings, and their durations."""

import logging
from collections.abc import Generator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from weakref import finalize

import av
import numpy as np

from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.reading import AudioStream

_logger = logging.getLogger(__name__)

_CACHED_RECORDING_COUNT = 4
_BYTES_PER_SAMPLE = np.dtype(np.float32).itemsize
_LOCK = Lock()


class _DecodedRecording:
    """A recording that is decoded once, as far as requested, into a temporary file."""

    def __init__(self, path: Path) -> None:
        self._chunks, self._sample_count = _decode_chunks(path), 0
        self._file = TemporaryFile()  # noqa: SIM115
        finalize(self, self._file.close)
        finalize(self, self._chunks.close)  # at the latest before PyAV is unloaded at exit

    def read_samples(self, start: int, end: int | None) -> Samples:
        self._file.seek(self._sample_count * _BYTES_PER_SAMPLE)
        while end is None or self._sample_count < end:
            if (chunk := next(self._chunks, None)) is None:
                end = self._sample_count
            else:
                self._file.write(chunk.astype(np.float32).tobytes())
                self._sample_count += len(chunk)
        samples = np.empty(max(end - start, 0), np.float32)
        self._file.seek(start * _BYTES_PER_SAMPLE)
        self._file.readinto(samples.data)
        return samples


def read_span(path: Path, offset: float, duration: float | None) -> Samples:
    """Return `duration` seconds of `path` from `offset`, or fewer if the recording ends first."""
    start = round(offset * SAMPLE_RATE)
    end = None if duration is None else round((offset + duration) * SAMPLE_RATE)
    with _LOCK:
        try:
            return _open_recording(path.resolve(), get_file_version(path)).read_samples(start, end)
        except BaseException:
            _open_recording.cache_clear()  # an interrupted decoder cannot resume
            raise


def get_file_version(path: Path) -> tuple[int, int]:
    """Return a cache key that changes when `path` is rewritten."""
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def probe_duration(path: Path) -> float | None:
    """Return the duration in seconds from the header of `path`, or None if it is unreadable."""
    try:
        # As in `AudioStream`, a playlist must not make FFmpeg open a URL or another file.
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}) as container,
        ):
            return container.duration / av.time_base if container.duration else None
    except (av.FFmpegError, OSError, ValueError):
        return None


def measure_duration(path: Path) -> float:
    """Return the duration in seconds of the decoded samples of `path`, ignoring its header."""
    return sum(map(len, AudioStream(path))) / SAMPLE_RATE


def _decode_chunks(path: Path) -> Generator[Samples, None, None]:
    """Yield the samples, and log lost audio, since a transcript may still describe it.

    The runtime's reader logs only when its stream ends, which a cached recording may never reach.
    """
    stream, reported_count = AudioStream(path), 0
    for chunk in chain(stream, [np.empty(0, np.float32)]):  # some warnings follow the last chunk
        for warning in stream.warnings[reported_count:]:
            _logger.warning("%s", warning)
            reported_count += 1
        yield chunk


@lru_cache(_CACHED_RECORDING_COUNT)
def _open_recording(path: Path, _version: tuple[int, int]) -> _DecodedRecording:
    return _DecodedRecording(path)
