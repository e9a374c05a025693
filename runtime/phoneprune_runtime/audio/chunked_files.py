"""Locate the true extent of the audio in WAV, RF64, Wave64, AIFF and CAF files.

FFmpeg stops at a stale data size, and its `ignore_length` option decodes trailing chunks as
audio. It also replaces the duration of a truncated WAV with an estimate, which hides the loss.
"""

import re
import struct
from dataclasses import dataclass

from phoneprune_runtime.audio.byte_source import READ_BYTES, ByteSource

_MAX_CHUNK_COUNT = 256  # before or after the audio
_MAX_HEADER_BYTES = 8 << 20  # must fit in a pipe's history
_MAX_PADDING_BYTES = 512
_TRAILER_BYTES = 4 << 20  # searched for trailing chunks after a stale size; fits cover art
_STREAM_TRAILER_BYTES = 16 << 10  # the same after a placeholder size, where lookahead is latency
_ID3V1_BYTES = 128
_CHUNK_ID = re.compile(rb"[A-Za-z_(][\w )-]{3}")
_KNOWN_CHUNK_ID = re.compile(
    rb"LIST|list|id3 |ID3 |cue |bext|iXML|axml|JUNK|junk|PAD |smpl|inst|acid|cart|levl|PEAK|_PMX"
    rb"|DISP|fact|COMM|COMT|MARK|INST|NAME|AUTH|ANNO|APPL|info|free|pakt"
)
_APPENDED_TAG = re.compile(rb"ID3[\2-\4]\0|APETAGEX")
_TRAILER_START = re.compile(_KNOWN_CHUNK_ID.pattern + b"|" + _APPENDED_TAG.pattern)


@dataclass(frozen=True)
class _ChunkFormat:
    signature: bytes  # a regular expression
    first_chunk_offset: int
    chunk_header: struct.Struct  # the ID and the size
    alignment: int
    data_id: bytes
    unknown_size: int  # makes FFmpeg read to the end
    size_includes_header: bool = False


@dataclass(frozen=True)
class _Chunk:
    id: bytes
    end: int  # the offset after its payload, without padding


_FORMATS = (
    _ChunkFormat(rb"RIFF....WAVE", 12, struct.Struct("<4sI"), 2, b"data", 2**32 - 1),
    _ChunkFormat(rb"RIFX....WAVE", 12, struct.Struct(">4sI"), 2, b"data", 2**32 - 1),
    _ChunkFormat(rb"[RB][FW]64....WAVEds64", 12, struct.Struct("<4sI"), 2, b"data", 2**56),
    _ChunkFormat(rb"FORM....AIF[FC]", 12, struct.Struct(">4sI"), 2, b"SSND", 2**32 - 16),
    _ChunkFormat(rb"caff\x00\x01", 8, struct.Struct(">4sQ"), 1, b"data", 2**64 - 1),
    _ChunkFormat(
        rb"riff\x2e\x91", 40, struct.Struct("<4s12xQ"), 8, b"data", 2**56, size_includes_header=True
    ),
)
_DS64_DATA_SIZE_OFFSET = 28


