"""What a layer is: Layer, and the Context and Result of one application."""

import dataclasses
import enum
from collections.abc import Callable
from typing import ClassVar, Final, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxdl._util import masking
from jaxdl._util.types import AxisName, DTypeLike, Key, PyTree

T = TypeVar("T")

Params = dict[str, PyTree]
State = dict[str, PyTree]
Carry = dict[str, PyTree]


class _Default(enum.Enum):
    KEEP = "keep"


KEEP: Final = _Default.KEEP  # a default that means "as it was", where None has another meaning
Keep: TypeAlias = _Default


@dataclasses.dataclass(frozen=True)
class Result:
    """What `Layer.apply` returns.

    Attributes:
      y: the output, with one row for each input row.
      state: the layer's new state; None if it is unchanged.
      mask: the output's mask, or None for no mask. By default the inputs' masks are kept.
      loss: an extra loss term per row, averaged like an output's loss.
      carry: what follows `ctx.carry`, if that was given.
    """

    y: jax.Array
    _: dataclasses.KW_ONLY
    state: State | None = None
    mask: jax.Array | Keep | None = KEEP
    loss: jax.Array | None = None
    carry: Carry | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """The circumstances of one `Layer.apply`.

    Attributes:
      train: False in inference and for frozen layers.
      axis_name: the device axis over which batch statistics are taken, or None.
      dtype: the floating-point dtype to compute in.
      forward_mode: whether the layer must avoid `custom_vjp`.
      path: the layer's path in the network.
      key: a random key of this layer's own, or None if the caller gave none.
      masks: per input, None or a boolean array of (batch,) or (batch, time).
      row_mask: None, or False for the rows that are only padding.
      row_ids: each row's place in the global batch.
      carry: what the layer kept of the earlier pieces of a sequence; None if it gets the whole.
    """

    train: bool = False
    axis_name: AxisName = None
    dtype: DTypeLike = jnp.float32
    forward_mode: bool = False
    path: str = ""
    key: Key | None = None
    masks: tuple[jax.Array | None, ...] = (None,)
    row_mask: jax.Array | None = None
    row_ids: jax.Array | None = None
    carry: Carry | None = None

    @property
    def mask(self) -> jax.Array | None:
        """True for the entries that no input's mask and no row padding excludes; or None."""
        return masking.combine(*self.masks, self.row_mask)

    def row_keys(self) -> jax.Array:
        """A key per row, from its place in the global batch.

        Noise drawn from these depends neither on padding nor on the number of devices.
        """
        if self.key is None:
            raise ValueError("it draws random numbers, so it needs a key. Pass key=.")
        fold_in: Callable[..., Key] = jax.random.fold_in
        return jax.vmap(fold_in, (None, 0))(self.key, self.row_ids)

    def cast(self, tree: T) -> T:
        """Arrays, such as parameters, in the dtype to compute in."""
        return jax.tree.map(lambda array: jnp.asarray(array, self.dtype), tree)


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A frozen dataclass of options with pure methods. Subclass it and define `apply`.

    Attributes:
      whole_inputs: the numbers of the inputs that come whole when a sequence comes in pieces, such
        as attention's memory.
    """

    name: str | None = dataclasses.field(default=None, kw_only=True, repr=False)

    whole_inputs: ClassVar[tuple[int, ...]] = ()

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        """The parameters and state, as dicts, for inputs described by `ShapeDtypeStruct`s."""
        return {}, {}

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        """The output for a batch of inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define apply().")

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry | None:
        """What `ctx.carry` is before the first piece of a sequence: arrays that lead with the rows.

        Define it if the layer mixes time steps or counts them, and return the next one from `apply`
        as `Result(y, carry=...)`. `xs` are `ShapeDtypeStruct`s, and `max_length` bounds the
        sequence if it is known. With None the layer must be seen to treat each step alone; `{}`
        vouches that it does.
        """
        return None

    def penalty(self, params: Params) -> jax.Array | float:
        """A scalar that is added to the loss."""
        return 0.0

    # By all attributes, so that subclasses that are not dataclasses are told apart too.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.name))


@struct.dataclass
class Rows:
    """What is known about each row of a value; it follows the rows when they are rearranged."""

    ids: jax.Array
    mask: jax.Array | None = None
    weights: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class BuiltIn(Layer):
    """A layer of jaxdl's own. It is finite on zeros, so the executor need not guard its padding."""

    # The fewest and the most inputs.
    arity: ClassVar[tuple[int, float]] = (1, 1)
    # Whether it only moves values about, so that ids can be followed through it on the host.
    rearranges: ClassVar[bool] = False

    def output_rows(self, *rows: Rows) -> Rows:
        return same_rows(*rows)

    def problem(self) -> str | None:
        """What is wrong with these options, for the graph to report under the layer's name."""
        return None

    def caution(self, ctx: Context, *xs: jax.Array) -> str | None:
        """What is suspect about this application, to be warned of after the layer's name."""
        return None


def same_rows(*rows: Rows) -> Rows:
    counts = [part.ids.shape[0] for part in rows]
    if any(count != counts[0] for count in counts):
        raise ValueError(f"its inputs must have the same number of rows, but have {counts}.")
    return rows[0]


def row_ids(count: int, axis_name: AxisName) -> jax.Array:
    """The places in the global batch of this device's `count` rows."""
    local = jnp.arange(count, dtype=jnp.int32)
    return local if axis_name is None else local + jax.lax.axis_index(axis_name) * count
