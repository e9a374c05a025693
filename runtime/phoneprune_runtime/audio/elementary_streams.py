"""Parse tags and frames in MP3 and ADTS streams, which have no container to delimit damage."""

import re
import struct
from collections.abc import Iterator

from phoneprune_runtime.audio.byte_source import READ_BYTES, ByteSource

TAG_SIGNATURE = re.compile(rb"ID3[\2-\4]\0|TAG|APETAGEX|LYRICSBEGIN")
_ID3V2_HEADER = re.compile(rb"ID3[\2-\4]\0.([\0-\x7f]{4})", re.DOTALL)
_ID3V2_HEADER_BYTES = 10
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\1\3\5\7\11\13\15\17](....)", re.DOTALL)
_MAX_MP3_FRAME_BYTES = 1441
_ADTS_SYNC = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_ADTS_HEADER_BYTES = 7
_MAX_ADTS_FRAME_BYTES = 8191
_RESYNC_FRAME_COUNT = 3


def find_id3_end(data: bytes) -> int:
    """Return the end of the first ID3v2 tag that starts in `data`, or 0 without one."""
    if not (match := _ID3V2_HEADER.search(data)):
        return 0
    payload_size = 0
    for byte in match[1]:  # a synchsafe integer: big-endian, with 7 bits in each byte
        payload_size = payload_size << 7 | byte
    return match.end() + payload_size


def contains_file_start(data: bytes) -> bool:
    """Return whether `data` holds an ID3v2 or Xing header, either of which begins a file."""
    return bool(_ID3V2_HEADER.search(data) or _XING_HEADER.search(data))


def read_xing_frame_count(source: ByteSource, first_frame_offset: int) -> int | None:
    """Return the frame count that an MP3 declares. FFmpeg ignores it if the file has grown."""
    offset = max(first_frame_offset - _MAX_MP3_FRAME_BYTES, 0)
    match = _XING_HEADER.search(source.read_at(offset, first_frame_offset - offset))
    return struct.unpack(">I", match[1])[0] if match else None


def split_adts(source: ByteSource, offset: int) -> Iterator[tuple[bytes, bool]]:
    """Yield each frame with True, and the bytes between frames, except tags, with False.

    FFmpeg's demuxer skips bytes without reporting it, and resynchronizes on a single sync word,
    whose random length field discards up to 8 kB of valid frames.
    """
    margin_bytes = _RESYNC_FRAME_COUNT * _MAX_ADTS_FRAME_BYTES
    is_synchronized, is_in_tag = True, False
    while data := source.read_at(offset, READ_BYTES):
        is_last_read = len(data) < READ_BYTES
        index, limit = 0, len(data) if is_last_read else len(data) - margin_bytes
        while index < limit:
            if is_synchronized and (length := _get_adts_length(data, index)):
                yield data[index : index + length], True
                index, is_in_tag = index + length, False
            elif is_synchronized and _ID3V2_HEADER.match(data, index):
                index += find_id3_end(data[index : index + _ID3V2_HEADER_BYTES])
            else:
                is_in_tag = is_in_tag or bool(is_synchronized and TAG_SIGNATURE.match(data, index))
                frame_index = _find_adts_frame(data, index, limit)
                if frame_index > index and not is_in_tag:
                    yield data[index:frame_index], False
                index, is_synchronized = frame_index, frame_index < limit
        offset += index


def _get_adts_length(data: bytes, index: int) -> int:
    """Return the length of the frame at `index`, or 0 if no header is there."""
    if not _ADTS_SYNC.match(data, index):
        return 0
    length = int.from_bytes(data[index + 3 : index + 6]) >> 5 & _MAX_ADTS_FRAME_BYTES
    return length if length > _ADTS_HEADER_BYTES else 0


def _find_adts_frame(data: bytes, start: int, limit: int) -> int:
    """Return the index of the first of several consecutive frames of one format, or `limit`."""
    for match in _ADTS_SYNC.finditer(data, start, limit + 1):
        index, fixed_header = match.start(), data[match.start() : match.start() + 3]
        for _ in range(_RESYNC_FRAME_COUNT):
            length = _get_adts_length(data, index)
            if not (length and data.startswith(fixed_header, index)):
                break
            index += length
            if index == len(data):
                return match.start()
        else:
            return match.start()
    return limit
