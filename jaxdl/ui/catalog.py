"""Finds the runs under some folders, and names them."""

import os
import re
from collections.abc import Sequence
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
    folders = {file.parent for root in roots for file in root.rglob(FILE_NAME)}
    if not set_aside:
        folders = {f for f in folders if f in roots or not re.fullmatch(rf"{SET_ASIDE}\d+", f.name)}
    return {folder.relative_to(base).as_posix(): folder for folder in sorted(folders)}
