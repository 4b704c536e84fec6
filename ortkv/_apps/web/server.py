"""Serves a fixed list of files to this machine only."""

import errno
import shutil
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from ortkv._errors import Error

_HERE = Path(__file__).parent
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".wasm": "application/wasm",
}
_HEADERS = {
    "Cache-Control": "no-cache",
    # WebAssembly gets threads only on a page that is isolated from other origins.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
}


class Server(ThreadingHTTPServer):
    """The page, the runner, and the files in each of `folders` under its key. Port 0 is any."""

    def __init__(self, port: int, folders: Mapping[str, Path]) -> None:
        folders = {"page": _HERE / "page", "runner": _HERE / "runner", **folders}
        self.files = {"/": _HERE / "page" / "index.html"}
        for prefix, folder in folders.items():
            self.files |= {f"/{prefix}/{f.name}": f for f in folder.iterdir() if f.is_file()}
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            raise Error(f"Cannot use port {port}: {error.strerror}. Pass another --port.") from None
        self.url = f"http://127.0.0.1:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        # Another site could point its own name at this machine, and then read what is served.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            return self.send_error(HTTPStatus.FORBIDDEN)
        if (path := self.server.files.get(unquote(self.path.partition("?")[0]))) is None:
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _TYPES.get(path.suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(path.stat().st_size))
        for header in _HEADERS.items():
            self.send_header(*header)
        with path.open("rb") as file, suppress(ConnectionError):
            self.end_headers()
            shutil.copyfileobj(file, self.wfile)
        return None

    def log_message(self, *_: object) -> None:
        """Requests are not worth a line each."""
