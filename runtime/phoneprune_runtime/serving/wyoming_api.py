"""Handle the Wyoming protocol, which Home Assistant uses for speech to text."""

import math
import reprlib
import wave
from dataclasses import dataclass
from importlib.metadata import version
from time import monotonic
from typing import IO, Any

from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.info import AsrModel, AsrProgram, Attribution, Describe, Info
from wyoming.ping import Ping, Pong

from phoneprune_runtime.audio.pcm import require_pcm_format
from phoneprune_runtime.decoding.options import DecodingOptions
from phoneprune_runtime.decoding.prompt import select_hotwords
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.serving.connection import ClientDisconnected, Connection
from phoneprune_runtime.serving.service import Service, TranscriptionOptions
from phoneprune_runtime.serving.spooling import open_spool
from phoneprune_runtime.serving.wyoming_events import (
    EventHeader,
    read_chunks,
    read_header,
    send_event,
)

_VERSION = version("phoneprune-edge")
_PROBE_INTERVAL_SECONDS = 0.5
_MAX_LANGUAGE_LENGTH = 100


async def handle_connection(service: Service, connection: Connection) -> None:
    """Serve one request after another, until the first error."""
    try:
        await _Session(service, connection).run()
    except ClientDisconnected:
        return
    except Exception as error:
        request_error = service.handle_error(connection, error)
        send_event(connection, Error(str(request_error), request_error.code))
    await connection.close_gracefully()


@dataclass(frozen=True)
class _PcmFormat:
    sample_rate: int
    width_bytes: int
    channel_count: int

    @property
    def bytes_per_second(self) -> int:
        return self.sample_rate * self.width_bytes * self.channel_count


@dataclass
class _Session:
    service: Service
    connection: Connection
    next_probe_time: float = -math.inf

    async def run(self) -> None:
        options: TranscriptionOptions = {}
        while True:
            await self.connection.wait_for_request()
            event = await read_header(self.connection)
            if AudioStart.is_type(event.type) or AudioChunk.is_type(event.type):
                await self._handle_audio_request(event, options)
                options = {}
            else:
                await self._handle_control_event(event)
                if Transcribe.is_type(event.type):
                    options = self._parse_options(event.data)
                elif AudioStop.is_type(event.type):
                    send_event(self.connection, Transcript(""))
                    options = {}
            await self.connection.drain()
            self.connection.finish_request()

    async def _handle_control_event(self, event: EventHeader) -> None:
        """Discard the payload, and respond if the event is `describe` or `ping`."""
        async for _ in read_chunks(self.connection, event.payload_length):
            pass
        if Describe.is_type(event.type):
            send_event(self.connection, _build_info(self.service))
        elif Ping.is_type(event.type):
            send_event(self.connection, Pong(event.data.get("text")))
        await self.connection.drain()

    def _parse_options(self, data: dict[str, Any]) -> TranscriptionOptions:
        """Return the language and hotwords that a `transcribe` event sets."""
        language = data.get("language") or ""
        if not isinstance(language, str) or len(language) > _MAX_LANGUAGE_LENGTH:
            raise InputError(f"language must be a code or a name, got {reprlib.repr(language)}")
        options: TranscriptionOptions = {}
        if language:
            options["language"] = language
        requested = _get_strings(data, "transcript_names") + _get_strings(data, "transcript_terms")
        if requested and (hotwords := self._merge_hotwords(requested)):
            options["hotwords"] = hotwords
        return options

    def _merge_hotwords(self, requested: list[str]) -> list[str]:
        """Return the server's hotwords and then the client's, as far as they fit in the prompt."""
        # The server's hotwords stay, since a client may send its names with every command.
        defaults = DecodingOptions(hotwords=self.service.defaults.get("hotwords", ())).hotwords
        stripped = (hotword.strip() for hotword in [*defaults, *requested])
        hotwords = list(dict.fromkeys(hotword for hotword in stripped if hotword))
        transcriber = self.service.transcriber
        selected = select_hotwords(hotwords, transcriber.manifest, transcriber.vocabulary)
        if len(selected) < len(hotwords):
            warning = f"only {len(selected)} of {len(hotwords)} hotwords fit in the prompt"
            self.service.log.write_warning(self.connection.peer_address, warning)
        return selected

    async def _handle_audio_request(
        self, first_event: EventHeader, options: TranscriptionOptions
    ) -> None:
        with open_spool() as file:
            transcription = self.service.create_transcription(file, options)
            await self._receive_audio(first_event, file)
            transcript = await self.service.run_transcription(
                transcription, self.connection, self._require_client
            )
        send_event(self.connection, Transcript(transcript.text, language=transcript.language))

    async def _receive_audio(self, event: EventHeader, file: IO[bytes]) -> None:
        """Write the audio from `event` to `audio-stop` as a WAV file in the client's format."""
        pcm_format = _parse_pcm_format(event)
        byte_count = 0
        with wave.open(file, "wb") as wav:
            wav.setnchannels(pcm_format.channel_count)
            wav.setsampwidth(pcm_format.width_bytes)
            wav.setframerate(pcm_format.sample_rate)
            while True:
                if AudioChunk.is_type(event.type):
                    if _parse_pcm_format(event) != pcm_format:
                        raise InputError("rate, width and channels must not change in a request")
                    byte_count += event.payload_length
                    self.service.require_upload_size(byte_count)
                    self.service.require_audio_duration(byte_count / pcm_format.bytes_per_second)
                    async for chunk in read_chunks(self.connection, event.payload_length):
                        wav.writeframesraw(chunk)
                else:
                    await self._handle_control_event(event)
                if AudioStop.is_type(event.type):
                    break
                event = await read_header(self.connection)
        file.seek(0)

    def _require_client(self) -> None:
        """Raise `ClientDisconnected` if the client has closed its socket, not half-closed it.

        Both look like the end of the input, but only a closed socket answers data with a reset.
        The probe is a space, which JSON allows before the header of the next event.
        """
        if self.connection.poll_end_of_input() and monotonic() >= self.next_probe_time:
            self.next_probe_time = monotonic() + _PROBE_INTERVAL_SECONDS
            self.connection.write(b" ")


def _get_strings(data: dict[str, Any], name: str) -> list[str]:
    values = data.get(name) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise InputError(f"{name} must be a list of strings, got {reprlib.repr(values)}")
    return values


def _parse_pcm_format(event: EventHeader) -> _PcmFormat:
    pcm_format = _PcmFormat(
        sample_rate=event.data.get("rate", 0),
        width_bytes=event.data.get("width", 0),
        channel_count=event.data.get("channels", 0),
    )
    require_pcm_format(pcm_format.sample_rate, pcm_format.channel_count, pcm_format.width_bytes)
    return pcm_format


def _build_info(service: Service) -> Info:
    manifest = service.transcriber.manifest
    model = AsrModel(
        name=service.model_name,
        attribution=Attribution("OpenAI Whisper", "https://github.com/openai/whisper"),
        installed=True,
        description=service.model_name,
        version=None,
        languages=manifest.languages,
    )
    program = AsrProgram(
        name="phoneprune-edge",
        attribution=Attribution("phoneprune-edge", ""),
        installed=True,
        description="Pruned Whisper",
        version=_VERSION,
        models=[model],
    )
    return Info(asr=[program])
