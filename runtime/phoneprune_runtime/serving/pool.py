"""Accept connections, and keep their descriptors, memory and disk space bounded by eviction."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import psutil

from phoneprune_runtime.serving.addresses import format_address
from phoneprune_runtime.serving.connection import CHUNK_BYTES, ClientDisconnected, Connection
from phoneprune_runtime.serving.limits import Limits
from phoneprune_runtime.serving.log import ServerLog
from phoneprune_runtime.serving.request_errors import RequestError

ConnectionHandler = Callable[[Connection], Awaitable[None]]

# For lazy imports, and for evicted connections, which close a few loop iterations later.
_SPARE_DESCRIPTORS = 24
_POLL_SECONDS = 0.05


class ConnectionPool:
    """The connections of both protocols. A full pool evicts its idlest or slowest connection."""

    def __init__(self, limits: Limits, log: ServerLog) -> None:
        self._limits, self._log = limits, log
        self._max_uploads = max(limits.max_uploads, limits.max_queued_requests)
        self._tasks: dict[Connection, asyncio.Task[None]] = {}
        self._large_requests: set[Connection] = set()
        self._initial_descriptor_count = (
            0 if sys.platform == "win32" else psutil.Process().num_fds()
        )

    async def accept_connections(self, listener: socket.socket, handler: ConnectionHandler) -> None:
        """Run `handler` for each connection, until cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client_socket, address = await loop.sock_accept(listener)
                peer_address = format_address(address)
                connection = Connection(
                    client_socket, peer_address, self._limits, self._enforce_upload_limits
                )
                coroutine = self._run_handler(handler, connection, client_socket)
                self._tasks[connection] = loop.create_task(coroutine)
                self._enforce_connection_limit()
                await asyncio.sleep(0)  # sock_accept does not yield when a client is waiting
            except (MemoryError, OSError) as error:
                with suppress(MemoryError):
                    self._log.write_error("cannot accept a connection", error)
                    self._enforce_connection_limit()  # the descriptor limit may have been lowered
                await asyncio.sleep(_POLL_SECONDS)

    async def close(self, grace_seconds: float) -> None:
        """Close idle connections at once, and the others when done or after `grace_seconds`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace_seconds
        while self._tasks:
            for connection in _filter_active(self._tasks):
                if not connection.request_bytes and not connection.is_queued:
                    connection.interrupt(ClientDisconnected())
                elif loop.time() >= deadline:
                    message = "the server is shutting down"
                    connection.interrupt(RequestError(503, "shutting_down", message))
            await asyncio.wait(self._tasks.values(), timeout=_POLL_SECONDS)

    async def _run_handler(
        self, handler: ConnectionHandler, connection: Connection, client_socket: socket.socket
    ) -> None:
        try:
            with client_socket, suppress(ClientDisconnected):
                await handler(connection)
        except Exception as error:  # the handler failed while it was reporting another error
            self._log.write_error(f"cannot send a response to {connection.peer_address}", error)
        finally:
            del self._tasks[connection]
            self._large_requests.discard(connection)

    def _get_max_connections(self) -> int:
        if sys.platform == "win32":
            return self._limits.max_connections
        import resource

        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft_limit == resource.RLIM_INFINITY:
            return self._limits.max_connections
        descriptor_count = soft_limit - self._initial_descriptor_count - _SPARE_DESCRIPTORS
        # Each large request may hold a temporary file besides its socket.
        max_large_requests = self._max_uploads + self._limits.max_queued_requests
        temporary_file_count = min(max_large_requests, descriptor_count // 2)
        return max(min(self._limits.max_connections, descriptor_count - temporary_file_count), 1)

    def _enforce_connection_limit(self) -> None:
        if len(self._tasks) > (max_connections := self._get_max_connections()):
            connections = _filter_active(self._tasks)
            for _ in range(len(connections) - max_connections):
                message = f"the server is at its limit of {max_connections} connections"
                _evict_slowest(connections, 503, "overloaded", message)

    def _enforce_upload_limits(self, receiver: Connection) -> None:
        if receiver.request_bytes <= CHUNK_BYTES:
            return
        self._large_requests = {
            connection
            for connection in _filter_active([receiver, *self._large_requests])
            if connection.request_bytes > CHUNK_BYTES
        }
        requests = self._large_requests
        # A full queue of the largest uploads leaves space for one more.
        max_request_bytes = max(self._limits.max_upload_bytes, CHUNK_BYTES)
        max_bytes = (self._limits.max_queued_requests + 1) * max_request_bytes
        if sum(not connection.is_queued for connection in requests) > self._max_uploads:
            message = f"the server is at its limit of {self._max_uploads} uploads"
            _evict_slowest(requests, 429, "queue_full", message)
        elif sum(connection.request_bytes for connection in requests) > max_bytes:
            message = f"the server is at its limit of {max_bytes / 1e6:g} MB for all uploads"
            _evict_slowest(requests, 429, "queue_full", message)


def _filter_active(connections: Iterable[Connection]) -> list[Connection]:
    return [connection for connection in connections if not connection.interruption]


def _evict_slowest(connections: Iterable[Connection], status: int, code: str, cause: str) -> None:
    """Interrupt the lowest-ranked connection. A queued request is never evicted."""
    candidates = [
        connection for connection in _filter_active(connections) if not connection.is_queued
    ]
    if candidates:
        slowest = min(candidates, key=lambda connection: connection.eviction_rank)
        slowest.interrupt(
            RequestError(status, code, f"{cause}, and evicted this one as the slowest")
        )
