"""Split a chained Ogg file into links, and detect lost pages.

FFmpeg fails on a link with another codec, sample rate or channel layout.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from phoneprune_runtime.audio.byte_source import READ_BYTES, ByteSource
from phoneprune_runtime.audio.elementary_streams import TAG_SIGNATURE

_CAPTURE_PATTERN = b"OggS\0"
_FIRST_PAGE_PATTERN = _CAPTURE_PATTERN + b"\2"  # with the beginning-of-stream flag
_PAGE_HEADER = struct.Struct("<5xBqII4xB")  # RFC 3533, section 6
_CONTINUATION_FLAG = 1
_MAX_SEGMENT_COUNT = 255


@dataclass(frozen=True)
class _OggPage:
    serial_number: int
    sequence_number: int
    starts_audio: bool  # its first byte starts a packet that is not a header
    end: int


class OggLink:
    """The pages from offset `start` up to the next beginning-of-stream page."""

    def __init__(self, source: ByteSource, start: int) -> None:
        self._source, self.start = source, start
        self.patches: Mapping[int, bytes] = {}
        self._end: int | None = None
        self._last_page: _OggPage | None = None
        self._scan_offset = start + 1
        # A link opens with one beginning-of-stream page for each of its tracks.
        offset = start
        while is_link_start(source, offset) and (page := _read_page(source, offset)):
            self._scan_offset = offset + 1
            offset = page.end

    def locate_end(self, offset: int) -> int | None:
        """Return the offset of the next link, as an `EndLocator`."""
        while self._end is None and self._scan_offset < offset:
            count = min(offset - self._scan_offset, READ_BYTES)
            data = self._source.read_at(self._scan_offset, count + len(_FIRST_PAGE_PATTERN) - 1)
            if not data:
                break
            if (index := data.find(_FIRST_PAGE_PATTERN)) >= 0:
                self._end = self._scan_offset + index
            self._scan_offset += count
        return self._end

    def find_next_start(self) -> int | None:
        return self.locate_end(2**63)

    def record_page(self, offset: int) -> int | None:
        """Record the next page that the track's packets come from.

        Return the number of bytes lost since the previous one, or None if no page is missing.
        """
        previous = self._last_page
        if not (page := _read_page(self._source, offset)):
            return None
        self._last_page = page
        if previous and page.sequence_number <= previous.sequence_number + 1:
            return None
        start = previous.end if previous else self.start
        if not self._source.read_at(start, 1):  # beyond a pipe's history
            return 0
        byte_count = self._count_rejected_bytes(start, offset, page.serial_number)
        return byte_count if previous or byte_count else None

    def count_trailing_bytes(self) -> int:
        """Return the number of bytes lost after the track's last decoded page."""
        if not (last_page := self._last_page):
            return 0
        end = self.find_next_start() or self._source.size or 0
        return self._count_rejected_bytes(last_page.end, end, last_page.serial_number)

    def _count_rejected_bytes(self, offset: int, end: int, serial_number: int) -> int:
        """Count from the first malformed page, or audio page of the track, in a skipped range."""
        while (page := _read_page(self._source, offset)) and page.end <= end:
            if page.serial_number == serial_number and page.starts_audio:
                break
            offset = page.end
        return 0 if TAG_SIGNATURE.match(self._source.read_at(offset, 16)) else max(end - offset, 0)


def is_link_start(source: ByteSource, offset: int) -> bool:
    """Return whether a beginning-of-stream page starts at `offset`."""
    return source.read_at(offset, len(_FIRST_PAGE_PATTERN)) == _FIRST_PAGE_PATTERN


def _read_page(source: ByteSource, offset: int) -> _OggPage | None:
    data = source.read_at(offset, _PAGE_HEADER.size + _MAX_SEGMENT_COUNT)
    if len(data) < _PAGE_HEADER.size or not data.startswith(_CAPTURE_PATTERN):
        return None
    fields = _PAGE_HEADER.unpack_from(data)
    flags, granule_position, serial_number, sequence_number, segment_count = fields
    payload_size = sum(data[_PAGE_HEADER.size : _PAGE_HEADER.size + segment_count])
    starts_audio = granule_position > 0 and payload_size > 0 and not flags & _CONTINUATION_FLAG
    end = offset + _PAGE_HEADER.size + segment_count + payload_size
    return _OggPage(serial_number, sequence_number, starts_audio, end)
