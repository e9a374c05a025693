"""The state that both protocols share: default options, limits and the transcription queue."""

import asyncio
import gc
import io
import traceback
import wave
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypedDict, Unpack

from phoneprune_runtime.audio.reading import Audio
from phoneprune_runtime.decoding.segments import Segment
from phoneprune_runtime.errors import iterate_causes
from phoneprune_runtime.languages import LanguageRequest
from phoneprune_runtime.serving.connection import Connection
from phoneprune_runtime.serving.limits import Limits
from phoneprune_runtime.serving.log import ServerLog
from phoneprune_runtime.serving.request_errors import OUT_OF_MEMORY, RequestError, classify_error
from phoneprune_runtime.transcriber import Transcriber, Transcript, Transcription

_POLL_SECONDS = 0.1  # between checks for a disconnected client


class TranscriptionOptions(TypedDict, total=False):
    """Keyword arguments of `Transcriber.stream`. An absent key takes its default."""

    language: LanguageRequest
    prompt: str
    hotwords: str | Sequence[str]
    translate: bool
    beam_size: int
    temperature: float | Sequence[float]
    vad: bool
    batch_size: int
    full_window: bool


class Service:
    """Runs the requests of one event loop on one worker thread.

    `defaults` apply to the options that a request omits. Invalid ones raise `InputError`.
    """

    def __init__(
        self,
        transcriber: Transcriber,
        model_name: str,
        limits: Limits,
        **defaults: Unpack[TranscriptionOptions],
    ) -> None:
        self.transcriber = transcriber
        self.model_name = model_name
        self.limits = limits
        self.defaults = defaults
        self.log = ServerLog()
        self._queued_count = 0
        self._worker = ThreadPoolExecutor(1)  # one step already uses every inference thread
        # This warm-up validates the defaults. It also starts the worker thread and loads the
        # audio libraries, either of which could fail later, under memory pressure.
        self._worker.submit(transcriber.transcribe, _create_silent_wav(), **defaults).result()

    def require_queue_slot(self) -> None:
        max_count = self.limits.max_queued_requests
        if self._queued_count >= max_count:
            message = f"the queue is at its limit of {max_count} requests: retry later"
            raise RequestError(429, "queue_full", message)

    def require_upload_size(self, byte_count: int) -> None:
        max_bytes = self.limits.max_upload_bytes
        if byte_count > max_bytes:
            message = f"the upload size exceeds the server's limit of {max_bytes / 1e6:g} MB"
            raise RequestError(413, "upload_too_large", message)

    def require_audio_duration(self, seconds: float) -> None:
        max_seconds = self.limits.max_audio_seconds
        if seconds > max_seconds:
            message = f"the audio duration exceeds the server's limit of {max_seconds:g} s"
            raise RequestError(413, "audio_too_long", message)

    def create_transcription(self, audio: Audio, overrides: TranscriptionOptions) -> Transcription:
        """Merge `overrides` into the defaults and validate them, without reading `audio`."""
        options: TranscriptionOptions = {**self.defaults, **overrides}
        return self.transcriber.stream(audio, **options)

    async def run_transcription(
        self,
        transcription: Transcription,
        connection: Connection,
        require_client: Callable[[], None],
        on_segment: Callable[[Segment], None] = lambda _: None,
    ) -> Transcript:
        """Transcribe while holding a queue slot. `require_client` raises after a disconnection.

        Nothing here waits for the client, so a slow one cannot hold the slot. Requests are
        scheduled round-robin by step, so a long one delays a short one by one batch.
        """
        self.require_queue_slot()
        segments: list[Segment] = []

        def require_connection() -> None:
            connection.raise_if_interrupted()
            require_client()

        self._queued_count += 1
        connection.is_queued = True
        try:
            while (batch := await self._run_step(transcription, require_connection)) is not None:
                nominal_seconds = transcription.audio.nominal_duration_seconds or 0
                self.require_audio_duration(max(transcription.position, nominal_seconds))
                segments += batch
                for segment in batch:
                    on_segment(segment)
            return transcription.transcript(segments)
        finally:
            self._queued_count -= 1
            connection.is_queued = False
            transcription.steps.close()
            for warning in transcription.warnings:
                self.log.write_warning(connection.peer_address, warning)

    def handle_error(self, connection: Connection, error: Exception) -> RequestError:
        """Log `error`, release memory after a failed allocation, and return the client's error."""
        request_error = classify_error(error)
        if request_error.code == OUT_OF_MEMORY:
            for cause in iterate_causes(error):
                traceback.clear_frames(cause.__traceback__)  # they hold the request's tensors
            self._worker.submit(self._release_memory)
        self.log.write_request_error(connection.peer_address, request_error, error)
        return request_error

    def _release_memory(self) -> None:
        gc.collect()
        self.transcriber.engine.release_memory()

    async def _run_step(
        self, transcription: Transcription, require_connection: Callable[[], None]
    ) -> list[Segment] | None:
        """Run one step on the worker thread. Return its segments, or None after the last."""
        require_connection()
        worker_future = self._worker.submit(next, transcription.steps, None)
        loop_future = asyncio.wrap_future(worker_future)
        try:
            while True:
                await asyncio.wait([loop_future], timeout=_POLL_SECONDS)
                if loop_future.done():
                    break
                require_connection()
        except BaseException:
            # A running step may be reading the upload, which the caller will close.
            if not worker_future.cancel():
                with suppress(Exception):
                    await loop_future
            raise
        return loop_future.result()


def _create_silent_wav() -> bytes:
    """Return 0.1 s of silence, at a sample rate that needs the resampler."""
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(8000)
        wav.writeframes(bytes(1600))
    return file.getvalue()
