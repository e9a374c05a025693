"""One client's socket, with a deadline on every wait.

A transfer starts with `idle_timeout_seconds` until its deadline. Each byte adds
1 / `min_bytes_per_second`, up to `idle_timeout_seconds` from the current time. So a transfer times
out when it stalls, and also when it stays below the minimum rate.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from phoneprune_runtime.serving.limits import Limits
from phoneprune_runtime.serving.request_errors import RequestError

_Result = TypeVar("_Result")

CHUNK_BYTES = 1 << 16
_SEND_BYTES = 1 << 14
_LINGER_SECONDS = 2
_SLOW_REQUEST_CAUSE = "the request stalled or was below the minimum rate"


class ClientDisconnected(Exception):
    """The connection has ended, so no response can be sent."""


class Connection:
    """A raw socket. An asyncio transport would hide its buffers and its errors.

    `on_receive` is called whenever `request_bytes` has grown.
    """

    def __init__(
        self,
        client_socket: socket.socket,
        peer_address: str,
        limits: Limits,
        on_receive: Callable[["Connection"], None],
    ) -> None:
        self.peer_address = peer_address
        self.request_bytes = 0  # received for the current request
        self.is_queued = False  # its request is waiting for the transcriber or using it
        self.interruption: Exception | None = None
        self._socket, self._limits, self._on_receive = client_socket, limits, on_receive
        self._loop = asyncio.get_running_loop()
        self._input_buffer, self._output_buffer = bytearray(), bytearray()
        self._is_send_failed = False
        self._deadline: float  # on the event loop's clock
        self._timeout: asyncio.Timeout | None = None
        self._start_transfer()

    @property
    def eviction_rank(self) -> tuple[bool, float]:
        """Lowest for a connection below the minimum rate, and then for the earliest deadline."""
        min_bytes = self._limits.min_bytes_per_second * (self._loop.time() - self._start_time)
        return self._transferred_bytes > min_bytes, self._deadline

    @property
    def is_reusable(self) -> bool:
        """Whether every response was sent completely, and the connection was not interrupted."""
        return not (self._output_buffer or self._is_send_failed or self.interruption)

    def interrupt(self, error: Exception) -> None:
        """Make the current wait and all later ones raise `error`."""
        self.interruption = error
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._loop.time())

    def raise_if_interrupted(self) -> None:
        if self.interruption:
            raise self.interruption

    def finish_request(self) -> None:
        self.request_bytes = 0
        self._start_transfer()

    async def wait_for_request(self) -> None:
        """Wait for a request's first byte, and start the deadline of the rest from there."""
        await self._fill_input("the connection was idle")
        self._start_transfer()

    async def read(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        """Return 1 to `max_bytes` bytes. Raise `ClientDisconnected` at the end of the input."""
        await self._fill_input(_SLOW_REQUEST_CAUSE)
        return self._consume_input(max_bytes)

    async def read_line(self, max_bytes: int) -> bytes:
        """Return a line with its newline, or `max_bytes` bytes of a longer line."""
        line = bytearray()
        while not line.endswith(b"\n") and len(line) < max_bytes:
            await self._fill_input(_SLOW_REQUEST_CAUSE)
            size = self._input_buffer.find(b"\n") + 1 or len(self._input_buffer)
            line += self._consume_input(min(size, max_bytes - len(line)))
        return bytes(line)

    def poll_end_of_input(self) -> bool:
        """Return whether the client has sent a FIN. Raise `ClientDisconnected` after a reset."""
        try:
            if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise ClientDisconnected
            while len(self._input_buffer) < CHUNK_BYTES:
                if not (data := self._socket.recv(CHUNK_BYTES)):
                    return True
                self._input_buffer += data
        except BlockingIOError:
            pass
        except OSError as error:
            raise ClientDisconnected from error
        return False

    def write(self, data: bytes) -> None:
        """Send what the socket accepts without blocking, and buffer the rest for `drain`."""
        if self._is_send_failed:
            return
        self._output_buffer += data
        try:
            del self._output_buffer[: self._socket.send(self._output_buffer)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise ClientDisconnected from error

    async def drain(self) -> None:
        """Wait until the buffered output is sent. After a failure, nothing more is sent."""
        if self._output_buffer:
            self._start_transfer()
        try:
            while data := self._output_buffer[:_SEND_BYTES]:
                del self._output_buffer[:_SEND_BYTES]
                self.raise_if_interrupted()
                send_operation = self._loop.sock_sendall(self._socket, data)
                await self._wait_with_deadline(
                    send_operation, "the client did not read its response"
                )
                self._extend_deadline(len(data))
        except RequestError:
            self._is_send_failed = True  # an error message would corrupt the partial response
            self._output_buffer.clear()
            raise

    async def close_gracefully(self) -> None:
        """Send a final response, and discard the input until the client closes or times out.

        Closing a socket with unread input resets the connection, which can discard the response.
        """
        with suppress(ClientDisconnected, OSError, RequestError):
            await self.drain()
            self.request_bytes = 0
            self._socket.shutdown(socket.SHUT_WR)
            self._deadline = max(self._deadline, self._loop.time() + _LINGER_SECONDS)
            while True:
                self._input_buffer.clear()
                await self._fill_input("the client did not close the connection")

    def _start_transfer(self) -> None:
        self._start_time = self._loop.time()
        self._transferred_bytes = len(self._input_buffer)
        self._deadline = self._start_time + self._limits.idle_timeout_seconds

    def _extend_deadline(self, byte_count: int) -> None:
        self._transferred_bytes += byte_count
        self._deadline = min(
            self._deadline + byte_count / self._limits.min_bytes_per_second,
            self._loop.time() + self._limits.idle_timeout_seconds,
        )

    def _consume_input(self, max_bytes: int) -> bytes:
        data = bytes(self._input_buffer[:max_bytes])
        del self._input_buffer[:max_bytes]
        self.request_bytes += len(data)
        self._on_receive(self)
        return data

    async def _fill_input(self, timeout_cause: str) -> None:
        # sock_recv does not yield when data is ready, so a fast client would starve the others.
        await asyncio.sleep(0)
        self.raise_if_interrupted()
        if not self._input_buffer:
            receive_operation = self._loop.sock_recv(self._socket, CHUNK_BYTES)
            if not (data := await self._wait_with_deadline(receive_operation, timeout_cause)):
                raise ClientDisconnected
            self._input_buffer += data
            self._extend_deadline(len(data))

    async def _wait_with_deadline(
        self, operation: Awaitable[_Result], timeout_cause: str
    ) -> _Result:
        try:
            async with asyncio.timeout_at(self._deadline) as timeout:
                self._timeout = timeout
                return await operation
        except OSError as error:  # TimeoutError is one
            if not timeout.expired():
                raise ClientDisconnected from error
        finally:
            self._timeout = None
        self.raise_if_interrupted()
        raise RequestError(
            408,
            "timeout",
            f"{timeout_cause}: the idle timeout is {self._limits.idle_timeout_seconds:g} s, "
            f"and the minimum rate is {self._limits.min_bytes_per_second:g} bytes/s",
        )
