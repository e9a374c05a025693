"""Serve the browser runtime and an artifact over HTTP on the loopback interface."""

import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import phoneprune_web

from phoneprune_edge.hosts.environments import ensure_node_modules
from phoneprune_runtime import InputError
from phoneprune_runtime.artifact.manifest import ARTIFACT_FORMAT, read_manifest

_logger = logging.getLogger(__name__)

Routes = dict[str, Path]  # from a URL path to the file that is served there

_WEB_RUNTIME_DIRECTORY = Path(phoneprune_web.__file__).parent
_BROWSER_TARGETS = ("web", "native")
_ORT_PACKAGE = "onnxruntime-web"
_ORT_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
_ALLOWED_HOSTNAMES = ("localhost", "127.0.0.1")
_CONTENT_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".wasm": "application/wasm",
}
_RESPONSE_HEADERS = {
    # WebAssembly threads require cross-origin isolation.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    "Cache-Control": "no-store",
}


def serve_page(artifact: Path, port: int) -> None:
    """Serve a page that runs `artifact` in the browser, until a keyboard interrupt.

    Args:
        artifact: The directory of a `web` or `native` artifact.
        port: The loopback port, or 0 for any free one. The page's URL is logged.

    Raises:
        InputError: The artifact has another target, onnxruntime-web cannot be installed, or
            `port` cannot be bound.
    """
    routes = build_page_routes(artifact)
    with suppress(KeyboardInterrupt), serve_files(routes, port) as url:
        _logger.info(f"Open {url} in a browser. Ctrl-C stops the server.")
        while True:
            time.sleep(1)  # Windows cannot interrupt a wait without a timeout


def ensure_onnxruntime_web() -> Path:
    """Install the onnxruntime-web version in package.json, and return its `node_modules`."""
    package_json = json.loads((_WEB_RUNTIME_DIRECTORY / "package.json").read_bytes())
    return ensure_node_modules(f"{_ORT_PACKAGE}@{package_json['dependencies'][_ORT_PACKAGE]}")


def build_page_routes(artifact: Path) -> Routes:
    """Return the routes of the page, the browser runtime, onnxruntime-web and `artifact`."""
    target = read_manifest(artifact).target
    if target not in _BROWSER_TARGETS:
        raise InputError(
            f"{artifact} has target {target!r}, which the browser runtime does not support: "
            "export with --target web"
        )
    ort_directory = ensure_onnxruntime_web() / _ORT_PACKAGE / "dist"
    return {
        "/": _WEB_RUNTIME_DIRECTORY / "index.html",
        **{f"/{path.name}": path for path in _WEB_RUNTIME_DIRECTORY.glob("*.js")},
        **{f"/{_ORT_PACKAGE}/{name}": ort_directory / name for name in _ORT_FILES},
        **{
            f"/artifact/{name}": artifact / name
            for name in ARTIFACT_FORMAT.get_owned_files(artifact)
        },
    }


@contextmanager
def serve_files(routes: Routes, port: int = 0) -> Iterator[str]:
    """Serve `routes`, and no other file, from a background thread. Yield the base URL."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # Against DNS rebinding: another site could resolve to loopback and read the model.
            hostname = self.headers.get("Host", "").partition(":")[0]
            if hostname not in _ALLOWED_HOSTNAMES:
                self.send_error(HTTPStatus.FORBIDDEN)
                return
            path = routes.get(unquote(urlsplit(self.path).path))
            if path is None or not path.is_file():
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            self._send_file(path)

        def _send_file(self, path: Path) -> None:
            self.send_response(HTTPStatus.OK)
            content_type = _CONTENT_TYPES.get(path.suffix, "application/octet-stream")
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(path.stat().st_size))
            for name, value in _RESPONSE_HEADERS.items():
                self.send_header(name, value)
            self.end_headers()
            with path.open("rb") as file, suppress(ConnectionError):
                shutil.copyfileobj(file, self.wfile)

        def log_message(self, *_: object) -> None:
            """Disable the access log."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), RequestHandler)
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}") from error
    with server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
