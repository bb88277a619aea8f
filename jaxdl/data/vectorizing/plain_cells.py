"""Python's values as categories, numbers and times, where they need no cleaning.

A call into Arrow costs more than a whole request may. For every cell that these do not refuse,
they give what `jaxdl.data.reading` does.
"""

import contextlib
import datetime as dt
import math
import re
import zoneinfo

import numpy as np

from jaxdl.data import spelling
from jaxdl.data.vectorizing.encoder import UnusualCellError

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_LIKE_A_FLOAT = re.compile(r"-?[0-9]+[.,eE][-+.0-9eE]+")
_FLAGS = {
    word: value
    for pair in (*zip(spelling.YES, spelling.NO, strict=True), *spelling.FLAG_LETTERS)
    for word, value in zip(pair, (1.0, 0.0), strict=True)
}
LARGEST = float(np.finfo(np.float32).max)


def category(cell: object, fold: bool | None = None) -> str:
    if type(cell) is str and cell.isprintable() and not _LIKE_A_FLOAT.fullmatch(cell.strip()):
        text = spelling.category(cell)
    elif isinstance(cell, int | np.integer | np.bool_) and not isinstance(cell, np.timedelta64):
        return str(cell).lower()
    elif cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    elif isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return str(int(cell))
    else:
        raise UnusualCellError
    return spelling.folded(text) if fold else text


def number(cell: object) -> float:
    """NaN where there is no value."""
    if isinstance(cell, str):
        cell = float(cell) if _NUMBER.fullmatch(cell) else _FLAGS.get(cell.lower(), cell)
    if cell is None or (isinstance(cell, str) and not cell):
        return math.nan
    is_number = isinstance(cell, int | float | np.int64 | np.int32 | np.float32 | np.bool_)
    if not is_number or abs(cell) > LARGEST:  # type: ignore[arg-type]
        raise UnusualCellError
    return float(cell)  # type: ignore[arg-type]


def time(cell: object, date_format: str | None, zone: str | None) -> dt.date:
    from jaxdl.data.reading import dates

    if isinstance(cell, str) and cell == cell.strip():
        cell = dates.parse(cell, date_format) or dates.parse(cell, None)
    elif type(cell) is int and date_format:
        cell = dates.parse(str(cell), date_format)
    if isinstance(cell, dt.date) and cell == cell:  # NaT is not equal to itself
        if not isinstance(cell, dt.datetime) or cell.tzinfo is None:
            return cell
        with contextlib.suppress(OverflowError):
            if zone is not None:
                return cell.astimezone(zoneinfo.ZoneInfo(zone))
    raise UnusualCellError
