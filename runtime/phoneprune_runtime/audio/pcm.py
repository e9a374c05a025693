"""Validate PCM sample formats, parse raw PCM bytes, and convert samples to float32."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phoneprune_runtime.errors import InputError

MAX_PEAK = 30  # lossy codecs overshoot 1, but floats on a 16-bit scale would be mistranscribed
_MIN_SAMPLE_RATE = 4_000
_MAX_SAMPLE_RATE = 768_000
_MAX_CHANNEL_COUNT = 32
_MAX_WIDTH_BYTES = 4
_INTEGER_TYPE_CODES = ("u1", "i2", "i4")


class PcmDecoder:
    """Parse interleaved little-endian integer PCM, in chunks that may end within a frame.

    As in WAV, 8-bit samples are unsigned and wider ones are signed.
    """

    def __init__(self, sample_rate: int, width_bytes: int, channel_count: int) -> None:
        require_pcm_format(sample_rate, channel_count, width_bytes)
        self.sample_rate = sample_rate
        self.channel_count = channel_count
        self._width_bytes = width_bytes
        self._incomplete_frame = b""

    def decode_chunk(self, chunk: bytes) -> NDArray[Any]:
        """Return the complete frames as `[samples, channels]`, and buffer the remaining bytes."""
        data = self._incomplete_frame + chunk
        complete_size = len(data) - len(data) % (self._width_bytes * self.channel_count)
        self._incomplete_frame = data[complete_size:]
        sample_bytes = np.frombuffer(data, np.uint8, complete_size)
        sample_bytes = sample_bytes.reshape(-1, self.channel_count, self._width_bytes)
        if self._width_bytes == 3:  # NumPy has no int24: a zero low byte extends it to int32
            sample_bytes = np.pad(sample_bytes, [(0, 0), (0, 0), (1, 0)])
        dtype = "u1" if self._width_bytes == 1 else f"<i{sample_bytes.shape[2]}"
        return sample_bytes.view(dtype)[:, :, 0]


def convert_to_float(array: NDArray[Any]) -> NDArray[np.float32]:
    """Return C-contiguous float32 samples with full scale at 1."""
    with np.errstate(over="ignore", invalid="ignore"):  # callers check for inf and NaN
        samples = np.ascontiguousarray(array, np.float32)
    if array.dtype.kind != "f":
        samples *= 2.0 ** (1 - 8 * array.dtype.itemsize)
    if array.dtype.kind == "u":
        samples -= 1
    return samples


def require_pcm_format(sample_rate: int, channel_count: int, width_bytes: int = 2) -> None:
    """Raise `InputError` unless each argument is an integer in its supported range."""
    if not _is_integer_in_range(width_bytes, 1, _MAX_WIDTH_BYTES):
        raise InputError(
            f"sample width must be an integer from 1 to {_MAX_WIDTH_BYTES} bytes, "
            f"got width={width_bytes!r}"
        )
    if not _is_integer_in_range(sample_rate, _MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE):
        raise InputError(
            f"sample rate must be an integer from {_MIN_SAMPLE_RATE} to {_MAX_SAMPLE_RATE} Hz, "
            f"got sample_rate={sample_rate!r}"
        )
    if not _is_integer_in_range(channel_count, 1, _MAX_CHANNEL_COUNT):
        raise InputError(
            f"channel count must be an integer from 1 to {_MAX_CHANNEL_COUNT}, "
            f"got channels={channel_count!r}"
        )


def require_sample_dtype(dtype: np.dtype[Any]) -> None:
    """Raise `InputError` unless the full scale of `dtype` is unambiguous."""
    if dtype.kind != "f" and dtype.str[1:] not in _INTEGER_TYPE_CODES:
        raise InputError(
            f"the audio array's dtype must be a float type, int16, int32 or uint8, got {dtype}"
        )


def require_full_scale(samples: NDArray[np.float32], source_name: str) -> None:
    """Raise `InputError` if a sample is NaN or its magnitude exceeds `MAX_PEAK`."""
    peak = np.abs(samples).max(initial=0)
    if np.isnan(peak) or peak > MAX_PEAK:
        raise InputError(
            f"{source_name} has a peak amplitude of {peak:g}, but full scale is 1: "
            "scale float samples to [-1, 1]"
        )


def _is_integer_in_range(value: object, minimum: int, maximum: int) -> bool:
    return isinstance(value, Integral) and minimum <= int(value) <= maximum
