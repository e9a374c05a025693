"""Random access to the bytes of a path, buffer, file object or pipe, and views for FFmpeg."""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from phoneprune_runtime.errors import InputError

READ_BYTES = 1 << 16
_PIPE_HISTORY_BYTES = 16 << 20  # above FFmpeg's 5 MB probe plus the longest lookahead

# Given an offset, return the end of a byte range, or None if it is known to lie beyond the offset.
EndLocator = Callable[[int], int | None]


class ByteSource:
    """A file whose current position is offset 0. A pipe retains only its latest bytes."""

    def __init__(self, file: Any, name: str) -> None:
        self.name, self._file = name, file
        self.is_seekable = hasattr(file, "seekable") and bool(file.seekable())
        self.size: int | None = None  # for a pipe, known once it has ended
        self._history, self._history_offset = bytearray(), 0
        if self.is_seekable:
            self._origin = file.tell()
            file.seek(0, os.SEEK_END)
            self._position = self.size = file.tell() - self._origin

    def read_at(self, offset: int, count: int) -> bytes:
        """Return `count` bytes, or fewer at the end. Return none before a pipe's history."""
        if self.size is not None:
            count = min(count, self.size - offset)
            if count <= 0:
                return b""
        if not self.is_seekable:
            return self._read_pipe(offset, count)
        if offset != self._position:
            self._file.seek(self._origin + offset)
        data = b""
        while len(data) < count and (chunk := self._file.read(count - len(data))):
            data += chunk
        self._position = offset + len(data)
        return data

    def _read_pipe(self, offset: int, count: int) -> bytes:
        history = self._history
        while self.size is None and (end := self._history_offset + len(history)) < offset + count:
            if not (chunk := self._file.read(min(offset + count - end, READ_BYTES))):
                self.size = end
                break
            history += chunk
            if (excess := len(history) - _PIPE_HISTORY_BYTES) > 0:
                del history[:excess]
                self._history_offset += excess
        start = offset - self._history_offset
        return bytes(history[start : start + count]) if start >= 0 else b""


class ByteView:
    """A range of a source as a file for PyAV, with `patches` replacing the bytes at their offsets.

    PyAV discards a KeyboardInterrupt from `read`, and FFmpeg takes any failed read for damaged
    data. So an exception ends the view, and `raise_read_error` raises it outside FFmpeg.
    """

    def __init__(
        self, source: ByteSource, start: int, locate_end: EndLocator, patches: Mapping[int, bytes]
    ) -> None:
        self.name = source.name  # FFmpeg's format probe uses the suffix
        self._source, self._start, self._locate_end = source, start, locate_end
        self._patches, self._position = patches, 0
        self.error: BaseException | None = None
        self._size = 0
        if source.is_seekable and source.size is not None:
            self._size = (locate_end(source.size) or source.size) - start

    def seekable(self) -> bool:
        return self._source.is_seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            return -1
        self._position = position
        return position

    def raise_read_error(self) -> None:
        if self.error:
            raise self.error

    def read(self, count: int) -> bytes:
        try:
            return b"" if self.error else self._read(count)
        except BaseException as error:
            self.error = error
            return b""

    def _read(self, count: int) -> bytes:
        offset = self._start + self._position
        if (end := self._locate_end(offset + count)) is not None:
            count = max(min(count, end - offset), 0)
        data = self._source.read_at(offset, count)
        for patch_offset, patch in self._patches.items():
            index = patch_offset - offset
            if -len(patch) < index < len(data):
                # The patch may extend past either end of `data`.
                patched_prefix = data[: max(index, 0)] + patch[max(-index, 0) :]
                data = (patched_prefix + data[len(patched_prefix) :])[: len(data)]
        self._position += len(data)
        return data


@contextmanager
def recover_interrupts() -> Iterator[None]:
    """Store an exception that PyAV discards as the `error` of the view that raised it.

    A signal that arrives while FFmpeg runs is raised on entry to the view's next method, before
    any `try`, so only `sys.unraisablehook` sees it.
    """
    if threading.current_thread() is not threading.main_thread():  # runs no signal handlers
        yield
        return
    previous_hook = sys.unraisablehook

    def store_error(unraisable: Any) -> None:
        traceback = unraisable.exc_traceback
        if traceback and isinstance(view := traceback.tb_frame.f_locals.get("self"), ByteView):
            view.error = unraisable.exc_value
        else:
            previous_hook(unraisable)

    try:
        sys.unraisablehook = store_error
        yield
    finally:
        sys.unraisablehook = previous_hook


def get_source_name(audio: Any) -> str:
    """Return the name of `audio` for messages: its path if it has one, or else "the audio"."""
    if isinstance(audio, str | os.PathLike):
        return os.fsdecode(audio)
    return audio.name if isinstance(getattr(audio, "name", None), str) else "the audio"


def open_source(audio: Any, stack: ExitStack) -> ByteSource:
    """Open a path, bytes or a binary file object. `stack` closes what this opens."""
    if isinstance(audio, str | os.PathLike):
        try:
            audio = stack.enter_context(Path(audio).open("rb"))  # noqa: SIM115
        except OSError as error:
            causes = {FileNotFoundError: "does not exist", IsADirectoryError: "is a directory"}
            cause = causes.get(type(error), f"cannot be opened: {error.strerror}")
            raise InputError(f"{os.fspath(audio)} {cause}") from error
    elif isinstance(audio, bytes | bytearray | memoryview):
        audio = io.BytesIO(audio)
    if isinstance(audio, io.TextIOBase) or not hasattr(audio, "read"):
        raise InputError(
            "audio must be a path, bytes, a binary file or a NumPy array, "
            f"got {type(audio).__name__}"
        )
    name = get_source_name(audio)
    source = ByteSource(audio, name)
    if not (head := source.read_at(0, 8)):
        raise InputError(f"{name} is empty")
    if head[4:] == b"ftyp" and not source.is_seekable:  # an MP4's index may follow its samples
        return _copy_to_temporary_file(source, stack)
    return source


def _copy_to_temporary_file(pipe: ByteSource, stack: ExitStack) -> ByteSource:
    def call_with_error_context(
        operation: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        try:
            return operation(*arguments, **keywords)
        except OSError as error:
            raise OSError(
                f"{pipe.name} is an MP4 in a pipe, and cannot be copied to a temporary file: "
                f"{error.strerror or error}. Set TMPDIR, or pass a path"
            ) from error

    # Unbuffered, so that closing the file cannot fail a second time.
    copy = stack.enter_context(call_with_error_context(TemporaryFile, buffering=0))
    offset = 0
    while chunk := pipe.read_at(offset, READ_BYTES):
        offset += call_with_error_context(copy.write, chunk)
    copy.seek(0)
    return ByteSource(copy, pipe.name)
