"""Cells as numbers."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading import cells as common
from jaxdl.data.tables import Table

# 1.234 is a little over one, or a little over a thousand.
DOUBTFUL = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"

_SPACES = "[ \u00a0\u202f]"
_CONVENTIONS = ((",", None), (".", ","), (",", "."), (",", " "), (".", " "), (".", "'"))


def read(cells: pa.Array, table: Table, *, doubtful: bool = False) -> np.ndarray:
    """float64, with NaN where there is no value. True and yes are 1; false and no are 0."""
    if common.is_text(cells):
        if doubtful:
            common.refuse_where(
                common.flags(pc.match_substring_regex(pc.utf8_trim_whitespace(cells), DOUBTFUL)),
                "which is ambiguous in a file with semicolons. Read it with jaxdl.data.Table(..., "
                "decimal='.'), or with decimal=',', thousands='.' if the point groups thousands.",
            )
        cells = _from_text(cells, table)
    elif pa.types.is_decimal(cells.type):
        cells = cells.cast(pa.string())  # by way of text it is rounded only once
    elif not common.is_number(cells):
        is_date = pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type)
        advice = " Use DatePart." if is_date else ""
        raise common.wrong_type(cells, f"not a number.{advice}")
    values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    # In float32, -999.9 is another number than in float64.
    stored = {pa.float16(): np.float16, pa.float32(): np.float32}.get(cells.type, np.float64)
    for mark in table.missing:
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            values = np.where(values == stored(mark), np.nan, values)
    common.refuse_where(
        abs(values) > np.finfo(np.float32).max,
        "which is not finite in float32. Correct it, or use jaxdl.data.Table(..., missing=).",
    )
    return values


def _from_text(cells: pa.Array, table: Table) -> pa.Array:
    decimal, thousands = table.decimal or ".", table.thousands
    is_plain = decimal == "." and thousands is None
    if is_plain and (parsed := common.cast_if_clean(cells, pa.float64())) is not None:
        return parsed
    text = common.without_blanks(cells, tuple(table.missing))
    if is_plain and (parsed := common.cast_if_clean(text, pa.float64())) is not None:
        return parsed
    lower = pc.ascii_lower(text)
    text = pc.if_else(common.among(lower, ("true", "yes")), "1", text)
    text = pc.if_else(common.among(lower, ("false", "no")), "0", text)
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    bad = common.flags(pc.invert(pc.match_substring_regex(text, _pattern(decimal, thousands))))
    if bad.any():
        position = int(bad.argmax())
        raise common.BadCellError(position, _advice(text[position].as_py()))
    if thousands is not None:
        text = pc.replace_substring_regex(text, _mark(thousands), "")
    return pc.replace_substring(text, decimal, ".").cast(pa.float64())


def _mark(mark: str) -> str:
    return _SPACES if mark == " " else f"[{mark}]"


def _pattern(decimal: str, thousands: str | None) -> str:
    grouped = f"|[1-9][0-9]{{0,2}}({_mark(thousands)}[0-9]{{3}})+" if thousands else ""
    point = _mark(decimal)
    return f"^[+-]?(([0-9]+{grouped})({point}[0-9]*)?|{point}[0-9]+)([eE][+-]?[0-9]+)?$"


def _advice(text: str) -> str:
    fitting = [marks for marks in _CONVENTIONS if re.search(_pattern(*marks), text)]
    options = [
        f"decimal={decimal!r}" + (f", thousands={thousands!r}" if thousands else "")
        for decimal, thousands in fitting
        if not (thousands and (decimal, None) in fitting)
    ]
    if options:
        calls = " or ".join(f"jaxdl.data.Table(..., {option})" for option in options)
        return f"which has a decimal or thousands mark that was not expected. Read it with {calls}."
    if re.search(r"\d", text) and not text.startswith("#"):  # as in #DIV/0!
        return (
            "which is not a plain number. Write it like -1234.5: digits 0 to 9, the sign in front, "
            "and no unit, word or brackets."
        )
    return (
        "which is not a number. If it means that there is no value, read the table with "
        f"jaxdl.data.Table(..., missing=[{text[:40]!r}])."
    )
