"""Collects the nodes of an ONNX graph, and leaves out data movement that would cancel."""

import ast
import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import DTypeLike

# As in JAX, a size may also be a symbolic expression, such as `2 * rows`.
Shape = tuple[int, ...]

FLOAT, INT64 = np.dtype("float32"), np.dtype("int64")
_SMALL = 16  # equal constants of up to this many values are stored once


class UnsupportedError(Exception):
    """An operation has no ONNX form. The message says which of its options is the cause."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph.

    Attributes:
      constant: its contents, if they are known.
      reshaped: the value that it is a reshape of.
      expanded: the value, of the same rank, that it is a broadcast of.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    constant: np.ndarray | None = None
    reshaped: "Value | None" = None
    expanded: "Value | None" = None


@dataclasses.dataclass(frozen=True)
class Body:
    """A whole graph, or the body of a loop, which may also read the values around it."""

    inputs: Sequence[Value]
    nodes: Sequence["Node"]
    outputs: Sequence[Value]


Attribute = int | str | Sequence[int] | np.dtype | Body
Types = Sequence[tuple[Sequence[int], np.dtype]]


@dataclasses.dataclass(frozen=True)
class Node:
    op: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    attributes: Mapping[str, Attribute]


def computed_as(dtype: DTypeLike) -> np.dtype:
    """Every float is float32, the only one for which runtimes have all the operators."""
    if jnp.issubdtype(dtype, jnp.floating):
        return FLOAT
    if jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_):
        return np.dtype(dtype)
    raise UnsupportedError(f"on {dtype}")


def is_static(sizes: Sequence[int]) -> bool:
    return not any(map(is_symbolic_dim, sizes))


class Builder:
    """Makes values. Nodes that no output needs are dropped when the graph is written."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.layer = ""  # the path that new nodes are named after
        self._root = self.nodes
        self._numbers = itertools.count()
        self._constants: dict[Hashable, Value] = {}
        self._sizes: dict[str, Value] = {}

    def placeholder(self, hint: str, shape: Sequence[int], dtype: np.dtype) -> Value:
        return Value(f"{hint}:{next(self._numbers)}", tuple(shape), dtype)

    def constant(self, array: jax.typing.ArrayLike, hint: str = "constant") -> Value:
        array = np.asarray(array)
        made = self.placeholder(hint, array.shape, computed_as(array.dtype))
        made = dataclasses.replace(made, constant=array)
        if array.size > _SMALL:
            return made
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), made)

    def rearranged(self, x: Value, how: Hashable, array: np.ndarray) -> Value:
        """`array`, a view of the constant `x`. A shared layer gets the same value again."""
        return self._constants.setdefault((x, how), self.constant(array, x.name.rpartition(":")[0]))

    def multiple(
        self, op: str, xs: Sequence[Value], types: Types, **options: Attribute
    ) -> list[Value]:
        """A node with an output for each shape and dtype."""
        outputs = [self.placeholder(f"{self.layer}/{op}".lstrip("/"), *each) for each in types]
        self.nodes.append(Node(op, xs, outputs, options))
        return outputs

    def node(
        self, op: str, xs: Sequence[Value], shape: Sequence[int], **options: Attribute
    ) -> Value:
        """A node with one output, in the dtype of its first input."""
        return self.multiple(op, xs, [(shape, xs[0].dtype)], **options)[0]

    @contextlib.contextmanager
    def writing_to(self, nodes: list[Node]) -> Iterator[None]:
        outer, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = outer

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        to = computed_as(dtype)
        if x.dtype == to:
            return x
        if x.expanded:
            return self.expand(self.cast(x.expanded, to), x.shape)
        return self.multiple("Cast", [x], [(x.shape, to)], to=to)[0]

    def widen(self, x: Value) -> Value:
        """`x` in a dtype for which runtimes have arithmetic."""
        if x.dtype.kind == "f" or x.dtype == np.int32:
            return x
        return self.cast(x, np.int32 if x.dtype.itemsize < 4 else INT64)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        x, shape = x.reshaped or x, tuple(shape)
        if x.shape == shape:
            return x
        if x.constant is not None:
            made = self.rearranged(x, shape, x.constant.reshape(shape))
        else:
            inferred = sum(map(is_symbolic_dim, shape)) == 1 and 0 not in shape
            sizes = [-1 if inferred and is_symbolic_dim(n) else n for n in shape]
            made = self.node("Reshape", [x, self.sizes(sizes)], shape, allowzero=int(not inferred))
        return dataclasses.replace(made, reshaped=x)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape = [x.shape[axis] for axis in order]
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        # A matrix may be a table that a tied output reads too, and would then be stored twice.
        if x.constant is not None and x.constant.ndim > 2:
            return self.rearranged(x, ("transpose", *order), x.constant.transpose(order))
        squeezed = self.reshape(x, [n for n in x.shape if n != 1])
        perm = [sorted(moved).index(axis) for axis in moved]
        y = self.node("Transpose", [squeezed], [x.shape[axis] for axis in moved], perm=perm)
        return self.reshape(y, shape)

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        """Broadcasts the axes of size 1."""
        if x.shape == tuple(shape):
            return x
        x = x.expanded or x
        return dataclasses.replace(self.node("Expand", [x, self.sizes(shape)], shape), expanded=x)

    def define_sizes(self, x: Value) -> None:
        """Reads the symbols in the shape of an input from that input."""
        for axis, size in enumerate(x.shape):
            if is_symbolic_dim(size) and str(size) not in self._sizes:
                (read,) = self.multiple("Shape", [x], [((1,), INT64)], start=axis, end=axis + 1)
                self._sizes[str(size)] = read

    def sizes(self, sizes: Sequence[int]) -> Value:
        """An int64 vector, in which symbolic sizes are worked out when the model runs."""
        if is_static(sizes):
            return self.constant(np.array(sizes, INT64))
        if (text := str(list(sizes))) not in self._sizes:
            with self.writing_to(self._root):  # where every loop can read it
                trees = (ast.parse(str(n).replace("^", "**"), mode="eval").body for n in sizes)
                parts = [self._evaluate(tree) for tree in trees]
                self._sizes[text] = self.node("Concat", parts, [len(parts)], axis=0)
        return self._sizes[text]

    def _evaluate(self, tree: ast.expr) -> Value:
        """JAX shows a symbolic size only as text, such as "2*rows + floordiv(time - 3, 2)"."""
        match tree:
            case ast.Constant(int(number)):
                return self.sizes([number])
            case ast.Name(symbol):
                return self._sizes[symbol]
            case ast.UnaryOp(ast.USub(), operand):
                op, operands = "Neg", [operand]
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Pow() as sign, right):
                op, operands = type(sign).__name__.replace("Mult", "Mul"), [left, right]
            case ast.Call(ast.Name("max" | "min" | "mod" as function), operands):
                op = function.capitalize()
            case ast.Call(ast.Name("floordiv"), [left, right]):  # Div alone rounds toward zero
                remainder = ast.Call(ast.Name("mod"), [left, right], [])
                op, operands = "Div", [ast.BinOp(left, ast.Sub(), remainder), right]
            case _:
                raise UnsupportedError(f"with a size of {ast.unparse(tree)}")
        return self.node(op, [self._evaluate(operand) for operand in operands], [1])
