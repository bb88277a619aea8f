"""Cuts CSV text into whole rows, and checks their quotes.

Arrow's parser takes any quoting: a quote that is never closed would swallow the rows below it.
"""

import re
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

LONGEST_ROW = 1 << 26  # characters
_OPENED = r'"[^"]*(?:""[^"]*)*'
_NOT_CLOSED = 'a quote is not closed where its field ends. Inside quotes, write "" for ".'
_TOO_LONG = (
    "the text is too long: a row may have {:,} characters. If no cell is that long, a quote is not "
    "closed."
)


class QuotingError(Exception):
    """`before` is the text of the last block, up to the start of the field at fault."""

    def __init__(self, before: str, problem: str) -> None:
        self.before, self.problem = before, problem


def whole_rows(text: IO[str], sep: str, size: int) -> Iterator[str]:
    """Blocks of about `size` characters, with no space left before an opening quote."""
    ends, pads = rf"{re.escape(sep)}\r\n", sep != " "
    opened, field = _OPENED, f'(?:{_OPENED}"|[^"{ends}][^{ends}]*|)'
    if pads:  # one space may come before an opening quote, and any number after a closing one
        opened = f" ?{_OPENED}"
        field = f'(?:{opened}" *|(?:[^" {ends}]| [^"{ends}])[^{ends}]*| |)'
    fields = f"(?:{field}[{ends}])*"

    def refuse(block: str, problem: str) -> QuotingError:
        good = re.match(fields, block)
        return QuotingError(f"{good and good[0]}-", problem)

    while start := text.read(size):
        parts = [start, text.readline(LONGEST_ROW)]
        block, room = "".join(parts), LONGEST_ROW - len(parts[1])
        is_open = '"' in block and not _matches(block, fields + field)
        if is_open and not _matches(block, fields + opened):
            raise refuse(block, _NOT_CLOSED)
        while is_open and room:  # the block ends within a cell of several lines
            parts.append(line := text.readline(room))
            room -= len(line)
            if line and '"' not in line:
                continue
            is_open = not re.fullmatch(fields + field, '"' + line)
            if is_open and not (line and re.fullmatch(fields + opened, '"' + line)):
                raise refuse("".join(parts), _NOT_CLOSED)
        if not room:
            raise refuse(start, _TOO_LONG.format(LONGEST_ROW))
        block = "".join(parts)
        yield _unpadded(block, sep) if pads and '"' in block and ' "' in block else block


def _unpadded(block: str, sep: str) -> str:
    block = "\n" + block
    ends = [end for end in (sep, "\r", "\n") if end in block]
    # These may lie within quotes, which must then be followed.
    if ' ""' in block and any(f'{end} ""' in block for end in ends):
        quoted = rf'([{re.escape(sep)}\r\n]) ?({_OPENED}")'
        return pc.replace_substring_regex(block, quoted, r"\1\2").as_py()[1:]
    for end in ends:
        block = block.replace(f'{end} "', f'{end}"')  # at worst, a value loses its last space
    return block[1:]


def _matches(block: str, pattern: str) -> bool:
    """Arrow's regular expressions are many times as fast as Python's, once they are compiled."""
    return pc.match_substring_regex(pa.scalar(block), f"^{pattern}$").as_py()
