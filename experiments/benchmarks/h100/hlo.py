"""Counts the kernels, memory traffic and collectives in the text of an optimised HLO module."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

_INSTRUCTION = re.compile(r"\s*(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*|$)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier", "add-dependency"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
# These write over their first operand. The value is the place of the operand that is written.
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": -1}
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    op: str
    operands: list[str]
    attributes: str

    @property
    def size(self) -> int:
        return sum(size for size, _ in self._arrays())

    @property
    def bytes(self) -> int:
        return sum(size * bits // 8 for size, bits in self._arrays())

    def _arrays(self) -> Iterator[tuple[int, int]]:
        """The size of each array in the result, and the bits of its type."""
        # A library call's result ends in scratch space, as s8 or u8, which it may never touch.
        shape = re.sub(r", [su]8\[\d+\]\S*\)$", ")", self.shape)
        for _, bits, sizes in _ARRAY.findall(shape if self.op == "custom-call" else self.shape):
            yield math.prod(map(int, re.findall(r"\d+", sizes))), int(bits or 8)

    def called(self, role: str) -> list[str]:
        found = re.search(rf"\b{role}=(\{{.*?\}}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


Computation = dict[str, Instruction]  # the last is the root


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`moved` is for one launch: the bytes of its operands and results, or of the parts it uses."""

    instruction: Instruction
    launches: int
    moved: int


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
                current = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                _, name, shape, op, operands, attributes = found.groups()
                read = re.findall(r"%([\w.-]+)", operands)
                current[name] = Instruction(name, shape, op, read, attributes)

    def kernels(self, name: str | None = None, launches: int = 1) -> Iterator[Kernel]:
        """A loop counts for each turn, or once if those are unknown; a switch as its top branch."""
        computation = self.computations[name or self.entry]
        for each in computation.values():
            if each.op == "while":
                turns = re.search(r'known_trip_count":\{"n":"(\d+)"', each.attributes)
                turns = int(turns[1]) if turns else 1
                yield from self.kernels(each.called("body")[0], launches * turns)
            elif each.op == "conditional":
                names = each.called("(?:branch_computations|true_computation)")
                names += each.called("false_computation")
                yield from max((list(self.kernels(n, launches)) for n in names), key=moved)
            elif each.op in ("call", "async-start"):
                yield from self.kernels(each.called("(?:to_apply|calls)")[0], launches)
            elif each.op not in _FREE and not each.op.endswith("-done"):
                yield Kernel(each, launches, self._moved(each, computation))

    def collectives(self) -> dict[str, int]:
        """How many of each kind a step launches."""
        found: dict[str, int] = collections.Counter()
        for kernel in self.kernels():
            if (op := kernel.instruction.op.removesuffix("-start")) in COLLECTIVES:
                found[op] += kernel.launches
        return dict(found)

    def _moved(self, kernel: Instruction, around: Computation) -> int:
        if kernel.op != "fusion":
            sizes = [around[operand].bytes for operand in kernel.operands]
            return 2 * kernel.bytes if kernel.op in _READS_A_PART else kernel.bytes + sum(sizes)
        inside = self.computations[kernel.called("calls")[0]]
        root = list(inside.values())[-1]
        results = root.operands if root.op == "tuple" else [root.name]
        return _read(inside) + sum(_written(inside[name], inside) for name in results)


def _read(inside: Computation) -> int:
    """Follows the share of each value that is needed back from a fusion's root."""
    needed = collections.defaultdict(float, {list(inside)[-1]: 1.0})
    for user in reversed(inside.values()):
        for place, name in enumerate(user.operands):
            share, size = min(needed[user.name], 1), max(inside[name].size, 1)
            if place == 0 and user.op in _READS_A_PART:
                needed[name] += share * user.size / size
            elif place == 0 and user.op in _WRITES_A_PART:
                needed[name] += (user.op == "scatter") * inside[user.operands[-1]].size / size
            else:
                needed[name] += share if user.size == size else 1
    parameters = (each for each in inside.values() if each.op == "parameter")
    return round(sum(min(needed[each.name], 1) * each.bytes for each in parameters))


def _written(result: Instruction, inside: Computation) -> int:
    if result.op == "bitcast":
        return _written(inside[result.operands[0]], inside)
    if result.op in _WRITES_A_PART:
        return inside[result.operands[_WRITES_A_PART[result.op]]].bytes
    return result.bytes


def moved(kernels: list[Kernel]) -> int:
    return sum(kernel.launches * kernel.moved for kernel in kernels)
