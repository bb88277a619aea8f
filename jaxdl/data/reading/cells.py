"""What the readers of categories, numbers and dates share."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# These mean "no value" where a number or a date is expected. As categories they are values.
NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")


class BadCellError(Exception):
    """`problem` ends the sentence "Column c holds v in row r, ..."."""

    def __init__(self, position: int, problem: str) -> None:
        self.position, self.problem = position, problem


def plain(column: pa.ChunkedArray) -> pa.Array:
    """One array, in which every kind of text is `large_string`."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        parts = [plain(pa.chunked_array([p.dictionary])).take(p.indices) for p in column.chunks]
        return pa.concat_arrays(parts)
    if kind == pa.uuid():
        return pa.array([value and str(value) for value in column.to_pylist()], pa.large_string())
    if isinstance(kind, pa.BaseExtensionType):
        return plain(pa.chunked_array([part.storage for part in column.chunks], kind.storage_type))
    if kind in (pa.string(), pa.string_view(), pa.null()):
        column = column.cast(pa.large_string())
    return column.combine_chunks()


def is_text(cells: pa.Array) -> bool:
    return pa.types.is_large_string(cells.type)


def is_number(cells: pa.Array) -> bool:
    kind = cells.type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_list(cells: pa.Array) -> bool:
    return isinstance(cells, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def among(text: pa.Array, words: tuple[str, ...]) -> pa.Array:
    return pc.is_in(text, pa.array(words, text.type))


def without_blanks(text: pa.Array, missing: tuple[str, ...]) -> pa.Array:
    """Trimmed text, with null wherever it says that there is no value."""
    text = pc.utf8_trim_whitespace(text)
    blank = among(pc.ascii_lower(text), NO_VALUE)
    return pc.if_else(pc.or_(blank, among(text, missing)) if missing else blank, None, text)


def cast_if_clean(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Arrow's own fast parse, if every cell is empty or spelled as it expects."""
    empty = pc.equal(pc.binary_length(text), 0)
    text = pc.if_else(empty, None, text) if empty.true_count else text
    try:
        text[:256].cast(kind)  # failing on every cell would be slow
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def flags(condition: pa.Array) -> np.ndarray:
    """As NumPy booleans; null is False."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def refuse_where(bad: np.ndarray, problem: str) -> None:
    if bad.any():
        raise BadCellError(int(bad.argmax()), problem)


def wrong_type(cells: pa.Array, problem: str) -> BadCellError:
    first = int(flags(cells.is_valid()).argmax())
    return BadCellError(first, f"which is of type {cells.type}, {problem}")
