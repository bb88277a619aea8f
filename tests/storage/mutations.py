"""Seeded damage to stored files. Opening them must raise FormatError or give what it gave."""

import contextlib
import copy
import json
import random
import re
import shutil
import sqlite3

import jaxdl

_OTHER_TYPES = (None, True, -1, 2.5, "text", [], {}, [[1]], {"a": 1})
_DEEP = "[" * 5000 + "]" * 5000


def change_a_byte(data, rng):
    """Not among the zeros that fill most of a database's page."""
    at = rng.choice([n for n, byte in enumerate(data) if byte] or [0])
    return data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :]


def change_a_digit(data, rng):
    places = [match.start() for match in re.finditer(rb"[0-9]", data)]
    if not places:
        return data + b"1"
    at = rng.choice(places)
    return (
        data[:at]
        + rng.choice([b"%d" % n for n in range(10) if n != data[at] - 48])
        + data[at + 1 :]
    )


def truncate(data, rng):
    return data[: rng.randrange(len(data))]


def _places(node):
    """Every `(container, key)` of a JSON document."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def _on_json(edit):
    def mutate(data, rng):
        document = json.loads(data)
        edit(list(_places(document)), rng)
        return json.dumps(document).replace('"<deep>"', _DEEP).encode()

    mutate.__name__ = edit.__name__
    return mutate


@_on_json
def rename_a_key(places, rng):
    node, key = rng.choice([place for place in places if isinstance(place[0], dict)])
    items = [(f"{name}x" if name == key else name, value) for name, value in node.items()]
    node.clear()
    node.update(items)


@_on_json
def drop_an_entry(places, rng):
    node, key = rng.choice(places)
    del node[key]


@_on_json
def change_a_type(places, rng):
    node, key = rng.choice(places)
    node[key] = copy.deepcopy(
        rng.choice([v for v in _OTHER_TYPES if type(v) is not type(node[key])])
    )


@_on_json
def nest_an_entry(places, rng):
    node, key = rng.choice(places)
    node[key] = rng.choice(["<deep>", [node[key]], {"dict": node[key]}])


def nest_everything(data, rng):
    return rng.choice([_DEEP.encode(), b"[" * 5000, b"[" + data + b"]"])


def remove(data, rng):
    return None


OF_BYTES = (change_a_byte, change_a_digit, truncate, remove)
OF_JSON = (rename_a_key, drop_an_entry, change_a_type, nest_an_entry, nest_everything)


def _is_json(data):
    try:
        document = json.loads(data)
    except ValueError:
        return False
    return isinstance(document, dict) and bool(document)


def mutate_a_file(folder, rng, mutations=OF_BYTES + OF_JSON):
    """Damages one file in or under `folder`, and says how. Removing is rare: it has few forms."""
    contents = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
    while True:
        (mutation,) = rng.choices(mutations, [0.3 if m is remove else 1 for m in mutations])
        fits = _is_json if mutation in OF_JSON else bool
        if files := [file for file, data in contents.items() if mutation is remove or fits(data)]:
            break
    file = rng.choice(files)
    data = mutation(contents[file], rng)
    file.unlink() if data is None else file.write_bytes(data)
    return f"{mutation.__name__} in {file.relative_to(folder)}"


def mutate_a_row(folder, rng, mutations=OF_BYTES + OF_JSON):
    """The same for one cell of the SQLite database in `folder`; `remove` deletes its row."""
    (file,) = folder.glob("*.sqlite")
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        cells = []
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            rows = database.execute(f"SELECT * FROM {table}")
            names = [column[0] for column in rows.description]
            cells += [
                (table, dict(zip(names, row, strict=True)), name) for row in rows for name in names
            ]
        mutation = rng.choice(mutations)
        fits = _is_json if mutation in OF_JSON else bool
        table, row, name = rng.choice([cell for cell in cells if fits(str(cell[1][cell[2]]))])
        data = mutation(str(row[name]).encode(), rng)
        where = " AND ".join(f"{column} IS ?" for column in row)
        if data is None:
            database.execute(f"DELETE FROM {table} WHERE {where}", [*row.values()])
        else:
            with contextlib.suppress(sqlite3.IntegrityError):  # a key that is taken, or no integer
                update = f"UPDATE {table} SET {name} = ? WHERE {where}"
                database.execute(update, [data.decode("latin-1"), *row.values()])
    return f"{mutation.__name__} in {table}.{name}"


def check(
    original, scratch, open_it, *, trials, mutate=mutate_a_file, refusals=(jaxdl.FormatError,)
):
    """Opens damaged copies of the folder `original`, and returns how many were refused.

    `open_it(folder)` gives a result that `==` can compare. `scratch` is a folder that is not there.
    """
    shutil.copytree(original, scratch)
    expected, refused = open_it(scratch), 0
    for seed in range(trials):
        shutil.rmtree(scratch)
        shutil.copytree(original, scratch)
        what = f"seed {seed}: {mutate(scratch, random.Random(seed))}"
        try:
            found = open_it(scratch)
        except refusals:
            refused += 1
        except Exception as error:
            raise AssertionError(f"{what} raised {error!r}") from error
        else:
            assert found == expected, f"{what} changed the result"
    shutil.rmtree(scratch)
    return refused
