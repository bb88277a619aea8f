"""Cells that hold several values: tags and vectors."""

import ast
import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdl.data.reading import categories, numbers
from jaxdl.data.reading import cells as common
from jaxdl.data.tables import Table

_SPARK_VECTOR = {"type", "size", "indices", "values"}
LONGEST_VECTOR = 100_000


def holds_lists(cells: pa.Array, table: Table) -> bool:
    """CSV files have lists as [1, 2]."""
    if common.is_text(cells) and pc.starts_with(cells, "[").true_count:
        opens = pc.starts_with(common.without_blanks(cells, tuple(table.missing)), "[")
        return opens.true_count > opens.false_count
    return common.is_list(cells) or is_spark_vector(cells)


def is_spark_vector(cells: pa.Array) -> bool:
    return pa.types.is_struct(cells.type) and {f.name for f in cells.type} == _SPARK_VECTOR


def tags(
    cells: pa.Array, table: Table, sep: str | None, fold: bool
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """As `categories.read` for all tags in a row, and the row of each. Blank ones are dropped."""
    if common.is_text(cells) and sep is not None:
        cells = pc.split_pattern(cells, sep)
    items, rows = _items(cells, table, "If its text holds several tags, give Tags a sep=.")
    try:
        values, codes = categories.read(items, table, fold)
    except common.BadCellError as bad:
        raise common.BadCellError(int(rows[bad.position]), bad.problem) from None
    filled = common.flags(pc.not_equal(values, ""))[codes]
    return values, codes[filled], rows[filled]


def vectors(cells: pa.Array, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """(rows, size) in float64, with NaN where there is no value; and which rows have a vector."""
    is_sparse = is_spark_vector(cells)
    parts = (
        {f.name: a for f, a in zip(cells.type, cells.flatten(), strict=True)} if is_sparse else {}
    )
    items, rows = _items(parts.get("values", cells), table, "Write a vector like [0.5, 2].")
    sizes = np.bincount(rows, minlength=len(cells))
    places = np.arange(len(rows)) - (sizes.cumsum() - sizes)[rows]
    if is_sparse:
        sparse = common.flags(pc.equal(parts["type"], 0))
        sizes = np.where(sparse, parts["size"].fill_null(0).to_numpy(), sizes)
        places[sparse[rows]] = parts["indices"].filter(sparse).flatten().to_numpy()
    present = sizes > 0
    size = sizes[present.argmax()] if len(sizes) else 0
    common.refuse_where(
        present & (sizes != size),
        f"whose length is not the {size} of the vectors before it. For lists of any length, use "
        "Tags.",
    )
    common.refuse_where(sizes > LONGEST_VECTOR, f"which has more than {LONGEST_VECTOR:,} entries.")
    found = np.zeros((len(cells), size))
    try:
        found[rows, places] = numbers.read(items, table)
    except common.BadCellError as bad:
        problem = (
            f"whose entry {items[bad.position]} is no number. Use Tags for lists of categories."
        )
        raise common.BadCellError(int(rows[bad.position]), problem) from None
    found[~present] = np.nan
    return found, present


def _items(cells: pa.Array, table: Table, advice: str) -> tuple[pa.Array, np.ndarray]:
    if common.is_text(cells):
        texts = common.without_blanks(cells, tuple(table.missing)).to_pylist()
        lists = [_literal(text, row, advice) for row, text in enumerate(texts)]
        cells = pa.array(lists, pa.large_list(pa.large_string()))
    if not common.is_list(cells):
        if cells.null_count < len(cells):
            raise common.wrong_type(cells, "not a list.")
        cells = pa.nulls(len(cells), pa.list_(pa.null()))
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    return common.plain(pa.chunked_array([cells.flatten()])), np.repeat(
        np.arange(len(cells)), lengths
    )


def _literal(text: str | None, row: int, advice: str) -> list[str | None] | None:
    """A list as Python or JSON writes it."""
    if text is None:
        return None
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(found := ast.literal_eval(text), list | set) or (
            isinstance(found, tuple) and text.startswith("(")
        ):
            return [None if item is None else str(item) for item in found]
    raise common.BadCellError(row, f"which is not a list. {advice}")
