"""Cells as numbers."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading import cells as common
from jaxdl.data.spelling import FLAG_LETTERS, NO, YES
from jaxdl.data.tables import Table

# 1.234 is a little over one, or a little over a thousand.
DOUBTFUL = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
LIKE_A_DATE = r"^[0-9]{1,4}[-/.]([0-9]{1,2}|[A-Za-z]{3})[-/.][0-9]{2,4}\b"

_SYMBOLS = re.compile(r"[-+]?\s*([^-+\d\s.,()]{1,4})?\s*[-+]?[\d.,' ]*\d\s*([^-+\d\s.,()]{1,4})?")
_MAGNITUDES = ("k", "K", "M", "B", "bn", "mn")  # dropping these would change the number
_SPACES = "[ \u00a0\u202f]"
_CONVENTIONS = ((",", None), (".", ","), (",", "."), (",", " "), (".", " "), (".", "'"))


def read(cells: pa.Array, table: Table, *, doubtful: bool = False) -> np.ndarray:
    """float64, with NaN where there is no value. True, yes, T and Y are 1, and the like."""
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
        if common.is_list(cells):
            advice = " Use Tags for lists of categories, and the column's bare name for vectors."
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
    text = pc.replace_substring(_flags_as_digits(text), "\N{MINUS SIGN}", "-")
    percent = pc.ends_with(text, "%")
    for symbol in sorted(table.symbols, key=len, reverse=True):
        own = re.escape(symbol)
        text = pc.replace_substring_regex(text, f"^([+-]?){own}{_SPACES}*|{_SPACES}*{own}$", r"\1")
    bad = common.flags(pc.invert(pc.match_substring_regex(text, _pattern(decimal, thousands))))
    if bad.any():
        position = int(bad.argmax())
        only_words = not common.flags(pc.match_substring_regex(cells, r"\d")).any()
        raise common.BadCellError(position, _advice(text[position].as_py(), only_words, table))
    if thousands is not None:
        text = pc.replace_substring_regex(text, _mark(thousands), "")
    found = pc.replace_substring(text, decimal, ".").cast(pa.float64())
    return pc.if_else(percent, pc.divide(found, 100), found) if table.symbols else found


def _flags_as_digits(text: pa.Array) -> pa.Array:
    """A lone letter is a flag only among flags: in 0.3, T, 1.2 it is a trace of rain."""
    lower, yes, no = pc.ascii_lower(text), YES, NO
    for true, false in FLAG_LETTERS:
        flags = common.among(lower, (*YES, *NO, true, false, "1", "0"))
        if flags.true_count + lower.null_count == len(lower):
            yes, no = (*YES, true), (*NO, false)
            break
    return pc.if_else(common.among(lower, yes), "1", pc.if_else(common.among(lower, no), "0", text))


def _mark(mark: str) -> str:
    return _SPACES if mark == " " else f"[{mark}]"


def _pattern(decimal: str, thousands: str | None) -> str:
    grouped = f"|[1-9][0-9]{{0,2}}({_mark(thousands)}[0-9]{{3}})+" if thousands else ""
    point = _mark(decimal)
    return f"^[+-]?(([0-9]+{grouped})({point}[0-9]*)?|{point}[0-9]+)([eE][+-]?[0-9]+)?$"


def _advice(text: str, only_words: bool, table: Table) -> str:
    fitting = [marks for marks in _CONVENTIONS if re.search(_pattern(*marks), text)]
    options = [
        f"decimal={decimal!r}" + (f", thousands={thousands!r}" if thousands else "")
        for decimal, thousands in fitting
        if not (thousands and (decimal, None) in fitting)
    ]
    if options:
        calls = " or ".join(f"jaxdl.data.Table(..., {option})" for option in options)
        return f"which has a decimal or thousands mark that was not expected. Read it with {calls}."
    around = _SYMBOLS.fullmatch(text)
    if around and around[2] not in _MAGNITUDES and (symbols := list(filter(None, around.groups()))):
        percent = " and takes 12% as 0.12" * ("%" in symbols)
        other = " If the column holds categories, use OneHot." * any(map(str.isalpha, symbols))
        return (
            "which is not a plain number. Read it with jaxdl.data.Table(..., "
            f"symbols={[*table.symbols, *symbols]}), which drops these{percent}.{other}"
        )
    if re.match(LIKE_A_DATE, text):
        return "which is not a number. For a date, use DatePart."
    if re.search(r"\d", text) and not text.startswith("#"):  # as in #DIV/0!
        return (
            "which is not a plain number. Write it like -1234.5: digits 0 to 9, the sign in front, "
            "and no word or brackets. If the column holds categories, use OneHot."
        )
    if only_words and text[0].isalpha():
        return "which is not a number. For a column of categories use OneHot, or Index for many."
    return (
        "which is not a number. If it means that there is no value, read the table with "
        f"jaxdl.data.Table(..., missing=[{text[:40]!r}])."
    )
