"""Read and write Wyoming events on a `Connection`.

The `wyoming` package's reader buffers whole payloads of any declared size, and reports invalid JSON
as the end of the input, so only its writer is used.
"""

import io
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from wyoming.event import Eventable, write_event

from phoneprune_runtime.errors import InputError
from phoneprune_runtime.serving.connection import Connection
from phoneprune_runtime.serving.request_errors import RequestError

_MAX_LINE_BYTES = 1 << 16
_MAX_DATA_BYTES = 1 << 20
_MAX_PAYLOAD_BYTES = 16 << 20


@dataclass(frozen=True)
class EventHeader:
    """An event whose payload is still to be read from the connection."""

    type: str
    data: dict[str, Any]
    payload_length: int


async def read_header(connection: Connection) -> EventHeader:
    line = await connection.read_line(_MAX_LINE_BYTES)
    if not line.endswith(b"\n"):
        raise RequestError(413, "event_too_large", "an event's header line exceeds 64 KiB")
    header = _parse_object(line)
    event_type, data = header.get("type"), header.get("data") or {}
    if not isinstance(event_type, str) or not isinstance(data, dict):
        raise InputError("invalid Wyoming event: `type` must be a string and `data` an object")
    data_length = _get_length(header, "data_length", _MAX_DATA_BYTES)
    payload_length = _get_length(header, "payload_length", _MAX_PAYLOAD_BYTES)
    if data_length:
        encoded = bytearray()
        async for chunk in read_chunks(connection, data_length):
            encoded += chunk
        data |= _parse_object(encoded)
    return EventHeader(event_type, data, payload_length)


async def read_chunks(connection: Connection, byte_count: int) -> AsyncIterator[bytes]:
    """Yield exactly `byte_count` bytes, in chunks as they arrive."""
    while byte_count:
        chunk = await connection.read(byte_count)
        byte_count -= len(chunk)
        yield chunk


def send_event(connection: Connection, message: Eventable) -> None:
    buffer = io.BytesIO()
    write_event(message.event(), buffer)
    connection.write(buffer.getvalue())


def _parse_object(encoded: bytes | bytearray) -> dict[str, Any]:
    try:
        value = json.loads(encoded)
    except (RecursionError, ValueError):
        value = None
    if not isinstance(value, dict):
        raise InputError("invalid Wyoming event: expected a JSON object")
    return value


def _get_length(header: dict[str, Any], name: str, max_bytes: int) -> int:
    length = header.get(name) or 0
    if not isinstance(length, int) or length < 0:
        raise InputError(f"invalid Wyoming event: `{name}` must be a non-negative integer")
    if length > max_bytes:
        message = f"an event's `{name}` exceeds {max_bytes >> 20} MiB: send smaller events"
        raise RequestError(413, "event_too_large", message)
    return length
