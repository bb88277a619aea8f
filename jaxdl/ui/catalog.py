"""Finds the runs under some folders, and names them."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxdl.stats.storage import FILE_NAME


def find_runs(places: Sequence[Path]) -> dict[str, Path]:
    """Each run's folder by name. A place is a run, its file, or a folder with runs within."""
    roots = [Path(os.path.abspath(p.parent if p.name == FILE_NAME else p)) for p in places]
    # Names are relative, so that a report that is passed on does not show where it was made.
    base = Path(os.path.commonpath(roots))
    if (base / FILE_NAME).exists():
        base = base.parent
    folders = {file.parent for root in roots for file in root.rglob(FILE_NAME)}
    return {folder.relative_to(base).as_posix(): folder for folder in sorted(folders)}
