"""Handle OpenAI's /v1/audio/transcriptions, /v1/audio/translations and /v1/models."""

import hmac
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from phoneprune_runtime.decoding.segments import Segment
from phoneprune_runtime.serving import openai_schema as schema
from phoneprune_runtime.serving.addresses import is_loopback
from phoneprune_runtime.serving.connection import ClientDisconnected, Connection
from phoneprune_runtime.serving.forms import read_form
from phoneprune_runtime.serving.http_exchange import HttpExchange, Request
from phoneprune_runtime.serving.request_errors import RequestError
from phoneprune_runtime.serving.service import Service
from phoneprune_runtime.serving.spooling import open_spool
from phoneprune_runtime.transcriber import Transcription
from phoneprune_runtime.writers import render

_TRANSLATION_PATH = "/v1/audio/translations"
_AUDIO_PATHS = ("/v1/audio/transcriptions", _TRANSLATION_PATH)


@dataclass(frozen=True)
class _TextFormat:
    writer_name: str
    media_type: str


_TEXT_FORMATS = {
    "text": _TextFormat("txt", "text/plain"),
    "srt": _TextFormat("srt", "text/plain"),
    "vtt": _TextFormat("vtt", "text/vtt"),
}


@dataclass(frozen=True)
class OpenAiApi:
    service: Service
    api_key: str | None

    async def handle_connection(self, connection: Connection) -> None:
        exchange = HttpExchange(connection)
        while True:
            try:
                await self._handle_request(exchange, await exchange.read_request())
                await connection.drain()
            except ClientDisconnected:
                return
            except Exception as error:
                if not exchange.has_request and isinstance(error, RequestError):
                    # A client would mistake a response here for the response to its next request.
                    if error is connection.interruption:
                        self.service.handle_error(connection, error)
                    return
                _send_error(exchange, self.service.handle_error(connection, error))
            if not (connection.is_reusable and exchange.start_next_request()):
                return await connection.close_gracefully()

    async def _handle_request(self, exchange: HttpExchange, request: Request) -> None:
        self._authorize_request(request)
        if request.method == "POST" and request.path in _AUDIO_PATHS:
            return await self._handle_transcription(exchange, request)
        response_body = self._build_models_response(request)
        async for _ in self._read_body(exchange, request):
            pass  # the connection is reusable only after the end of the request
        _send_json(exchange, 200, response_body)

    def _authorize_request(self, request: Request) -> None:
        if self.api_key:
            scheme, _, key = request.get_header("authorization").partition(" ")
            is_valid = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_valid:
                raise RequestError(401, "invalid_api_key", "the API key is missing or invalid")
            return
        # Any web page can make a browser post to loopback, or rebind its DNS name to it.
        urls = [f"//{request.get_header('host')}", *request.get_headers("origin")]
        if not all(map(_is_loopback_url, urls)):
            message = "without an API key, the Host and Origin headers must name a loopback address"
            raise RequestError(403, "not_local", message)

    def _build_models_response(self, request: Request) -> object:
        name = self.service.model_name
        model = {
            "id": name,
            "object": "model",
            "created": 0,
            "owned_by": "phoneprune-edge",
            "languages": self.service.transcriber.manifest.languages,
        }
        bodies = {"/v1/models": {"object": "list", "data": [model]}, f"/v1/models/{name}": model}
        if request.method != "GET" or request.path not in bodies:
            routes = f"POST {', POST '.join(_AUDIO_PATHS)} and GET /v1/models"
            raise RequestError(404, "not_found", f"unknown route: this server supports {routes}")
        return bodies[request.path]

    async def _read_body(self, exchange: HttpExchange, request: Request) -> AsyncIterator[bytes]:
        self.service.require_upload_size(int(request.get_header("content-length") or 0))
        byte_count = 0
        async for chunk in exchange.read_body():
            byte_count += len(chunk)
            self.service.require_upload_size(byte_count)
            yield chunk

    async def _handle_transcription(self, exchange: HttpExchange, request: Request) -> None:
        service = self.service
        is_translation = request.path == _TRANSLATION_PATH
        service.require_queue_slot()  # fails before the upload; the slot is taken after it
        with open_spool() as file:
            body = self._read_body(exchange, request)
            form = await read_form(request.get_header("content-type"), body, file)
            options = schema.parse_response_options(form, is_translation)
            overrides = schema.parse_transcription_options(form, is_translation)
            transcription = service.create_transcription(file, overrides)
            if options.is_streamed:
                return await self._stream_events(exchange, transcription, options)
            transcript = await service.run_transcription(
                transcription, exchange.connection, exchange.require_client
            )
        if options.format in schema.JSON_FORMATS:
            vocabulary = service.transcriber.vocabulary
            _send_json(exchange, 200, schema.build_response(transcript, options, vocabulary))
        else:
            text_format = _TEXT_FORMATS[options.format]
            text = render(transcript, text_format.writer_name)
            exchange.send_response(200, f"{text_format.media_type}; charset=utf-8", text.encode())

    async def _stream_events(
        self, exchange: HttpExchange, transcription: Transcription, options: schema.ResponseOptions
    ) -> None:
        vocabulary = self.service.transcriber.vocabulary

        def send_delta(segment: Segment) -> None:
            is_first = not exchange.is_streaming
            _send_event(exchange, schema.build_delta_event(segment, is_first, options, vocabulary))

        transcript = await self.service.run_transcription(
            transcription, exchange.connection, exchange.require_client, send_delta
        )
        _send_event(exchange, schema.build_done_event(transcript, options, vocabulary))
        exchange.end_response()


def _send_json(exchange: HttpExchange, status: int, body: object) -> None:
    text = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # A lone surrogate, as from an undecodable directory name, becomes its JSON escape.
    exchange.send_response(status, "application/json", text.encode(errors="backslashreplace"))


def _send_event(exchange: HttpExchange, event: schema.Json) -> None:
    """Send a server-sent event.

    The response starts with its first event, so that an earlier error keeps its HTTP status.
    """
    data = f"data: {json.dumps(event)}\n\n".encode()
    if not exchange.is_streaming:
        exchange.start_response(200, "text/event-stream")
    exchange.send_body(data)


def _send_error(exchange: HttpExchange, request_error: RequestError) -> None:
    if exchange.can_respond:
        _send_json(exchange, request_error.status, schema.build_error(request_error))
    elif exchange.is_streaming:
        _send_event(exchange, {"type": "error"} | schema.build_error(request_error))
        exchange.end_response()


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
