"""One checkpoint on disk: its files, and the JSON record that says what they hold."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

import jax
from jax.sharding import Sharding

from jaxdl._util import files, formats, trees
from jaxdl._util.types import Array, Json, JsonObject
from jaxdl.storage import checkpoint_arrays
from jaxdl.storage.checkpoint_arrays import Entry

VERSION = 2
RECORD, SCORE = "meta/metadata", "metrics/metrics"

# For version 1, which does not list its files, and for a checkpoint that never got its record.
_USUAL_FILES = re.compile(
    r"_CHECKPOINT_METADATA|metrics/metrics|arrays/_METADATA"
    r"|((meta|metrics|arrays)/)?commit_success\.txt"
    r"|arrays/(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32})(\.\w*__lock)?"
)
_ADVICE = ". Delete that folder to go on with the other checkpoints"
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@dataclasses.dataclass(frozen=True)
class Record:
    """A checkpoint whose record has been read and checked. `meta` is that record."""

    folder: files.Place
    meta: JsonObject
    entries: dict[str, Entry]

    @classmethod
    def read(cls, folder: files.Place) -> "Record":
        with reading(folder):
            meta = json.loads((folder / RECORD).read_bytes())
            formats.check_header(meta, "checkpoint", VERSION, folder)
            rest = {key: value for key, value in meta.items() if key != formats.CHECKSUM}
            checked = meta["version"] != 1 or formats.CHECKSUM in meta
            if checked and meta[formats.CHECKSUM] != formats.checksum(rest):
                raise ValueError(f"{RECORD} does not have the checksum that was stored")
            entries = (Entry.parse(*numbered) for numbered in enumerate(meta["arrays"]))
            record = cls(folder, meta, {entry.path: entry for entry in entries})
            if meta["version"] == 1:
                record._check_consistent()
        return record

    def _check_consistent(self) -> None:
        """Version 1 has no checksum of its record, but an array's path repeats its place in it."""
        meta = self.meta
        if not isinstance(meta["score"], float | None) or not isinstance(meta["per_device"], list):
            raise ValueError("its score or its list of stacks is of the wrong type")
        parts = {
            "trainer": {"dict": meta["trainer"]},
            **{n: meta[n] for n in ("variables", "extra")},
        }
        uses = [use for name, part in parts.items() for use in trees.array_places(part, name)]
        homes = {path for place, path in uses if path.rstrip("'") == place.rstrip("'")}
        astray = [path for path in self.entries if path not in homes]
        astray += [path for _, path in uses if path not in self.entries]
        shared = [(place.split("/", 2)[-1], path) for place, path in uses if place[0] == "v"]
        astray += [path for ending, path in shared if not path.rstrip("'").endswith(f"/{ending}")]
        if astray:
            raise ValueError(f"the array {astray[0]!r} is not where it was stored")

    @property
    def score(self) -> float | None:
        return self.meta["score"]

    def shapes(self, skeleton: Json) -> dict[str, jax.ShapeDtypeStruct]:
        """Of the arrays in a part of the record, by path."""
        entries = (self.entries[path] for _, path in trees.array_places(skeleton, ""))
        return {entry.path: jax.ShapeDtypeStruct(entry.shape, entry.dtype) for entry in entries}

    def leaf_shape(self, skeleton: JsonObject) -> jax.ShapeDtypeStruct:
        """Of one array or random key."""
        shapes = self.shapes(skeleton)
        if "key" in skeleton:
            return jax.eval_shape(lambda arrays: trees.unpack(skeleton, arrays), shapes)
        return shapes[skeleton["array"]]

    def arrays(self, paths: Iterable[str], shardings: Mapping[str, Sharding]) -> dict[str, Array]:
        entries = [self.entries[path] for path in paths]
        with reading(self.folder), checkpoint_arrays.fetched(self.folder) as local:
            return checkpoint_arrays.read(local, entries, shardings, self.meta["version"])

    def own_files(self) -> list[str]:
        """Those in its folder that were written with it, other than the record."""
        if self.meta["version"] == 1:
            return usual_files(self.folder)
        return [name for name in files.files_in(self.folder) if name in self.meta["files"]]

    def check_files(self, within: str = "") -> None:
        """Finds the damage that shows without reading the arrays, in files whose names so begin."""
        with reading(self.folder):
            if self.meta["version"] > 1:
                sizes = self.meta["files"]
            else:
                sizes = dict.fromkeys(["arrays/_METADATA", "arrays/manifest.ocdbt"])
                sizes |= dict.fromkeys(self.own_files())
            for name in sizes:
                if not name.startswith(within) or name.endswith("commit_success.txt"):  # never read
                    continue
                size = files.size(self.folder / name)
                if not size or sizes[name] not in (None, size):
                    raise ValueError(f"{name} has {size} bytes, which is not what was written")
                if name == SCORE or name.endswith("_METADATA"):
                    json.loads((self.folder / name).read_bytes())


def write_record(folder: files.Place, meta: Mapping[str, object]) -> None:
    """Completes a checkpoint whose arrays are in `folder`, and forces all to disk."""
    _write_json(folder / SCORE, {"score": meta["score"]})
    # Not whatever else is there: the user may have put a file beside them meanwhile.
    names = [SCORE, *(f"arrays/{name}" for name in files.files_in(folder / "arrays"))]
    sizes = {name: files.size(folder / name) for name in names}
    # Through JSON first, so that the checksum is of what a reader will get.
    record = json.loads(
        json.dumps({**formats.header("checkpoint", VERSION), **meta, "files": sizes})
    )
    _write_json(folder / RECORD, formats.with_checksum(record))
    for name in (*names, RECORD, *folders_of([*names, RECORD])):
        files.sync(folder / name)


def _write_json(file: files.Place, document: Mapping[str, object]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(json.dumps(document).encode())


def usual_files(folder: files.Place) -> list[str]:
    """Those that have the names of a checkpoint's files, other than its record."""
    return [*filter(_USUAL_FILES.fullmatch, files.files_in(folder))]


def folders_of(names: Iterable[str]) -> list[str]:
    """Those on the way to these files, the innermost first."""
    parents = {str(parent) for name in names for parent in PurePosixPath(name).parents}
    return sorted(parents - {"."}, reverse=True)


@contextlib.contextmanager
def reading(folder: files.Place) -> Iterator[None]:
    """Blames the checkpoint in `folder` for whatever goes wrong, unless the machine is at fault."""
    with formats.decoding("checkpoint", folder, _ADVICE):
        try:
            yield
        except formats.FormatError:
            raise
        except _MISSING as error:
            raise ValueError(f"a file is missing ({error})") from error
        except (KeyError, RecursionError, MemoryError, OSError):
            raise
        except Exception as error:  # Orbax and TensorStore raise all kinds, and at length
            cause = error.__cause__ or error
            failure = checkpoint_arrays.os_error(cause, folder)
            if failure and not isinstance(failure, _MISSING):
                raise failure from error
            raise ValueError(str(error)[:300].rstrip(". ")) from error
