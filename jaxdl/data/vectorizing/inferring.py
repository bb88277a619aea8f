"""Chooses an encoder for each column, by its type and the number of its values."""

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxdl._util.text import listing
from jaxdl._util.warning import warn
from jaxdl.data.spelling import find_columns
from jaxdl.data.tables import Table
from jaxdl.data.vectorizing import learning
from jaxdl.data.vectorizing.buckets import Bucketize
from jaxdl.data.vectorizing.categorical import Classes, Index, OneHot
from jaxdl.data.vectorizing.encoder import Encoder
from jaxdl.data.vectorizing.numeric import PassThrough, Standardize
from jaxdl.data.vectorizing.tags import Tags
from jaxdl.data.vectorizing.times import DatePart

if TYPE_CHECKING:
    from jaxdl.data.reading.chunks import Chunk
    from jaxdl.data.reading.profiles import Profile

FEATURES, IDS = "features", "ids"
_MOST_ONE_HOT = 50
_MOST_CLASSES = 20  # a label with more distinct whole numbers is a quantity
_MOST_IDS = 1_000_000
_MOST_TAGS = 100
_MOST_BUCKETS, _FEWEST_BUCKETS, _ALL_BUCKETS = 32, 4, 512
_ROWS_PER_BUCKET = 25
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])(id|code|zip)|(user|item|ad|zip)(id|code))$|[a-z](Id|ID)$")

Inputs = dict[str, Encoder | list[Encoder]]


@dataclasses.dataclass(frozen=True)
class _Profiler(Encoder):
    def new_tally(self) -> "Profile":
        from jaxdl.data.reading.profiles import Profile

        return Profile()

    def observe(self, tally: "Profile", chunk: "Chunk") -> None:
        tally.observe(chunk, self.column)

    def learn(self, tally: "Profile") -> "Profile":
        return tally


def choose(
    table: Table, label: str | None, exclude: Sequence[str]
) -> tuple[Inputs, dict[str, Encoder], dict[str, str]]:
    """The inputs, the labels, and why each of the other columns was left out."""
    from jaxdl.data.reading import sources

    named = list(dict.fromkeys([*([] if label is None else [label]), *exclude]))
    names = sources.names(table, named)
    taken = find_columns(named, names, "The table")
    columns = [name.strip() for i, name in enumerate(names) if name.strip() and i not in taken]
    profilers = [_Profiler(name) for name in dict.fromkeys(columns + named[: label is not None])]
    found = learning.learn(profilers, table) if profilers else {}
    profiles: dict[str, Profile] = {profiler.column: own for profiler, own in found.items()}
    labels = {} if label is None else {label: _for_label(label, profiles.pop(label))}

    left_out = {name: why for name, p in profiles.items() if (why := _why_useless(name, p))}
    kept = {name: profile for name, profile in profiles.items() if name not in left_out}
    curved = sum(p.kind == "number" and p.distinct > 2 for p in kept.values())
    features: list[Encoder] = []
    ids: list[Encoder] = []
    tags: Inputs = {}
    for name, profile in kept.items():
        for encoder in _for_input(name, profile, _ALL_BUCKETS // max(curved, 1)):
            if isinstance(encoder, Tags):
                own = re.sub(r"\W", "_", name)
                while own in (FEATURES, IDS, label, *tags):
                    own += "_"
                tags[own] = encoder
            else:
                (ids if encoder.gives_ids else features).append(encoder)
    inputs: Inputs = {name: own for name, own in ((FEATURES, features), (IDS, ids)) if own}
    return inputs | tags, labels, left_out


def warn_of(left_out: dict[str, str]) -> None:
    if left_out:
        reasons = listing(f"{name!r} ({why})" for name, why in left_out.items())
        warn(f"These columns are left out: {reasons}. If that is right, name them in exclude=.")


def _is_id(name: str, profile: "Profile") -> bool:
    return profile.kind == "number" and profile.whole and bool(_ID_NAME.search(name))


def _why_useless(name: str, profile: "Profile") -> str:
    if profile.kind == "other":
        return "no encoder takes its type"
    if not profile.filled:
        return "no values"
    if profile.kind in ("tags", "vector"):
        return ""
    if profile.distinct == 1 and profile.filled == profile.rows:
        return "one value"
    if profile.kind == "category" and profile.doubt:
        warn(f"Column {name!r} is taken as text, though it is mostly not. {profile.doubt}")
    is_category = profile.kind == "category" or _is_id(name, profile)
    unique = is_category and profile.distinct > max(0.9 * profile.filled, _MOST_ONE_HOT)
    return "its values hardly ever repeat" if unique else ""


def _for_label(name: str, profile: "Profile") -> Encoder:
    if profile.kind == "vector":
        return PassThrough(name)
    if profile.kind not in ("number", "category"):
        raise ValueError(f"The label {name!r} holds neither classes nor numbers.")
    few = profile.whole and profile.distinct <= min(_MOST_CLASSES, max(profile.rows // 2, 2))
    if profile.kind == "category" and profile.doubt:
        raise ValueError(profile.doubt)
    return Classes(name) if profile.kind == "category" or few else Standardize(name)


def _for_input(name: str, profile: "Profile", buckets: int) -> list[Encoder]:
    gaps = profile.filled < profile.rows
    if profile.kind == "vector":
        return [PassThrough(name, missing=0 if gaps else "error")]
    if profile.kind == "tags":
        length = min(profile.longest, _MOST_TAGS)
        return [Tags(name, min_count=_min_count(profile), unseen="ignore", length=length)]
    if profile.kind == "date":
        zone = "UTC" if profile.zoned else None
        parts = profile.varying_parts or ["weekday"]
        return [DatePart(name, part, timezone=zone, missing="zeros") for part in parts]
    if profile.kind == "category" or (_is_id(name, profile) and profile.distinct > 2):
        if profile.distinct <= _MOST_ONE_HOT:
            return [OneHot(name, unseen="ignore")]
        most = _MOST_IDS if profile.distinct > _MOST_IDS / 2 else None
        return [Index(name, min_count=_min_count(profile), max_size=most, unseen="ignore")]
    buckets = min(buckets, _MOST_BUCKETS, int(np.sqrt(profile.filled / _ROWS_PER_BUCKET)))
    if profile.distinct <= 2 or buckets < _FEWEST_BUCKETS:
        return [Standardize(name, missing="indicator" if gaps else "mean")]
    # A few whole numbers are often codes, such as months, whose neighbours need not be alike.
    are_codes = profile.whole and profile.distinct <= buckets
    return [Standardize(name), Bucketize(name, buckets, smooth=not are_codes)]


def _min_count(profile: "Profile") -> int:
    """Rarer values share the unknown row, which so learns what to make of a new one."""
    return (
        int(np.clip(np.ceil(profile.values / profile.distinct / 2), 2, 10))
        if profile.values > profile.distinct * 1.05
        else 1
    )
