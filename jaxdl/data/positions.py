"""Warns where data frames, whose columns and rows have labels, are read by position."""

import itertools
from collections.abc import Mapping

from jaxdl._util.text import listing
from jaxdl._util.types import PyTree
from jaxdl._util.warning import warn


def check_columns(value: object, what: str) -> None:
    """Warns of a pandas, Polars or Arrow frame in which the order of named columns matters."""
    names = list(getattr(value, "column_names", getattr(value, "columns", ())))
    numbered = all(name in (n, f"column_{n}") for n, name in enumerate(names))
    if len(names) > 1 and not numbered:
        warn(
            f"{what} is a data frame ({listing(map(str, names))}). Frames are read by position, "
            "so the same columns in another order give another result. jaxdl.data.Vectorizer "
            "reads them by name; if the order is fixed, pass np.asarray(frame)."
        )


def check_rows(groups: Mapping[str, PyTree]) -> None:
    """Warns of pandas objects whose indexes hold the same rows in different orders."""
    indexes = []
    for what, group in groups.items():
        items = group.values() if isinstance(group, Mapping) else group
        # A list of plain numbers is one array, and may be long.
        several = isinstance(group, Mapping) or (
            isinstance(group, list | tuple) and any(hasattr(item, "shape") for item in group[:1])
        )
        indexes += [(what, a.index) for a in (items if several else [group]) if hasattr(a, "iloc")]
    for (one, first), (other, second) in itertools.pairwise(indexes):
        if not first.equals(second) and first.isin(second).all() and second.isin(first).all():
            where = one if one == other else f"{one} and {other}"
            warn(
                f"The pandas indexes of the {where} list the same rows in different orders, but "
                "rows are paired by position. Align them, as in y.loc[x.index], or give one table "
                "to jaxdl.data.Vectorizer; if the order is right, pass np.asarray(y)."
            )
            return
