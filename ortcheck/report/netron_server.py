"""Serves Netron's page on the loopback address, with a policy that lets it reach nothing else.

Netron's own server would let the page look up the user's location and send analytics.
"""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any

_POLICY = "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; form-action 'none'; base-uri 'none'"
_DATA = "/data/"


class _Handler(SimpleHTTPRequestHandler):
    """Serves the files of the package netron, and the model's folder under `/data/`."""

    def __init__(self, model: Path, *arguments: Any) -> None:
        self._model = model
        super().__init__(*arguments, directory=str(files("netron")))

    def do_GET(self) -> None:
        if self.path == "/":
            self.send_response(HTTPStatus.FOUND)
            self.send_header("Location", f"/index.html?url={_DATA}{self._model.name}")
            self.send_header("Set-Cookie", "consent=1")  # there are no analytics to ask about
            self.end_headers()
            return
        if self.path.startswith(_DATA):
            self.directory, self.path = str(self._model.parent), self.path.removeprefix(_DATA)
        super().do_GET()

    def end_headers(self) -> None:
        self.send_header("Content-Security-Policy", _POLICY)
        super().end_headers()

    def log_message(self, *_: Any) -> None:
        """Keep the requests off the terminal."""


@contextlib.contextmanager
def serving(model: Path) -> Iterator[str]:
    """Serve a model for the length of the block, and yield the page's address. Its whole folder can be read."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, model)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
