"""The King James Bible (public domain), from Debian's packages bible-kjv and bible-kjv-text."""

import re
import shutil
import subprocess
from collections.abc import Sequence

import numpy as np

import jaxdl


def verses(passage: str = "Gen1:1-Rev22:21") -> list[str]:
    if not shutil.which("bible"):
        raise SystemExit("The text is missing. Run: apt-get install bible-kjv bible-kjv-text")
    printed = subprocess.run(["bible", "-f", passage], capture_output=True, text=True, check=True)
    return re.findall(r"^\S+ (.*)", printed.stdout, re.M)


def rows(ids: Sequence[int], length: int) -> jaxdl.MultiDataSet:
    """Rows of `length` ids, each labelled with the ids that follow."""
    cut = np.array(ids[: len(ids) - len(ids) % (length + 1)], np.int32).reshape(-1, length + 1)
    return jaxdl.MultiDataSet(cut[:, :-1], cut[:, 1:])
