"""Cells as categories: text that is the same whatever type the value arrived in."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data import spelling
from jaxdl.data.reading import cells as common
from jaxdl.data.tables import Table

_SAMPLE = 2_048
# ASCII cells that `spelling.category` may change or `_ROUNDED` refuse. Only these need slow Python.
_UNUSUAL = r"^((?i:true|false)|-?[0-9]+([.,][0-9]+([eE]\+?[0-9]+)?|[eE]\+[0-9]+))$"
_ROUNDED = re.compile(r"-?[0-9](\.[0-9]+[eE]\+?|[eE]\+)[0-9]+|-?[1-9][0-9]{15,}\.0")
_LOST_DIGITS = (
    "an id that has been through a float and may have lost digits. Keep the column as text or as "
    "integers from the start (in pandas: dtype='string' or 'Int64')."
)


def read(cells: pa.Array, table: Table, fold: bool = False) -> tuple[pa.Array, np.ndarray]:
    """Some `large_string`s, which may repeat, and each cell's position among them. Null is ""."""
    if pa.types.is_decimal(cells.type):  # with over six places, Arrow spells zero like 0E-10
        cells = pc.replace_substring_regex(cells.cast(pa.large_string()), "^0E.*", "0")
    cells = cells.cast(pa.float32()) if cells.type == pa.float16() else cells
    kind = cells.type
    if common.is_list(cells):
        raise common.wrong_type(cells, "not a category. For lists of categories, use Tags.")
    if not (common.is_text(cells) or common.is_number(cells) or pa.types.is_date(kind)):
        advice = "Use DatePart, or convert" if pa.types.is_timestamp(kind) else "Convert"
        raise common.wrong_type(cells, f"not a category. {advice} the column to text.")
    distinct, codes = _without_repeats(cells)
    try:
        if common.is_text(cells):
            values = _from_text(distinct, table)
        elif pa.types.is_floating(kind):
            values = _from_floats(distinct)
        else:
            values = distinct.cast(pa.large_string()).fill_null("")
    except common.BadCellError as bad:
        raise common.BadCellError(int(np.argmax(codes == bad.position)), bad.problem) from None
    if table.missing:
        marks = tuple(map(spelling.category, table.missing))
        values = pc.if_else(common.among(values, marks), "", values)
    return folded(values) if fold else values, codes


def folded(values: pa.Array) -> pa.Array:
    """As `spelling.folded`, which only the unusual ones go through."""
    text = pc.ascii_rtrim(pc.ascii_lower(values), spelling.STOPS)
    unusual = pc.or_(pc.invert(pc.string_is_ascii(text)), pc.match_substring(text, "  "))
    unusual = pc.or_(unusual, pc.equal(text, ""))
    respelled = map(spelling.folded, values.filter(unusual).to_pylist())
    return pc.replace_with_mask(text, unusual, pa.array(respelled, text.type))


def lookalikes(values: Sequence[str]) -> list[str]:
    """Some values that are the same when folded; none if there are no such."""
    coded = pc.dictionary_encode(folded(pa.array(values, pa.large_string())))
    codes = coded.indices.to_numpy()
    shared = np.bincount(codes)[codes] > 1
    return [values[i] for i in np.flatnonzero(codes == codes[shared.argmax()])] * bool(shared.any())


def _without_repeats(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Where a sample has hardly any, finding them costs more than it saves."""
    if len(cells) > _SAMPLE and len(pc.unique(cells[:_SAMPLE])) > 0.95 * _SAMPLE:
        return cells, np.arange(len(cells))
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def _from_text(distinct: pa.Array, table: Table) -> pa.Array:
    text = pc.utf8_trim_whitespace(distinct).fill_null("")
    unusual = pc.or_(pc.invert(pc.string_is_ascii(text)), pc.match_substring_regex(text, _UNUSUAL))
    positions, respelled = np.flatnonzero(common.flags(unusual)).tolist(), []
    if not positions:
        return text
    for position, value in zip(positions, text.filter(unusual).to_pylist(), strict=True):
        if table.decimal == ",":
            value = re.sub(r"^(-?[0-9]+),([0-9]+([eE]\+[0-9]+)?)$", r"\1.\2", value)
        if _ROUNDED.fullmatch(value) and ("e" in value.lower() or abs(float(value)) >= 2**53):
            raise common.BadCellError(position, _LOST_DIGITS)
        respelled.append(spelling.category(value))
    return pc.replace_with_mask(text, unusual, pa.array(respelled, text.type))


def _from_floats(distinct: pa.Array) -> pa.Array:
    numbers = distinct.to_numpy(zero_copy_only=False)
    # From here on, neighbouring integers share a float.
    common.refuse_where(abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1), _LOST_DIGITS)
    whole = numbers == np.floor(numbers)
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64))
    text = integers.cast(pa.large_string())
    if whole.all():
        return text
    fractions = pc.if_else(whole, None, distinct).cast(pa.large_string())
    return pc.if_else(np.isnan(numbers), "", pc.coalesce(fractions, text))
