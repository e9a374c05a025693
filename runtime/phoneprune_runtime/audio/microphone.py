"""Capture PCM from the default microphone. This needs the `microphone` extra."""

from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from phoneprune_runtime.errors import InputError, get_first_line

_BLOCKS_PER_SECOND = 30
_POLL_SECONDS = 0.1


def capture_microphone(
    sample_rate: int, channel_count: int, should_stop: Callable[[], bool] = lambda: False
) -> Iterator[bytes]:
    """Yield 16-bit PCM until `should_stop` returns True.

    Each chunk holds everything that was captured since the previous one.
    """
    try:
        import sounddevice
    except OSError as error:
        raise InputError(f"{get_first_line(error)}: on Debian, install libportaudio2") from error
    block_size = sample_rate // _BLOCKS_PER_SECOND
    blocks: SimpleQueue[bytes] = SimpleQueue()
    try:
        with sounddevice.RawInputStream(
            sample_rate,
            block_size,
            channels=channel_count,
            dtype="int16",
            callback=lambda data, *_: blocks.put(bytes(data)),
        ):
            while not should_stop():
                try:
                    first_block = blocks.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                yield first_block + _drain_queue(blocks)
    except sounddevice.PortAudioError as error:
        raise InputError(f"cannot open the microphone: {get_first_line(error)}") from error
    yield _drain_queue(blocks)


def _drain_queue(blocks: SimpleQueue[bytes]) -> bytes:
    return b"".join(blocks.get() for _ in range(blocks.qsize()))
