"""The dashboard as one HTML page, which either asks a server for its data or holds it."""

import base64
import functools
import hashlib
import importlib.resources
from collections.abc import Mapping
from pathlib import Path

from jaxdl._util.extras import require
from jaxdl.stats.layout import layers_of
from jaxdl.ui import outline, views
from jaxdl.ui.columns import View, to_json
from jaxdl.ui.comparison import comparison

_SCRIPTS = ("elements", "address", "charts", "blocks", "graph", "model", "pages", "compare", "app")
_MARKS = (b"<title>jaxdl</title>", b'<script type="application/json" id="stored">')

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>jaxdl</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<header></header>
<main></main>
<script type="application/json" id="stored">{stored}</script>
<script>{script}</script>
{plotly}
</body>
</html>
"""


@functools.cache
def plotly_bundle() -> str:
    # The hint has Chromium compile it once as it arrives, and not piecemeal on the page's thread.
    return "//# allFunctionsCalledOnLoad\n" + require("plotly.offline", "ui").get_plotlyjs()


def live_page() -> str:
    """Plotly comes apart from the page, so that the server reads the run while it is compiled."""
    return _page(None, '<script async src="plotly.js"></script>', "'self'")


def report_data(runs: Mapping[str, Path]) -> View:
    """All that the server would give. A run that cannot be read has an "error", and no view."""
    outlines, run_views, layers = [], {}, {}
    for name, folder in runs.items():
        try:
            snapshot = views.Snapshot.of(folder)
        except outline.UNREADABLE as error:
            outlines.append(outline.unreadable(name, folder, error))
            continue
        outlines.append(outline.outline(name, folder))
        run_views[name] = views.run_view(snapshot)
        layers[name] = [views.layer_view(snapshot, layer) for layer in layers_of(snapshot.run)]
    return {
        "runs": list(map(outline.entry, outlines)),
        "comparison": comparison(outlines),
        "views": [run_views.get(name) for name in runs],
        "layers": [layers.get(name) for name in runs],
    }


def report_page(stored: View) -> str:
    """A page that needs no server and no network."""
    return _page(stored, f"<script>{plotly_bundle()}</script>", _digest(plotly_bundle()))


def is_page(file: Path) -> bool:
    """Whether `report_page` made it, in this release or an earlier one."""
    html = file.read_bytes()
    return all(mark in html for mark in _MARKS)


def _page(stored: View | None, plotly: str, plotly_source: str) -> str:
    static = importlib.resources.files("jaxdl.ui") / "static"
    sources = ((static / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    script = "\n".join(['"use strict";', *sources])
    # No script runs but these two, and nothing is fetched from elsewhere, whatever a run holds.
    policy = (
        f"default-src 'none'; script-src {plotly_source} {_digest(script)}; "
        "style-src 'unsafe-inline'; img-src data: blob:; connect-src 'self'"
    )
    return _PAGE.format(
        policy=policy,
        style=(static / "style.css").read_text("utf-8"),
        stored=to_json(stored),
        plotly=plotly,
        script=script,
    )


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
