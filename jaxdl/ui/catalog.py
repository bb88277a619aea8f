"""Finds the runs under some folders, and names them."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxdl.stats.storage import FILE_NAME, SET_ASIDE


def find_runs(places: Sequence[Path], *, set_aside: bool = True) -> dict[str, Path]:
    """Each run's folder by name. A place is a run, its file, or a folder with runs within.

    `set_aside=False` leaves out the runs that a later one replaced, unless they are among `places`.
    """
    roots = [Path(os.path.abspath(p.parent if p.name == FILE_NAME else p)) for p in places]
    # Names are relative, so that a report that is passed on does not show where it was made.
    base = Path(os.path.commonpath(roots))
    if (base / FILE_NAME).exists():
        base = base.parent
    folders = {folder for root in roots for folder in _runs_under(root)}
    if not set_aside:
        folders = {f for f in folders if f in roots or not re.fullmatch(rf"{SET_ASIDE}\d+", f.name)}
    return {folder.relative_to(base).as_posix(): folder for folder in sorted(folders)}


def _runs_under(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        if FILE_NAME in files:
            yield Path(parent)
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders)):
            yield from _runs_behind(link)


def _runs_behind(link: Path) -> Iterator[Path]:
    """A run, or a folder of runs. It looks no deeper, since a link may lead to a data set."""
    with contextlib.suppress(OSError):
        if not link.parent.resolve().is_relative_to(link.resolve()):  # or all would be listed twice
            yield from (f for f in (link, *link.iterdir()) if os.path.isfile(f / FILE_NAME))
