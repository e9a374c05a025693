"""One HTTP/1.1 request and its response, framed by h11."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from urllib.parse import unquote

import h11

from phoneprune_runtime.serving.connection import ClientDisconnected, Connection
from phoneprune_runtime.serving.request_errors import INVALID_REQUEST, RequestError

# h11's messages end with the repr of the offending bytes, which may hold an API key.
_QUOTED_INPUT = re.compile(r""":? (bytearray\()?b['"].*""", re.DOTALL)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: list[tuple[str, str]]  # names are in lower case

    def get_headers(self, name: str) -> list[str]:
        return [value for key, value in self.headers if key == name]

    def get_header(self, name: str) -> str:
        return next(iter(self.get_headers(name)), "")


class HttpExchange:
    """The HTTP state of one connection. Sending never waits: `Connection.drain` does."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._protocol = h11.Connection(h11.SERVER)
        self._is_head = False

    @property
    def has_request(self) -> bool:
        """Whether any byte of a request has arrived."""
        return bool(self.connection.request_bytes or self._protocol.their_state is not h11.IDLE)

    @property
    def can_respond(self) -> bool:
        return self._protocol.our_state in (h11.IDLE, h11.SEND_RESPONSE)

    @property
    def is_streaming(self) -> bool:
        return self._protocol.our_state is h11.SEND_BODY

    async def read_request(self) -> Request:
        pipelined_data, _ = self._protocol.trailing_data
        if not pipelined_data:
            await self.connection.wait_for_request()
        event = await self._read_event()
        assert isinstance(event, h11.Request)
        self._is_head = event.method == b"HEAD"
        headers = [(name.decode(), value.decode("latin-1")) for name, value in event.headers]
        path = unquote(event.target.partition(b"?")[0])
        return Request(event.method.decode(), path, headers)

    async def read_body(self) -> AsyncIterator[bytes]:
        if self._protocol.they_are_waiting_for_100_continue:
            self._send_event(
                h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
            )
        while isinstance(event := await self._read_event(), h11.Data):
            yield bytes(event.data)

    def require_client(self) -> None:
        """Raise `ClientDisconnected` at the end of the input: HTTP clients do not half-close."""
        if self.connection.poll_end_of_input():
            raise ClientDisconnected

    def send_response(self, status: int, content_type: str, body: bytes) -> None:
        self.start_response(status, content_type, len(body))
        self.send_body(body)
        self.end_response()

    def start_response(self, status: int, content_type: str, length: int | None = None) -> None:
        """Send the status line and headers. Without a `length`, the body is chunked."""
        headers = [("content-type", content_type), ("date", formatdate(usegmt=True))]
        if length is not None:
            headers.append(("content-length", str(length)))
        if self._protocol.their_state not in (h11.DONE, h11.MIGHT_SWITCH_PROTOCOL):
            headers.append(("connection", "close"))  # the rest of the request will not be parsed
        reason = HTTPStatus(status).phrase
        self._send_event(h11.Response(status_code=status, headers=headers, reason=reason))

    def send_body(self, data: bytes) -> None:
        if not self._is_head:
            self._send_event(h11.Data(data=data))

    def end_response(self) -> None:
        self._send_event(h11.EndOfMessage())

    def start_next_request(self) -> bool:
        """Return whether the connection can carry another request."""
        if self._protocol.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._protocol.start_next_cycle()
        self._is_head = False
        self.connection.finish_request()
        return True

    def _send_event(self, event: h11.Event) -> None:
        if data := self._protocol.send(event):
            self.connection.write(data)

    async def _read_event(self) -> object:
        try:
            while (event := self._protocol.next_event()) is h11.NEED_DATA:
                self._protocol.receive_data(await self.connection.read())
        except h11.RemoteProtocolError as error:
            cause = _QUOTED_INPUT.sub("", str(error))
            status = 431 if error.error_status_hint == 431 else 400
            raise RequestError(
                status, INVALID_REQUEST, f"malformed HTTP request: {cause}"
            ) from None
        return event
