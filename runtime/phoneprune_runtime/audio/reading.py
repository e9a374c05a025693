"""Read a path, buffer, file object or array as 16 kHz mono samples."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.audio.byte_source import get_source_name, open_source
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples
from phoneprune_runtime.audio.resampling import Resampler
from phoneprune_runtime.errors import InputError

Audio = str | os.PathLike[str] | bytes | IO[bytes] | NDArray[Any]

_ARRAY_CHUNK_SAMPLES = 4 * SAMPLE_RATE
_AUDIO_SUFFIX = re.compile(
    r"\.(3gp|aac|ac3|aiff?|amr|au|avi|caf|flac|flv|m4[abv]|mk[av]|mov|mp[234]|mpe?g|mpga|og[agv]"
    r"|opus|sph|wave?|webm|wm[av]|wv)",
    re.IGNORECASE,
)

_logger = logging.getLogger("phoneprune_runtime.audio")


class AudioStream:
    """Iterate once over a recording in chunks, so that memory does not grow with its duration.

    Attributes:
        name: What messages call the source: its path, or "the audio".
        warnings: One line for each range of audio that was lost so far, with its position.
        nominal_duration_seconds: The duration according to the container, which may be an
            estimate, or of the array. Set with the first chunk, and None if it is unknown.
    """

    def __init__(
        self, audio: Audio, sample_rate: int | None = None, track: int | None = None
    ) -> None:
        """`sample_rate` describes an array, and `track` indexes a file's audio tracks."""
        is_array = isinstance(audio, np.ndarray)
        if sample_rate is not None and not is_array:
            raise InputError(
                f"sample_rate={sample_rate!r} needs an array: a file declares its own sample rate"
            )
        if track is not None and is_array:
            raise InputError(f"audio_track={track!r} needs a file: an array has no tracks")
        self.name = get_source_name(audio)
        self.warnings: list[str] = []
        self.nominal_duration_seconds: float | None = None
        self._audio = audio
        self._sample_rate = SAMPLE_RATE if sample_rate is None else sample_rate
        self._track_index = track

    def __iter__(self) -> Iterator[Samples]:
        if isinstance(self._audio, np.ndarray):
            return self._convert_array(self._audio)
        return self._decode_file(self._audio)

    def _convert_array(self, array: NDArray[Any]) -> Iterator[Samples]:
        if array.ndim not in (1, 2):
            raise InputError(f"the audio array must have 1 or 2 axes, got shape {array.shape}")
        is_channels_first = array.ndim == 2 and 0 < array.shape[0] < array.shape[1]
        if is_channels_first:
            array = array.T
        resampler = Resampler()
        for start in range(0, len(array), _ARRAY_CHUNK_SAMPLES):
            chunk = array[start : start + _ARRAY_CHUNK_SAMPLES]
            samples = resampler.convert_array(chunk, self._sample_rate)
            # The conversion has validated the sample rate.
            self.nominal_duration_seconds = len(array) / self._sample_rate
            yield samples
        yield resampler.flush()

    def _decode_file(self, audio: Any) -> Iterator[Samples]:
        # Imports PyAV: 20 MB of libraries that callers with 16 kHz arrays never need.
        from phoneprune_runtime.audio.file_decoding import FileDecoder

        with ExitStack() as stack:
            decoder = FileDecoder(open_source(audio, stack), self._track_index, self.warnings)
            for samples in stack.enter_context(closing(decoder.decode_chunks())):
                self.nominal_duration_seconds = decoder.nominal_duration_seconds
                yield samples


def read_audio_chunks(audio: Audio, sample_rate: int | None = None) -> Iterator[Samples]:
    """Yield the chunks of an `AudioStream`, and then log its warnings."""
    stream = AudioStream(audio, sample_rate)
    try:
        yield from stream
    finally:
        for warning in stream.warnings:
            _logger.warning("%s", warning)


def read_audio(audio: Audio, sample_rate: int | None = None) -> Samples:
    """Decode a whole recording, and log a warning for each range of audio that is lost.

    Args:
        audio: A path, bytes or a binary file object in a format that FFmpeg decodes, or an array
            of floats, int16, int32 or uint8. Of an array's two axes, the shorter is the channels.
        sample_rate: The sample rate of an array in Hz, by default 16,000.

    Returns:
        Mono float32 samples at 16 kHz, with full scale at 1.

    Raises:
        InputError: `audio` is missing, invalid or undecodable, or `sample_rate` is out of range
            or given for a file.
        OSError: Reading fails, or an MP4 in a pipe cannot be copied to a temporary file.
    """
    return np.concatenate([np.empty(0, np.float32), *read_audio_chunks(audio, sample_rate)])


def is_audio_file(path: Path) -> bool:
    """Return whether `path` is a file with the suffix of an audio or video format."""
    return bool(_AUDIO_SUFFIX.fullmatch(path.suffix)) and path.is_file()
