"""Wording shared by tables and error messages."""

import difflib
import io
from collections.abc import Iterable

from rich.console import Console, RenderableType


def render(*parts: RenderableType) -> str:
    """Tables and lines as plain text. Markup is off, so users' names stay as they are."""
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=10_000,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
    )
    for part in parts:
        console.print(part)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names joined by commas, cut short after `limit`."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more if texts else "none"


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest known name; empty if none is."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.55)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
