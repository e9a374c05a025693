"""Distinguish a gap that was recorded from one where the demuxer skipped damaged data.

FFmpeg's demuxers resynchronize without an error, and report it only to a process-wide log.
"""

from typing import Any

from phoneprune_runtime.audio.timeline import JITTER_SECONDS

_GAPLESS_FORMATS = ("flac", "wv")
# Upper bounds of container overhead: MPEG-TS pads each packet, and repeats its tables.
_OVERHEAD_BYTES = {"mpegts": 600, "mpeg": 2048}
_DEFAULT_OVERHEAD_BYTES = 48
_OVERHEAD_RATIO = 0.05
_MIN_SKIPPED_RATIO = 0.25  # of the bytes that the audio in a gap would take


class GapClassifier:
    """Observe the packets of all tracks in file order, and count the bytes between them."""

    def __init__(self, format_name: str, *, has_repairs: bool) -> None:
        self._format_name = format_name
        self._has_repairs = has_repairs  # damaged MP4 fragments are hidden from FFmpeg
        self._overhead_bytes = _OVERHEAD_BYTES.get(format_name, _DEFAULT_OVERHEAD_BYTES)
        self.last_offset: int | None = None  # of the latest audio packet
        self.last_size = 0
        self._expected_bytes = 0.0  # since `last_offset`
        self._skipped_bytes = 0.0
        self._is_latest_corrupt = self._is_previous_corrupt = False

    def add_other_packet(self, packet: Any) -> None:
        self._expected_bytes += self._estimate_stored_size(packet)

    def add_audio_packet(self, packet: Any) -> None:
        offset, self.last_size = packet.pos, packet.size
        self._is_previous_corrupt = self._is_latest_corrupt
        self._is_latest_corrupt = packet.is_corrupt
        if offset is not None and offset != self.last_offset:
            if self.last_offset is not None:
                self._skipped_bytes = offset - self.last_offset - self._expected_bytes
            self.last_offset, self._expected_bytes = offset, 0
        self._expected_bytes += self._estimate_stored_size(packet)

    def is_gap_damage(self, gap_seconds: float, byte_rate: float) -> bool:
        """Return whether data was lost in a gap before the latest audio packet."""
        if self._format_name == "ogg":
            return False  # `OggLink` detects losses by page sequence numbers
        if self._format_name == "mov":
            return self._has_repairs
        is_corrupt = self._is_previous_corrupt or self._is_latest_corrupt
        if is_corrupt or self._format_name in _GAPLESS_FORMATS:
            return True
        is_skipped = self._skipped_bytes > gap_seconds * byte_rate * _MIN_SKIPPED_RATIO
        # ASF's packet offsets lag behind a resynchronization, so every gap counts.
        return (is_skipped or self._format_name == "asf") and gap_seconds > JITTER_SECONDS

    def _estimate_stored_size(self, packet: Any) -> float:
        return packet.size * (1 + _OVERHEAD_RATIO) + self._overhead_bytes
