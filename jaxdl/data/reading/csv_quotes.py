"""Cuts CSV text into whole rows, and checks their quotes.

Arrow's parser takes any quoting: a quote that is never closed would swallow the rows below it.
"""

import functools
import re
from collections.abc import Iterator
from typing import IO

LONGEST_ROW = 1 << 26  # characters
_INSIDE = r'"[^"]*+(?:""[^"]*+)*'


class QuotingError(Exception):
    """`before` is the text of the last block, up to the row at fault or into it."""

    def __init__(self, before: str, problem: str) -> None:
        self.before, self.problem = before, problem


def whole_rows(text: IO[str], sep: str, size: int) -> Iterator[str]:
    """Blocks of about `size` characters, with no space left before an opening quote."""
    while block := text.read(size):
        parts: list[str] = []
        more, is_open, length = block + text.readline(LONGEST_ROW), False, 0
        while more:
            length += len(more)
            if length >= len(block) + LONGEST_ROW:
                raise QuotingError(
                    parts[0] if parts else block,
                    f"the text is too long: a row may have {LONGEST_ROW:,} characters. If no cell "
                    "is that long, a quote is not closed.",
                )
            good, rest = _checked('"' * is_open + more, sep)
            parts.append((good + rest)[is_open:])
            is_open = bool(rest)
            more = text.readline(LONGEST_ROW) if is_open else ""
            if is_open and not (more and re.fullmatch(_INSIDE, rest)):
                raise QuotingError(
                    "".join(parts)[: -len(rest) + 1 or None],
                    'a quote is not closed where its field ends. Inside quotes, write "" for ".',
                )
        yield "".join(parts)


def _checked(text: str, sep: str) -> tuple[str, str]:
    """The text up to the first quote that opens a field and does not close it, and the rest."""
    if '"' not in text:
        return text, ""
    pieces = _pieces(sep).findall(text)
    rest = pieces.pop()[1] if pieces[-1][1] else ""
    if sep != " ":
        return "".join([piece.removesuffix(" ") for piece, _ in pieces]), rest
    return "".join([piece for piece, _ in pieces]), rest


@functools.cache
def _pieces(sep: str) -> re.Pattern[str]:
    """A piece ends before a quote that follows one space, and so opens a field too."""
    inner = rf"[^{re.escape(sep)}\r\n]"
    quoted = rf'(?>{_INSIDE})"(?={"" if sep == " " else " *+"}(?!{inner}))'
    padded = rf"(?<= )(?<!{inner} )"
    any_more = rf'(?:[^"]*+(?:(?<!{inner}){quoted}|(?<={inner})(?!{padded})"))*[^"]*+'
    return re.compile(rf'((?:{quoted}|[^"]){any_more})|(.+)', re.DOTALL)
