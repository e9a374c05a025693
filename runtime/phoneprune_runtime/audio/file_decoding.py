"""Decode an audio or video file to 16 kHz mono samples on its container's timeline."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.audio.byte_source import ByteSource, recover_interrupts
from phoneprune_runtime.audio.chunked_files import parse_chunked_file
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.losses import LossLog
from phoneprune_runtime.audio.mp4_boxes import Mp4File
from phoneprune_runtime.audio.ogg_links import OggLink, is_link_start
from phoneprune_runtime.audio.pcm import MAX_PEAK, convert_to_float, require_full_scale
from phoneprune_runtime.audio.resampling import Resampler
from phoneprune_runtime.audio.timeline import Timeline
from phoneprune_runtime.audio.track_decoder import ContainerRange, TrackDecoder
from phoneprune_runtime.errors import InputError

_CHUNK_SAMPLES = 4 * SAMPLE_RATE
_BATCH_SAMPLES = 1 << 15  # larger buffers cost more in page faults than they save in calls
_MIN_MISSING_SECONDS = 0.15  # headers may count encoder delay and padding
_MIN_RECOVERED_SECONDS = 0.25  # less, from a damaged file, is garbage that decoded by chance
_MAX_EMPTY_FILE_BYTES = 8192  # the headers of a recording of length 0
_MAX_INTEGER_SCALE = 2.0**32  # a float beyond it is garbage, not a wrongly scaled sample


class FileDecoder:
    """Decode the containers that a source holds, one after another. Losses go to `warnings`."""

    def __init__(self, source: ByteSource, track_index: int | None, warnings: list[str]) -> None:
        self.nominal_duration_seconds: float | None = None
        self._source, self._track_index = source, track_index
        self._losses = LossLog(source.name, warnings)
        self._timeline, self._resampler = Timeline(self._losses), Resampler()

    def decode_chunks(self) -> Generator[Samples, None, None]:
        """Yield the samples in chunks of about 4 s."""
        with closing(self._decode_containers()) as batches:
            while len(chunk := _read_next_chunk(batches)):
                yield chunk

    def _decode_containers(self) -> Generator[Samples, None, None]:
        start: int | None = 0
        decoded_seconds, error_reason = 0.0, None
        while start is not None:
            byte_range = _detect_container(self._source, start)
            try:
                decoder = TrackDecoder(self._source, byte_range, self._track_index)
            except InputError:
                if start == 0 or byte_range is None:  # only a later container can be skipped
                    raise
                end = byte_range.find_next_start() or self._source.size or start + 1
                self._losses.add_damage(
                    self._timeline.position_seconds, lost_seconds=0, byte_count=end - start
                )
            else:
                with closing(decoder):
                    if (seconds := decoder.get_nominal_duration_seconds()) is not None:
                        self.nominal_duration_seconds = self._timeline.position_seconds + seconds
                    frames = self._timeline.align_frames(decoder.decode_frames())
                    yield from self._convert_frames(frames, decoder.is_pcm)
                    decoded_seconds += decoder.decoded_seconds
                    if self._report_trailing_loss(decoder) and not decoder.decoded_seconds:
                        error_reason = "it ends before its first complete frame"
                    error_reason = decoder.error_reason or error_reason
            start = byte_range.find_next_start() if byte_range else None
        if not decoded_seconds and (self._source.size or 0) > _MAX_EMPTY_FILE_BYTES:
            error_reason = error_reason or "its track has no decodable packet"
        if error_reason and decoded_seconds < _MIN_RECOVERED_SECONDS:
            raise InputError(f"{self._source.name} cannot be read as audio: {error_reason}")
        self._losses.flush()

    def _report_trailing_loss(self, decoder: TrackDecoder) -> bool:
        """Report a loss after the last frame, and return whether there was one."""
        position_seconds = self._timeline.position_seconds
        if (missing_seconds := decoder.compute_missing_seconds()) >= _MIN_MISSING_SECONDS:
            self._losses.add_warning(
                f"the audio ends at {position_seconds:.2f} s, but its header declares "
                f"{position_seconds + missing_seconds:.2f} s ({missing_seconds:.2f} s missing)"
            )
            return True
        if byte_count := decoder.count_trailing_bytes():
            self._losses.add_damage(position_seconds, lost_seconds=0, byte_count=byte_count)
        return bool(byte_count)

    def _convert_frames(self, frames: Iterable[Any], is_pcm: bool) -> Iterator[Samples]:
        position_seconds = self._timeline.position_seconds
        for batch in _batch_frames(frames):
            if isinstance(batch, float):
                yield self._resampler.flush()
                yield from _generate_silence(round(batch * SAMPLE_RATE))
                position_seconds += batch
                continue
            array = _extract_channels(batch)
            channels = convert_to_float(array)
            if array.dtype.kind == "f" and not _is_within_peak_limit(channels):
                channels = self._mute_garbage(channels, batch.sample_rate, position_seconds, is_pcm)
            position_seconds += batch.samples / batch.sample_rate
            self._losses.advance_to(position_seconds)
            yield self._resampler.convert_channels(channels, batch.sample_rate, batch.layout.name)
        yield self._resampler.flush()

    def _mute_garbage(
        self, channels: Samples, sample_rate: int, position_seconds: float, is_pcm: bool
    ) -> Samples:
        """Zero the 10 ms blocks that exceed MAX_PEAK. Wrongly scaled float PCM is an error."""
        magnitudes = np.abs(channels)
        if is_pcm and not (np.isfinite(magnitudes) & (magnitudes > _MAX_INTEGER_SCALE)).any():
            require_full_scale(channels, self._source.name)
        block_indices = np.arange(channels.shape[1]) // (sample_rate // 100)
        is_valid = (magnitudes <= MAX_PEAK).all(axis=0)  # False for NaN
        is_garbage = np.isin(block_indices, block_indices[~is_valid])
        edges = np.flatnonzero(np.diff(is_garbage, prepend=False, append=False)) / sample_rate
        for start, end in edges.reshape(-1, 2).tolist():
            self._losses.add_damage(position_seconds + start, end - start)
        return np.where(is_garbage, np.float32(0), channels)


def _read_next_chunk(batches: Iterator[Samples]) -> Samples:
    """Concatenate batches until they reach `_CHUNK_SAMPLES`. The result is empty at the end."""
    arrays, sample_count = [np.empty(0, np.float32)], 0
    with recover_interrupts():
        while sample_count < _CHUNK_SAMPLES and (samples := next(batches, None)) is not None:
            arrays.append(samples)
            sample_count += len(samples)
    return np.concatenate(arrays)


def _detect_container(source: ByteSource, start: int) -> ContainerRange:
    if is_link_start(source, start):
        return OggLink(source, start)
    if source.is_seekable and source.read_at(start + 4, 4) == b"ftyp":
        return Mp4File(source, start)
    return parse_chunked_file(source, start)


def _batch_frames(frames: Iterable[Any]) -> Iterator[Any]:
    """Join consecutive frames of one format into batches. A gap's duration passes through."""
    fifo, batch_format = av.AudioFifo(), None
    for frame in frames:
        is_gap = isinstance(frame, float)
        frame_format = None if is_gap else (frame.sample_rate, frame.format.name, frame.layout)
        if frame_format != batch_format:
            if fifo.samples:
                yield fifo.read()
            fifo, batch_format = av.AudioFifo(), frame_format
        if is_gap:
            yield frame
            continue
        frame.pts = None  # AudioFifo rejects timestamps that are not contiguous from 0
        fifo.write(frame)
        while fifo.samples >= _BATCH_SAMPLES:
            yield fifo.read(_BATCH_SAMPLES)
    if fifo.samples:
        yield fifo.read()


def _extract_channels(frame: Any) -> NDArray[Any]:
    """Return `[channels, samples]` in the frame's sample type."""
    channel_count = frame.layout.nb_channels
    if frame.format.name == "s64":  # to_ndarray does not support it
        array = np.frombuffer(frame.planes[0], np.int64, frame.samples * channel_count)
    else:
        array = frame.to_ndarray()
    return array if frame.format.is_planar else array.reshape(-1, channel_count).T


def _is_within_peak_limit(channels: Samples) -> bool:
    """Return whether no sample exceeds `MAX_PEAK` or is NaN."""
    return bool(max(channels.max(), -channels.min()) <= MAX_PEAK)


def _generate_silence(sample_count: int) -> Iterator[Samples]:
    for start in range(0, sample_count, _CHUNK_SAMPLES):
        yield np.zeros(min(_CHUNK_SAMPLES, sample_count - start), np.float32)
