"""The one spelling of a category, and the matching of column names."""

import functools
import re
import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jaxdl._util.text import did_you_mean, listing

Record: TypeAlias = Mapping[Any, object]  # cells or columns, by names that need not be text

YES: tuple[str, ...] = ("true", "yes")
NO: tuple[str, ...] = ("false", "no")
FLAG_LETTERS = (("y", "n"), ("t", "f"))
STOPS = " .,;:!"  # at the end of a category, these are slips of the pen
_WHOLE_WITH_POINT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")


class MissingColumnsError(ValueError):
    """A table lacks `columns`."""

    columns: tuple[str, ...] = ()


def category(value: object) -> str:
    """The text that stands for a value: 7, 7.0 and " 7" are "7", while "007" stays as it is."""
    text = unicodedata.normalize("NFC", str(value)).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    whole = _WHOLE_WITH_POINT.fullmatch(text)
    return whole[1] if whole else text


def folded(text: str) -> str:
    """A category without its case, width, doubled spaces or final stop. "C++" is not "C"."""
    text = re.sub("  +", " ", unicodedata.normalize("NFKC", text).casefold())
    return text.rstrip(STOPS) or text


@functools.lru_cache(maxsize=1 << 12, typed=True)
def fold(name: object) -> str:
    """A column's name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\ufeff-]+", "", unicodedata.normalize("NFC", str(name))).casefold()


def find_columns(
    wanted: Sequence[str], names: Sequence[object], owner: str, advice: str = ""
) -> list[int]:
    """The position among `names` of each wanted column. An exact match beats a folded one."""
    texts = [str(name) for name in names]
    by_fold: dict[str, list[int]] = {}
    for i, text in enumerate(texts):
        by_fold.setdefault(fold(text), []).append(i)
    positions, missing = [], []
    for column in wanted:
        # A near match that is wanted under its own name is another column.
        near = by_fold.get(fold(column), [])
        found = [i for i in near if texts[i].strip() == column] or [
            i for i in near if texts[i] not in wanted
        ]
        if len(found) > 1:
            raise ValueError(
                f"{owner} has {len(found)} columns that could be {column!r}: "
                f"{listing(repr(texts[i]) for i in found)}. Rename or drop all but one."
            )
        positions += found
        missing += [] if found else [column]
    if missing:
        spare = [text for i, text in enumerate(texts) if i not in positions]
        error = MissingColumnsError(
            f"{owner} has no column {listing(map(repr, missing))}. Its columns are: "
            f"{listing((repr(text[:60]) for text in texts), 30)}."
            f"{did_you_mean(missing[0], spare)}{advice}"
        )
        error.columns = tuple(missing)
        raise error
    return positions


def cells_of(rows: Sequence[Record], wanted: tuple[str, ...]) -> Iterator[list[object]]:
    """The wanted cells of each dict."""
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"Row {number} must be a dict like the first, got {row!r:.60}.")
        try:
            yield [row[key] for key in keys_for(wanted, tuple(row))]
        except MissingColumnsError as error:
            error.args = (f"In row {number}: {error} For a cell with no value, give None.",)
            raise


@functools.lru_cache(maxsize=256)
def keys_for(wanted: tuple[str, ...], keys: tuple[Hashable, ...]) -> list[Hashable]:
    return [keys[position] for position in find_columns(wanted, keys, "The dict")]
