"""Demux and decode one audio track, continuing past damaged data."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from math import remainder
from typing import Any

import av

from phoneprune_runtime.audio import elementary_streams
from phoneprune_runtime.audio.byte_source import ByteSource, ByteView
from phoneprune_runtime.audio.chunked_files import ChunkedFile
from phoneprune_runtime.audio.gap_classifier import GapClassifier
from phoneprune_runtime.audio.mp4_boxes import Mp4File
from phoneprune_runtime.audio.ogg_links import OggLink
from phoneprune_runtime.audio.timeline import MIN_LOSS_SECONDS, Damage, TimedFrame
from phoneprune_runtime.audio.tracks import (
    PER_TRACK_DURATION_FORMATS,
    get_declared_end,
    get_format_name,
    get_start_seconds,
    select_track,
)
from phoneprune_runtime.errors import InputError

# The byte range of a source that FFmpeg opens as one container. None is the whole source.
ContainerRange = ChunkedFile | Mp4File | OggLink | None

# FFmpeg synthesizes their timestamps by counting packets, so only byte counts measure a loss.
_FORMATS_WITHOUT_TIMESTAMPS = ("mp3", "aac", "ac3", "eac3", "dts", "loas", "wav", "w64")
_MAX_CONSECUTIVE_DEMUX_ERRORS = 10_000
# The packets that confirm a new format after damage, since garbage can decode by chance.
_MIN_FORMAT_RUN_LENGTH = 4
_MIN_SAMPLE_RATE = 1_000
_MIN_PADDING_BYTES = 16
_FRAME_SIZE_TOLERANCE = 2  # bytes
_MAX_LEADING_LOSS_SECONDS = 60
_MAX_LOSS_SCALE = 3
_MEMORY_PROBE_BYTES = 64 << 20
_END_TOLERANCE_SECONDS = 0.5  # between a container's duration and the end of its last packet


@dataclass
class _SkippedBytes:
    """A run of bytes that decoded to no frame."""

    count: int = 0
    is_padding: bool = True  # only zeros
    is_tag: bool = False
    has_file_start: bool = False
    tag_end: int = 0  # of an ID3v2 tag, relative to the start of the run

    def add(self, data: bytes) -> None:
        self.is_tag |= not self.count and bool(elementary_streams.TAG_SIGNATURE.match(data))
        self.is_padding &= not data.strip(b"\0")
        self.has_file_start |= elementary_streams.contains_file_start(data)
        if tag_end := elementary_streams.find_id3_end(data):
            self.tag_end = self.count + tag_end
        self.count += len(data)


class TrackDecoder:
    """The decoder of one audio track. It opens the container, so call `close` after use."""

    def __init__(
        self, source: ByteSource, byte_range: ContainerRange, track_index: int | None
    ) -> None:
        self._source, self._byte_range, self._track_index = source, byte_range, track_index
        self._start_offset = byte_range.start if byte_range else 0
        self._view = (
            ByteView(source, byte_range.start, byte_range.locate_end, byte_range.patches)
            if byte_range
            else ByteView(source, 0, lambda _: None, {})
        )
        try:
            # With no protocol, a playlist can make FFmpeg open neither a URL nor another file.
            self._container: Any = av.open(self._view, "r", options={"protocol_whitelist": "none"})
        except (av.FFmpegError, ValueError) as error:
            self._raise_system_error(error)
            raise InputError(
                f"{source.name} cannot be read as audio: {self._describe_open_error(error)}"
            ) from error
        try:
            self._view.raise_read_error()
            self._stream = select_track(self._container, track_index, source.name)
        except BaseException:
            self.close()
            raise
        self._format_name = get_format_name(self._container)
        self._has_timestamps = self._format_name not in _FORMATS_WITHOUT_TIMESTAMPS
        self._origin_seconds = get_start_seconds(self._container, self._stream)
        has_repairs = bool(byte_range and byte_range.patches)
        self._gap_classifier = GapClassifier(self._format_name, has_repairs=has_repairs)
        self._damage: Damage | None = None  # to be attached to the next frame
        self._confirmed_format: tuple[int, int] | None = None  # sample rate and channel count
        self._latest_format: tuple[int, int] | None = None
        self._format_run_length = 0
        self._skipped: _SkippedBytes | None = None
        self._xing_frame_count: int | None = None
        self._track_end_seconds = self._container_end_seconds = 0.0  # as timestamps
        self._loss_scale: float | None = None
        self._decoded_bytes = self._decoded_packet_count = 0
        self.decoded_seconds = self._estimated_seconds = 0.0
        self.is_pcm = self._stream.codec_context.name.startswith("pcm_")
        self.error_reason: str | None = None  # of the first demuxer or decoder error

    def close(self) -> None:
        self._container.close()

    def get_nominal_duration_seconds(self) -> float | None:
        """Return the container's duration, which may be an estimate."""
        is_estimate = self._container.duration_estimation_method == "bitrate"
        is_patched = isinstance(self._byte_range, ChunkedFile) and self._byte_range.patches
        if self._container.duration is None or (is_patched and not is_estimate):
            return None  # FFmpeg would derive it from the patched size
        return float(self._container.duration / av.time_base)

    def decode_frames(self) -> Iterator[TimedFrame]:
        """Yield each frame with its timestamp, and with any damage that precedes it."""
        time_base = float(self._stream.time_base)
        for packet in self._read_packets():
            if self._has_timestamps and packet is not None:
                self._observe_packet(packet)
            frames = self._decode_packet(packet)
            if not frames:
                continue
            is_unconfirmed = self._skipped or not self._confirmed_format
            if is_unconfirmed and not self._accept_frame(packet, frames[0]):
                continue
            self._decoded_packet_count += 1
            self._decoded_bytes += 0 if packet is None else packet.size
            for frame in frames:
                duration = frame.samples / frame.sample_rate
                start_seconds = None
                self.decoded_seconds += duration
                if self._has_timestamps and (pts := frame.pts) is not None:
                    start_seconds = self._convert_timestamp(pts * time_base, duration)
                damage, self._damage = self._damage, None
                yield TimedFrame(frame, start_seconds, duration, damage)
        byte_range = self._byte_range
        is_truncated = isinstance(byte_range, ChunkedFile) and byte_range.compute_missing_ratio()
        if is_truncated and not self.decoded_seconds:
            self.error_reason = "it ends after its header"

    def count_trailing_bytes(self) -> int:
        """Return the number of undecodable bytes after the last frame, except tags."""
        if isinstance(self._byte_range, OggLink):
            return self._byte_range.count_trailing_bytes()
        if not self._skipped or self._skipped.is_tag or (self.is_pcm and not self._has_timestamps):
            return 0
        if self._skipped.count:
            return self._skipped.count
        # The demuxer rejected the rest of the file.
        packet_offset = self._start_offset + (self._gap_classifier.last_offset or 0)
        offset = packet_offset + self._gap_classifier.last_size
        if elementary_streams.TAG_SIGNATURE.match(self._source.read_at(offset, 16)):
            return 0
        return max((self._source.size or 0) - offset, 1)

    def compute_missing_seconds(self) -> float:
        """Return how long before its declared end the track ended. Call after decoding."""
        if isinstance(self._byte_range, ChunkedFile):
            return self._byte_range.compute_missing_ratio() * self.decoded_seconds
        if self._xing_frame_count:
            missing_count = self._xing_frame_count - self._decoded_packet_count
            return missing_count * self._get_mean_packet_seconds() - self._estimated_seconds
        if (declared_end := get_declared_end(self._container, self._stream)) is None:
            return 0
        if not self._has_timestamps:
            seconds = self.decoded_seconds + self._estimated_seconds
            return declared_end - (self._origin_seconds or 0) - seconds
        has_other_tracks = len(self._container.streams) > 1
        if has_other_tracks and self._format_name not in PER_TRACK_DURATION_FORMATS:
            duration = (self._container.duration or 0) / av.time_base
            end_seconds = max(self._container_end_seconds, self._track_end_seconds)
            if end_seconds + _END_TOLERANCE_SECONDS >= duration:
                return 0  # the file is complete, and another track is longer
        return declared_end - self._track_end_seconds

    def _observe_packet(self, packet: Any) -> None:
        previous_offset = self._gap_classifier.last_offset
        self._gap_classifier.add_audio_packet(packet)
        if not isinstance(self._byte_range, OggLink) or packet.pos in (None, previous_offset):
            return
        byte_count = self._byte_range.record_page(self._start_offset + packet.pos)
        if byte_count is not None:
            self._damage = Damage(byte_count, is_gap_delayed=True)
            # FFmpeg's start is the first intact page. Only a stream capture starts much later.
            if previous_offset is None and (self._origin_seconds or 0) < _MAX_LEADING_LOSS_SECONDS:
                self._origin_seconds = 0

    def _accept_frame(self, packet: Any, frame: Any) -> bool:
        """Return whether a frame that follows damage is audio, and if so end the damaged run."""
        frame_format = frame.sample_rate, frame.layout.nb_channels
        is_same_format = frame_format == self._latest_format
        self._format_run_length = self._format_run_length + 1 if is_same_format else 1
        self._latest_format = frame_format
        if self._format_run_length >= _MIN_FORMAT_RUN_LENGTH:
            self._confirmed_format = frame_format
        if self._skipped:
            if frame_format != self._confirmed_format and packet and not self._has_timestamps:
                self._skipped.count += packet.size
                return False
            self._damage = self._estimate_damage(self._skipped)
            self._skipped = None
        return True

    def _convert_timestamp(self, timestamp: float, duration: float) -> float:
        """Return seconds from the container's start, and record a gap that damage explains."""
        if self._origin_seconds is None:
            self._origin_seconds = timestamp
        gap = timestamp - self._track_end_seconds
        self._track_end_seconds = timestamp + duration
        if gap >= MIN_LOSS_SECONDS and not self._damage and self.decoded_seconds > duration:
            byte_rate = self._decoded_bytes / self.decoded_seconds
            if self._gap_classifier.is_gap_damage(gap, byte_rate):
                self._damage = Damage()
        return timestamp - self._origin_seconds

    def _get_mean_packet_seconds(self) -> float:
        return self.decoded_seconds / max(self._decoded_packet_count, 1)

    def _read_packets(self) -> Iterator[Any]:
        """Yield the track's packets, and then None to flush the decoder."""
        packets = self._demux_packets()
        if first_packet := next(packets, None):
            offset = first_packet.pos or 0
            if self._format_name == "aac":
                yield from self._read_adts_packets(offset)
            elif self._format_name == "mp3":
                self._xing_frame_count = elementary_streams.read_xing_frame_count(
                    self._source, offset
                )
                for packet in chain([first_packet], packets):
                    starts_with_zero = memoryview(packet)[0] == 0
                    yield self._strip_leading_zeros(packet) if starts_with_zero else packet
            else:
                yield from chain([first_packet], packets)
        yield None

    def _read_adts_packets(self, offset: int) -> Iterator[Any]:
        for data, is_frame in elementary_streams.split_adts(self._source, offset):
            if is_frame:
                yield av.Packet(data)
            else:
                self._skip_bytes(data)

    def _demux_packets(self) -> Iterator[Any]:
        stream_index, error_count = self._stream.index, 0
        if self._format_name == "mov":  # its index makes other tracks' packets unnecessary
            for stream in self._container.streams:
                if stream.index != stream_index:
                    stream.discard = av.stream.Discard.all
        while error_count < _MAX_CONSECUTIVE_DEMUX_ERRORS:
            try:
                for packet in self._container.demux():
                    self._view.raise_read_error()
                    if not packet.size:  # would flush the decoder
                        continue
                    error_count = 0
                    if packet.stream_index == stream_index:
                        yield packet
                    else:
                        self._gap_classifier.add_other_packet(packet)
                        if packet.pts is not None:
                            end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                            self._container_end_seconds = max(self._container_end_seconds, end)
                break
            except av.FFmpegError as error:
                self._record_error(error, b"")
                error_count += 1
        self._view.raise_read_error()

    def _decode_packet(self, packet: Any) -> list[Any]:
        if packet and self._skipped and self._skipped.count < self._skipped.tag_end:
            self._skipped.count += packet.size  # cover art contains false sync words
            return []
        try:
            frames: list[Any] = self._stream.decode(packet)
        except av.FFmpegError as error:
            if packet:
                self._record_error(error, bytes(packet))
            return []
        if frames and frames[0].sample_rate < _MIN_SAMPLE_RATE:
            self.error_reason = f"the sample rate is {frames[0].sample_rate} Hz"
            self._skip_bytes(bytes(packet or b""))
            return []
        if not frames and not self._has_timestamps:
            data = bytes(packet or b"")
            if elementary_streams.TAG_SIGNATURE.match(data):
                self._skip_bytes(data)  # the MP3 decoder discards an ID3v1 tag without an error
        return frames

    def _strip_leading_zeros(self, packet: Any) -> Any:
        """Record the zeros before an MP3 frame, which FFmpeg's decoder skips without an error."""
        data = bytes(packet).lstrip(b"\0")
        zero_count = packet.size - len(data)
        is_midstream = self._decoded_packet_count and not self._skipped
        if not (is_midstream and data.startswith(b"\xff") and zero_count >= _MIN_PADDING_BYTES):
            return packet
        # Zeros that replace frames of a constant size, unlike padding, are a multiple of it.
        frame_size = self._decoded_bytes / self._decoded_packet_count
        is_padding = abs(remainder(zero_count, frame_size)) > _FRAME_SIZE_TOLERANCE
        self._skipped = _SkippedBytes(zero_count, is_padding)
        stripped = av.Packet(data)
        for side_data in packet.iter_sidedata():  # the last frame's padding to trim
            stripped.set_sidedata(side_data)
        return stripped

    def _skip_bytes(self, data: bytes) -> None:
        self._skipped = self._skipped or _SkippedBytes()
        self._format_run_length = 0
        if self._has_timestamps:
            self._skipped.count += len(data)
        else:
            self._skipped.add(data)

    def _record_error(self, error: av.FFmpegError, data: bytes) -> None:
        self._raise_system_error(error)
        self.error_reason = self.error_reason or error.strerror
        self._skip_bytes(data)

    def _raise_system_error(self, error: Exception) -> None:
        """Raise a failed read or allocation, which is not a fault of the audio."""
        self._view.raise_read_error()
        if isinstance(error, MemoryError):
            # FFmpeg also returns ENOMEM for a garbage size field. This probe raises
            # only if memory is exhausted.
            bytes(_MEMORY_PROBE_BYTES)

    def _describe_open_error(self, error: Exception) -> str:
        reason = str(getattr(error, "strerror", None) or error)
        if self._source.read_at(4, 4) == b"ftyp":
            return f"{reason}. The MP4's index (moov) may be missing, as in a truncated file"
        return reason

    def _estimate_damage(self, skipped: _SkippedBytes) -> Damage:
        if self._has_timestamps or skipped.is_padding or skipped.is_tag or skipped.has_file_start:
            return Damage(skipped.count)
        byte_rate = (self._stream.codec_context.bit_rate or 0) / 8
        if self.decoded_seconds > 1 or (self.decoded_seconds and not byte_rate):
            byte_rate = self._decoded_bytes / self.decoded_seconds
        if not (byte_rate and self.decoded_seconds):  # data before the first frame is not audio
            return Damage(skipped.count)
        if self._loss_scale is None:
            self._loss_scale = self._measure_loss_scale()
        seconds = skipped.count / byte_rate * self._loss_scale
        self._estimated_seconds += seconds
        return Damage(skipped.count, seconds)

    def _measure_loss_scale(self) -> float:
        """Return the true duration of an MP3's damage divided by its estimate from the bit rate.

        A second pass counts the decodable frames. The result is 0 if the garbage was inserted.
        """
        if not (self._xing_frame_count and self._source.is_seekable):
            return 1
        second_pass = TrackDecoder(self._source, self._byte_range, self._track_index)
        second_pass._loss_scale = 1
        try:
            for _ in second_pass.decode_frames():
                pass
        finally:
            second_pass.close()
        missing_count = self._xing_frame_count - second_pass._decoded_packet_count
        scale = (
            missing_count * second_pass._get_mean_packet_seconds() / second_pass._estimated_seconds
        )
        # Outside these limits the file is also concatenated or truncated.
        is_plausible = missing_count >= -_MIN_FORMAT_RUN_LENGTH and scale <= _MAX_LOSS_SCALE
        return max(scale, 0) if is_plausible else 1
