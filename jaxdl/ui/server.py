"""Serves the dashboard to this machine alone. No request changes anything."""

import contextlib
import functools
import http.server
import urllib.parse
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from jaxdl.stats.layout import layers_of
from jaxdl.ui import outline, page, views
from jaxdl.ui.catalog import find_runs
from jaxdl.ui.columns import View, to_json
from jaxdl.ui.comparison import comparison

ADDRESS = "127.0.0.1"


class Dashboard(http.server.ThreadingHTTPServer):
    """Shows the runs under `places`, those that appear later too. Port 0 takes a free one."""

    def __init__(self, places: Sequence[Path], port: int) -> None:
        self.files = {
            "/": ("text/html", page.live_page().encode()),
            "/plotly.js": ("text/javascript", page.plotly_bundle().encode()),
        }
        self._places = places
        self._snapshot = functools.lru_cache(16)(lambda folder, _: views.Snapshot.of(folder))
        self._outlines: dict[str, View] = {}
        super().__init__((ADDRESS, port), _Handler)

    @property
    def url(self) -> str:
        return f"http://{ADDRESS}:{self.server_port}/"

    def view(self, path: str, query: dict[str, str]) -> View | list[View]:
        """Raises a KeyError for what does not exist. Runs are looked up by name, never by path."""
        runs = find_runs(self._places)
        if path == "/api/runs":
            return [outline.entry(self._outline(*run)) for run in runs.items()]
        if path == "/api/comparison":
            return comparison([self._outline(*run) for run in runs.items()])
        if path not in ("/api/run", "/api/layer"):
            raise KeyError(path)
        folder = runs[query["run"]]
        snapshot = self._snapshot(folder, outline.revision_of(folder))
        if path == "/api/run":
            return views.run_view(snapshot)
        layers = {layer.name: layer for layer in layers_of(snapshot.run)}
        return views.layer_view(snapshot, layers[query["layer"]])

    def _outline(self, name: str, folder: Path) -> View:
        """An open page asks every second, so a run is read again only if it has changed."""
        known = self._outlines.get(name)
        if known is None or known["revision"] != outline.revision_of(folder):
            known = self._outlines[name] = outline.outline(name, folder)
        return known


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Dashboard

    def do_GET(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        # A web page can point its own name at 127.0.0.1; its requests then carry that name.
        if self.headers.get("Host", "").partition(":")[0] not in (ADDRESS, "localhost"):
            self._refuse(HTTPStatus.FORBIDDEN, f"Open the dashboard as {self.server.url}")
        elif url.path in self.server.files:
            self._send(HTTPStatus.OK, *self.server.files[url.path])
        else:
            self._send_view(url.path, dict(urllib.parse.parse_qsl(url.query)))

    def _send_view(self, path: str, query: dict[str, str]) -> None:
        try:
            view = self.server.view(path, query)
        except KeyError as error:
            self._refuse(HTTPStatus.NOT_FOUND, f"There is no {error}.")
        except outline.UNREADABLE as error:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        else:
            self._send(HTTPStatus.OK, "application/json", to_json(view).encode())

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "text/plain", message.encode())

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            self.send_header("Content-Type", f"{content_type}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header(
                "Cache-Control", "max-age=3600" if "script" in content_type else "no-store"
            )
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """An open page asks every second, which would fill the terminal."""
