"""The public API as lines of text, and whether today's still serves an earlier one's callers."""

import ast
from pathlib import Path

FILE = Path(__file__).parents[1] / "stored" / "api.txt"


def lines(sections):
    found = []
    for section, entries in sections.items():
        for entry in entries:
            name = f"{section}.{entry.name}"
            found += [name + entry.signature, *(f"{name} is a {base}" for base in entry.bases)]
            found += [f"{name}.{member.name}{member.signature}" for member in entry.members]
    return sorted(found)


def read():
    return FILE.read_text(encoding="utf-8").splitlines()


def broken(pinned, current):
    """A sentence for each pinned line that `current` does not honour."""
    signatures = dict(map(_split, current))
    found = []
    for name, was in map(_split, pinned):
        if name not in signatures:
            found.append(f"This is gone: {name}{was}")
        elif not _serves(was, signatures[name]):
            found.append(f"{name}{was} has become {name}{signatures[name]}")
    return found


def _split(line):
    name, bracket, rest = line.partition("(")
    return name, bracket + rest


def _serves(was, now):
    """Whether `now` is `was` with, at most, further keyword-only options that have defaults."""
    if not was or not now:
        return was == now
    (positional, options), (new_positional, new_options) = _parameters(was), _parameters(now)
    added = [default for name, default in new_options.items() if name not in options]
    kept = options.items() <= new_options.items()
    return positional == new_positional and kept and None not in added


def _parameters(signature):
    """The signature without its keyword-only options, and those options' defaults by name."""
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    options = {
        option.arg: default and ast.unparse(default)
        for option, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    }
    arguments.kwonlyargs, arguments.kw_defaults = [], []
    return ast.unparse(arguments), options
