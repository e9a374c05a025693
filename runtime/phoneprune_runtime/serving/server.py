"""Validate the server's addresses, and run both protocols until a signal arrives."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from phoneprune_runtime.errors import InputError
from phoneprune_runtime.serving import wyoming_api
from phoneprune_runtime.serving.addresses import create_listener, format_address, is_loopback
from phoneprune_runtime.serving.openai_api import OpenAiApi
from phoneprune_runtime.serving.pool import ConnectionHandler, ConnectionPool
from phoneprune_runtime.serving.service import Service

_SHUTDOWN_GRACE_SECONDS = 5  # for requests that are in progress


@dataclass(frozen=True)
class _Endpoint:
    listener: socket.socket
    handler: ConnectionHandler
    description: str  # the protocol and its URL


def run_server(
    service: Service,
    *,
    host: str,
    http_port: int | None,
    wyoming_port: int | None,
    api_key: str | None = None,
    open_wyoming: bool = False,
    on_listening: Callable[[str], None],
) -> None:
    """Serve requests until SIGINT or SIGTERM.

    Args:
        service: The transcriber with its defaults and limits.
        host: The address to listen on.
        http_port: The port of the OpenAI API. 0 selects a free port, and None disables the API.
        wyoming_port: The port of the Wyoming protocol, likewise.
        api_key: The bearer token that HTTP clients must send. Required off loopback.
        open_wyoming: Whether Wyoming, which has no authentication, may listen off loopback.
        on_listening: Called with one line for each protocol, which gives its URL.

    Raises:
        InputError: Both protocols are disabled, one would be exposed without authentication,
            or an address cannot be bound.
    """
    if not is_loopback(host):
        if http_port is not None and not api_key:
            raise InputError(
                f"--host {host!r} is not a loopback address, so the HTTP API needs a key: "
                "set PHONEPRUNE_API_KEY, or pass --no-http"
            )
        if wyoming_port is not None and not open_wyoming:
            raise InputError(
                f"--host {host!r} is not a loopback address, and Wyoming has no authentication: "
                "pass --open-wyoming to allow any client"
            )
    if http_port is None and wyoming_port is None:
        raise InputError("no protocol is enabled: --no-http requires --wyoming")
    with ExitStack() as stack:
        endpoints = []
        if http_port is not None:
            listener = stack.enter_context(create_listener(host, http_port))
            description = f"OpenAI API on http://{format_address(listener.getsockname())}/v1"
            http_handler = OpenAiApi(service, api_key).handle_connection
            endpoints.append(_Endpoint(listener, http_handler, description))
        if wyoming_port is not None:
            listener = stack.enter_context(create_listener(host, wyoming_port))
            description = f"Wyoming on tcp://{format_address(listener.getsockname())}"
            wyoming_handler = partial(wyoming_api.handle_connection, service)
            endpoints.append(_Endpoint(listener, wyoming_handler, description))
        with suppress(KeyboardInterrupt):  # where the event loop cannot handle signals
            asyncio.run(_run_until_signal(service, endpoints, on_listening))


async def _run_until_signal(
    service: Service, endpoints: list[_Endpoint], on_listening: Callable[[str], None]
) -> None:
    def log_loop_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        service.log.write_error(context["message"], context.get("exception"))

    loop = asyncio.get_running_loop()
    loop.set_exception_handler(log_loop_error)
    stop_event = asyncio.Event()
    with suppress(RuntimeError):  # on Windows, or outside the main thread
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signal_number, stop_event.set)
    pool = ConnectionPool(service.limits, service.log)
    accept_tasks = []
    for endpoint in endpoints:
        accept_loop = pool.accept_connections(endpoint.listener, endpoint.handler)
        accept_tasks.append(loop.create_task(accept_loop))
        on_listening(endpoint.description)
    try:
        await stop_event.wait()
    finally:
        for task in accept_tasks:
            task.cancel()
        await asyncio.wait(accept_tasks)
        for endpoint in endpoints:
            endpoint.listener.close()
        await pool.close(_SHUTDOWN_GRACE_SECONDS)
        service.log.write_summary()
