"""Scan the top-level boxes of an MP4 file for damage and for a concatenated movie.

FFmpeg stops without an error at a damaged box between fragments, and ignores a second movie.
"""

import re
import struct

from phoneprune_runtime.audio.byte_source import READ_BYTES, ByteSource

_BOX_HEADER = struct.Struct(">I4s")
_BOX_TYPE = re.compile(rb"[a-zA-Z0-9 ]{4}")
_FRAGMENT_HEADER = re.compile(rb"....moof\0\0\0\x10mfhd", re.DOTALL)
_FRAGMENT_HEADER_BYTES = 16
_MAX_REPAIR_COUNT = 1000


class Mp4File:
    """One movie within a seekable source. `patches` turn damaged ranges into `free` boxes."""

    def __init__(self, source: ByteSource, start: int) -> None:
        self._source, self.start = source, start
        self.patches: dict[int, bytes] = {}
        self._end: int | None = None
        offset, has_movie, is_fragmented = start, False, False
        while len(header := source.read_at(offset, 16)) == 16:
            size, box_type = _BOX_HEADER.unpack_from(header)
            if size == 1:  # a 64-bit size follows the type
                size = int.from_bytes(header[8:])
            if box_type == b"ftyp" and has_movie:
                self._end = offset
                break
            is_fragmented |= box_type == b"moof"
            if self._is_box_intact(offset, size, box_type):
                has_movie |= box_type == b"moov"
            elif is_fragmented and len(self.patches) < _MAX_REPAIR_COUNT:
                if (fragment_offset := self._find_fragment(offset + _BOX_HEADER.size)) is None:
                    break
                size = min(fragment_offset - offset, 2**32 - 1)
                self.patches[offset] = _BOX_HEADER.pack(size, b"free")
            else:
                break
            offset += size

    def locate_end(self, offset: int) -> int | None:
        """Return the offset of a concatenated movie, as an `EndLocator`."""
        return self._end

    def find_next_start(self) -> int | None:
        """Return the offset of a movie that is concatenated to this one, if any."""
        return self._end

    def _is_box_intact(self, offset: int, size: int, box_type: bytes) -> bool:
        if size < _BOX_HEADER.size or not _BOX_TYPE.match(box_type):
            return False
        if box_type == b"moof":  # damage that reaches the next box's header began in this one
            return bool(_BOX_TYPE.match(self._source.read_at(offset + size + 4, 4)))
        # A truncated file's last `mdat` exceeds the source, and still holds samples.
        return box_type == b"mdat" or offset + size <= (self._source.size or 0)

    def _find_fragment(self, offset: int) -> int | None:
        while data := self._source.read_at(offset, READ_BYTES + _FRAGMENT_HEADER_BYTES):
            if match := _FRAGMENT_HEADER.search(data):
                return offset + match.start()
            offset += READ_BYTES
        return None
