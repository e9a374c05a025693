"""The server's resource limits and timeouts. Importing this module needs no `serve` extra."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_upload_bytes: float = 200e6  # of one request
    max_audio_seconds: float = 2 * 3600  # of one request
    max_queued_requests: int = 16  # completely received, and waiting or being transcribed
    idle_timeout_seconds: float = 30  # the longest time without progress, in either direction
    min_bytes_per_second: float = 500  # an eighth of the slowest PCM format in real time
    max_connections: int = 1024  # on both ports together; the descriptor limit may lower it
    max_uploads: int = 64  # requests over 64 KiB in transfer; at least `max_queued_requests`