class ChunkedFile:
    """One file within a source, from offset `start`. Use `parse_chunked_file` to construct it."""

    def __init__(
        self, source: ByteSource, start: int, chunk_format: _ChunkFormat, header_offset: int
    ) -> None:
        self._source, self._format, self.start = source, chunk_format, start
        header = chunk_format.chunk_header
        self._data_offset = header_offset + header.size
        size_format = header.format[0] + header.format[-1]  # the byte order and the size field
        size_offset = self._data_offset - struct.calcsize(size_format)
        if source.read_at(start + 12, 4) == b"ds64":
            size_format, size_offset = "<Q", start + _DS64_DATA_SIZE_OFFSET
        (size,) = struct.unpack(
            size_format, source.read_at(size_offset, struct.calcsize(size_format))
        )
        self._declared_end = self._data_offset + size
        if chunk_format.size_includes_header:
            self._declared_end -= header.size
        self._has_placeholder_size = _is_placeholder(size)
        self._end: int | None = None
        self._is_stale = self._has_placeholder_size
        self.patches = {size_offset: struct.pack(size_format, chunk_format.unknown_size)}
        if chunk_format.data_id == b"SSND":  # FFmpeg also checks AIFF's outer size
            self.patches[start + 4] = struct.pack(">I", 2**31 - 1)
        if source.size is not None and source.is_seekable:
            self._locate_data_end(source.size)
            if not self._is_stale:
                self.patches = {}

    def locate_end(self, offset: int) -> int | None:
        """Return where FFmpeg must stop reading, as an `EndLocator`."""
        return self._locate_data_end(offset) if self.patches else self.find_next_start()

    def find_next_start(self) -> int | None:
        """Return the offset of a file that is concatenated to this one, if any."""
        if self._end is None or not self._source.read_at(self._end, 1):
            return None
        offset = self._align_offset(self._end)
        for _ in range(_MAX_CHUNK_COUNT):
            for candidate in (offset, self._end):
                if _detect_format(self._source, candidate):
                    return candidate
            if not (chunk := _read_chunk_header(self._source, self._format, offset)):
                break
            offset = self._align_offset(chunk.end)
        return None

    def compute_missing_ratio(self) -> float:
        """Return the declared audio bytes that are absent, divided by those that are present."""
        size = self._source.size
        if self._has_placeholder_size or size is None or size >= self._declared_end:
            return 0
        return (self._declared_end - size) / max(size - self._data_offset, 1)

    def _locate_data_end(self, offset: int) -> int | None:
        if self._end is None and not self._is_stale and offset >= self._declared_end:
            if self._is_declared_end_valid():
                self._end = self._declared_end
            else:
                self._is_stale = True
        if self._end is None and self._is_stale:
            lookahead_bytes = (
                _STREAM_TRAILER_BYTES if self._has_placeholder_size else _TRAILER_BYTES
            )
            self._source.read_at(offset + lookahead_bytes, 1)  # a pipe learns its size here
            if (size := self._source.size) is not None:
                self._end = self._find_trailer(max(size - lookahead_bytes, self._data_offset), size)
        return self._end

    def _is_declared_end_valid(self) -> bool:
        if self._declared_end < self._data_offset:
            return False
        following_bytes = self._source.read_at(self._declared_end, READ_BYTES)
        is_near_end = len(following_bytes) < READ_BYTES
        if is_near_end and len(following_bytes.rstrip(b"\0")) < _MAX_PADDING_BYTES:
            return True
        # Some writers omit the pad byte after an odd size.
        return any(
            _TRAILER_START.match(following_bytes, offset - self._declared_end)
            or self._is_trailer(offset)
            for offset in {self._declared_end, self._align_offset(self._declared_end)}
        )

    def _find_trailer(self, first_offset: int, size: int) -> int:
        """Return the offset of the first trailing chunk or tag, or `size` without one."""
        tail = self._source.read_at(first_offset, size - first_offset)
        offsets = [first_offset + match.start() for match in _TRAILER_START.finditer(tail)]
        offsets = [*offsets[:_MAX_CHUNK_COUNT], max(size - _ID3V1_BYTES, first_offset)]
        return next((offset for offset in offsets if self._is_trailer(offset)), size)

    def _is_trailer(self, offset: int) -> bool:
        """Return whether well-formed chunks lead from `offset` to a tag, a file or the end."""
        source, max_end = self._source, offset + _TRAILER_BYTES
        for _ in range(_MAX_CHUNK_COUNT):
            head = source.read_at(offset, _ID3V1_BYTES + 1)
            is_id3v1 = head.startswith(b"TAG") and len(head) == _ID3V1_BYTES
            if not head or is_id3v1 or _APPENDED_TAG.match(head) or _detect_format(source, offset):
                return True
            chunk = _read_chunk_header(source, self._format, offset)
            if not chunk or (chunk.end > max_end and not source.is_seekable):
                return False
            if not source.read_at(chunk.end - 1, 1):
                return False
            offset = chunk.end + (offset - chunk.end) % self._format.alignment
        return False

    def _align_offset(self, offset: int) -> int:
        return offset + (self.start - offset) % self._format.alignment


def parse_chunked_file(source: ByteSource, start: int) -> ChunkedFile | None:
    """Parse the header at `start`. Return None for another format, or without a data chunk."""
    if not (chunk_format := _detect_format(source, start)):
        return None
    offset = start + chunk_format.first_chunk_offset
    for _ in range(_MAX_CHUNK_COUNT):
        if offset - start > _MAX_HEADER_BYTES and not source.is_seekable:
            break
        if not (chunk := _read_chunk_header(source, chunk_format, offset)):
            break
        if chunk.id == chunk_format.data_id:
            return ChunkedFile(source, start, chunk_format, offset)
        offset = chunk.end + (start - chunk.end) % chunk_format.alignment
    return None


def _detect_format(source: ByteSource, offset: int) -> _ChunkFormat | None:
    head = source.read_at(offset, 16)
    for chunk_format in _FORMATS:
        if re.match(chunk_format.signature, head, re.DOTALL):
            return chunk_format
    return None


def _read_chunk_header(
    source: ByteSource, chunk_format: _ChunkFormat, offset: int
) -> _Chunk | None:
    """Return the chunk that starts at `offset`, if any."""
    header = chunk_format.chunk_header
    data = source.read_at(offset, header.size)
    if len(data) < header.size or not _CHUNK_ID.match(data):
        return None
    chunk_id, size = header.unpack(data)
    payload_size = size - header.size if chunk_format.size_includes_header else size
    return _Chunk(chunk_id, end=offset + header.size + max(payload_size, 0))


def _is_placeholder(size: int) -> bool:
    """Return whether `size` is at or just below an integer limit, as streaming writers declare.

    SoX uses 0x7F000008.
    """
    return size >= 2**56 or any(limit - 2**24 <= size <= limit for limit in (2**31, 2**32))
