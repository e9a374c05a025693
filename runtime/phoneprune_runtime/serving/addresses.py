"""Classify, bind and format socket addresses."""

import ipaddress
import os
import socket
from typing import Any

from phoneprune_runtime.errors import InputError

_BACKLOG = 2048  # after a backlog overflow, the client retransmits its SYN only after 1 s


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address.

    Other names are not resolved, since their DNS records could change after the check.
    """
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket, or raise `InputError` if the address cannot be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        # The error numbers of getaddrinfo are negative, and unknown to strerror.
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(f"cannot listen on {host} port {port}: {reason}") from error
    # Nagle's algorithm and delayed ACKs would hold a response back for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_address(address: tuple[Any, ...]) -> str:
    """Format a socket address as `host:port`, with brackets around an IPv6 host."""
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
