"""What a model is given to predict from: a request, a table, or arrays that are encoded already."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdl._util.text import listing
from jaxdl._util.warning import warn
from jaxdl.data.spelling import MissingColumnsError, Record, cells_of, fold, keys_for
from jaxdl.data.tables import TableLike, are_rows, is_instance, is_one_value, is_table
from jaxdl.data.vectorizing.encoder import Row, UnusualCellError
from jaxdl.data.vectorizing.groups import Learnt
from jaxdl.data.vectorizing.numeric import PassThrough
from jaxdl.data.vectorizing.schema import Arrays, Schema
from jaxdl.data.vectorizing.unseen import UnseenCounter

_FEW_ROWS = 64  # up to here, Python is faster than the fixed cost of Arrow


class Requests:
    """For one fitted Vectorizer. It keeps what would be the same for every request."""

    def __init__(self, schema: Schema, learnt: Learnt) -> None:
        self._schema, self._learnt = schema.inputs_only(), learnt
        self._columns = tuple(self._schema.columns)
        # By a column's name without case and spaces, the axes of one cell: 1 for a list, else 0.
        self._ranks = dict.fromkeys(map(fold, self._columns), 0)
        self._ranks |= {
            fold(e.column): 1 for e in self._schema.encoders if e.takes_lists(learnt[e])
        }
        self._splits = {fold(e.column) for e in self._schema.encoders if getattr(e, "sep", None)}

    def table_in(self, given: Any, input_names: Sequence[str]) -> TableLike | None:
        """`given` as a table, or None if it is to reach the network, of those inputs, as it is."""
        if isinstance(given, list) and not given:
            return {column: [] for column in self._columns}
        if type(given) in (list, tuple) and given and (first := _named(given[0])) is not None:
            rows: list[Any] = list(map(_named, given))  # `cells_of` reports any that is no row
            return rows if self._is_row(first) else None
        if are_rows(given):
            return given if self._is_row(given[0]) else None
        if (row := _named(given)) is not None:
            return [row] if self._is_row(row) else None
        if isinstance(given, Mapping):
            return [given] if self._is_row(given) else self._columns_in(given, input_names)
        if is_table(given):
            return given
        if isinstance(given, np.ndarray) and given.dtype.names:
            return {name: given[name] for name in given.dtype.names}
        if is_instance(given, "pandas", "Series") or is_instance(given, "polars", "Series"):
            if fold(given.name) in self._ranks:
                return self._columns_in({given.name: given}, input_names)
            is_row = hasattr(given, "iloc") and set(self._columns) <= set(given.index)
            return [given.to_dict()] if is_row else None
        return None

    def _is_row(self, given: Record) -> bool:
        cells = ((self._ranks.get(fold(key)), cell) for key, cell in given.items())
        return any(
            is_one_value(cell) or (rank and _rank(cell) == 1 and not _is_text_of_lists(cell))
            for rank, cell in cells
            if rank is not None
        )

    def _columns_in(self, given: Record, input_names: Sequence[str]) -> Record | None:
        columns = {key: cells for key, cells in given.items() if fold(key) in self._ranks}
        most = {key: 1 + (self._ranks[fold(key)] or fold(key) in self._splits) for key in columns}
        if any(_rank(cells) > most[key] for key, cells in columns.items()):
            return None
        if set(given) not in (set(self._schema.inputs), set(input_names)):
            if not columns and len(given) == 1 and _rank(*given.values()) == 1:
                _warn(given, f"neither a column ({listing(self._columns)}) nor an input")
            is_row = any(map(is_one_value, given.values()))  # whose error then names the columns
            return given if columns or is_row else None
        if set(map(fold, columns)) != set(self._ranks):
            return None
        if not all(map(_holds_numbers, columns.values())):
            return given
        if any(g.encoders != (PassThrough(n),) or g.window for n, g in self._schema.inputs.items()):
            _warn(given, "both the Vectorizer's columns and the network's inputs")
        return None

    def encode(self, table: TableLike) -> tuple[Arrays, Arrays] | None:
        """The inputs and masks of a few plain rows. None for others, which `transform` takes."""
        if self._schema.windows or not (rows := self._rows(table)):
            return None
        seen, groups = UnseenCounter(), self._schema.inputs.items()
        try:
            arrays = {name: group.encode_rows(self._learnt, rows, seen) for name, group in groups}
        except UnusualCellError:
            return None
        seen.warn(self._learnt)
        return self._schema.finished(arrays, {})

    def _rows(self, table: Any) -> list[Row]:
        cells: Iterable[Sequence[object]] = ()
        if are_rows(table) and len(table) <= _FEW_ROWS:
            cells = cells_of(table, self._columns)
        elif isinstance(table, Mapping):
            with contextlib.suppress(MissingColumnsError):
                columns = [table[key] for key in keys_for(self._columns, tuple(table))]
                are_plain = all(type(column) in (list, tuple, np.ndarray) for column in columns)
                lengths = set(map(len, columns)) if are_plain else set()
                if len(lengths) == 1 and max(lengths) <= _FEW_ROWS:
                    cells = zip(*columns, strict=True)
        return [dict(zip(self._columns, row, strict=True)) for row in cells]


def _named(row: object) -> Mapping[str, object] | None:
    """A named tuple, or a Row of Spark's, as a dict."""
    if not isinstance(row, tuple):
        return None
    names = getattr(row, "__fields__", None) or getattr(row, "_fields", None)
    return dict(zip(names, row, strict=True)) if names else None


def _rank(cells: Any) -> int:
    """Of a list, by its first cell that has a value."""
    if isinstance(cells, list | tuple) or getattr(cells, "dtype", None) == np.dtype(object):
        return 1 + _rank(next((cell for cell in cells if cell is not None), 0))
    if hasattr(cells, "shape"):
        return len(cells.shape)
    return 0 if is_one_value(cells) else 1


def _is_text_of_lists(cells: Any) -> bool:
    first = next(iter(cells), None)
    return isinstance(first, str) and first.startswith("[")


def _holds_numbers(cells: object) -> bool:
    if isinstance(cells, list | tuple) and _rank(cells) > 1:
        return False  # lists of lists are cells; encoded ones would be an array
    return np.asarray(cells).dtype.kind not in "OSUTMm"


def _warn(given: Mapping[str, object], what: str) -> None:
    warn(
        f"{listing(map(repr, given))} names {what}. The values are taken as encoded already, and "
        "bypass the Vectorizer. For raw columns pass jaxdl.data.Table(columns); for encoded "
        "arrays, jaxdl.data.MultiDataSet(arrays)."
    )
