"""Recurrent layers over (batch, time, features). Gates are ordered as in PyTorch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdl._util import masking, meshes
from jaxdl._util.types import Mask, PyTree
from jaxdl.kernels import columns
from jaxdl.layers.activations import ActivationLike, activate, activation_function, is_users
from jaxdl.layers.base import BuiltIn, Carry, Context, Params, Result, State
from jaxdl.layers.checks import check_choice, check_sizes, refuse_where
from jaxdl.layers.initializers import INITIALIZERS
from jaxdl.layers.sequences import expect_sequence, time_mask, without_time
from jaxdl.layers.weighted import Weighted, affine

Cells = tuple[jax.Array, ...]  # in the order of `Recurrent.carried`

GateInputs = jax.Array | tuple[jax.Array, jax.Array]
# On the CPU, large batches run faster with the cell's arrays as (features, batch), "by columns".

_LEAST_ROWS_FOR_COLUMNS = 16
_LEAST_STEPS_FOR_COLUMNS = 8  # with fewer, transposing the weights costs more than it saves


@dataclasses.dataclass(frozen=True)
class Recurrent(Weighted):
    """Runs a cell over time. A masked step leaves the carry as it was and comes out as zeros.

    A second input, (batch, units), is the initial hidden state.

    Attributes:
      return_sequences: give every step's output; with False, only the final hidden state.
      reverse: run from the last step to the first. Outputs stay in their places.
    """

    units: int
    _: dataclasses.KW_ONLY
    return_sequences: bool = True
    reverse: bool = False

    arity = (1, 2)
    whole_inputs = (1,)
    gates: ClassVar[int] = 1
    carried: ClassVar[tuple[str, ...]] = ("hidden",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, "units")

    def _gate_inputs(self, projected: jax.Array, recurrent: jax.Array) -> GateInputs:
        """What a step stores, given `x @ kernel + bias` and `h @ recurrent_kernel`."""
        return projected + recurrent

    def _cell(self, params: Params, carry: Cells, inputs: PyTree, axis: int) -> Cells:
        """The next carry, `h` first. The arrays have two axes, of which `axis` is the features'."""
        raise NotImplementedError

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        first, *others = jax.random.split(key, 1 + self.gates)
        params = self.new_affine(first, (expect_sequence(xs[0]), self.gates * self.units))
        square = (self.units, self.units)
        blocks = [INITIALIZERS["orthogonal"](k, square, jnp.float32) for k in others]
        return {**params, "recurrent_kernel": jnp.concatenate(blocks, axis=1)}, {}

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        if self.reverse:
            raise ValueError("it cannot be stepped: with reverse=True it starts at the last step.")
        if not self.return_sequences:
            raise ValueError(
                "it cannot be stepped: it does not keep the time axis. With return_sequences=True "
                "it takes the same params, and each step's output is that for the steps so far."
            )
        rows = xs[0].shape[0]
        carry = {name: jnp.zeros((rows, self.units), xs[0].dtype) for name in self.carried}
        return carry | {"started": jnp.zeros(rows, bool)} if len(xs) == 2 else carry

    def _resumed(self, ctx: Context, start: Cells, has_initial: bool) -> Cells:
        """The cells to go on from: those in `ctx.carry`, or for a first piece the initial state."""
        carry = ctx.carry or {}
        cells = [ctx.cast(carry[name]) for name in self.carried]
        if any(cell.shape != start[0].shape for cell in cells):
            raise ValueError(f"its carry must be {start[0].shape}, got {[c.shape for c in cells]}.")
        if has_initial:
            cells[0] = masking.fill(cells[0], carry["started"], start[0])
        elif "started" in carry:
            problem = "has no initial state yet. Pass all the inputs with the first piece."
            cells[0] = refuse_where(~carry["started"], cells[0], problem)
        return tuple(meshes.vary_like(cells, start[0]))

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        x, *initial = ctx.cast(xs)
        # A user's function may give NaN on padding, which must not get into the carry of any row.
        guarded = is_users(getattr(self, "nonlinearity", None))
        real = time_mask(ctx.mask if guarded else ctx.masks[0], x)
        x = masking.fill(x, real)
        zeros = jnp.zeros((len(x), self.units), x.dtype)
        zeros = meshes.vary_like(zeros, x, *jax.tree.leaves(params))
        if initial and initial[0].shape != zeros.shape:
            raise ValueError(f"its initial state must be {zeros.shape}, got {initial[0].shape}.")
        start = (zeros + initial[0] if initial else zeros, *[zeros] * (len(self.carried) - 1))
        if ctx.carry is not None:
            start = self._resumed(ctx, start, bool(initial))

        final, outputs = self._scan(params, ctx, start, x, real, guarded)
        mask = masking.combine(*ctx.masks)
        carry = ctx.carry and {**ctx.carry, **dict(zip(self.carried, final, strict=True))}
        if carry and initial:
            carry["started"] = jnp.ones(len(zeros), bool)
        if self.return_sequences:
            return Result(outputs, mask=mask, carry=carry)
        return Result(final[0], mask=masking.combine(*map(without_time, ctx.masks)))

    def _scan(
        self, params: Params, ctx: Context, start: Cells, x: jax.Array, real: Mask, guarded: bool
    ) -> tuple[Cells, jax.Array]:
        """The last carry, and each step's output as (batch, time, units)."""
        rows, steps = x.shape[:2]
        by_columns = (
            jax.default_backend() == "cpu"
            and x.dtype.itemsize >= 4
            and rows >= _LEAST_ROWS_FOR_COLUMNS
            and steps >= _LEAST_STEPS_FOR_COLUMNS
        )
        axis = 0 if by_columns else 1
        turn = jnp.transpose if by_columns else jnp.asarray
        if by_columns:
            names = "kernel", "recurrent_kernel"
            from_input, from_hidden = (columns.product_with(ctx.cast(params[n])) for n in names)
        else:
            x = affine(params, x)  # for all steps in one product

        # Recomputing the gates in the backward pass costs less than storing each of them.
        cell = jax.checkpoint(functools.partial(self._cell, axis=axis), prevent_cse=False)

        def step(carry: Cells, inputs: tuple[jax.Array, Mask]) -> tuple[Cells, jax.Array]:
            x, real = inputs

            def where_real(new: jax.Array, other: jax.Array | int) -> jax.Array:
                return new if real is None else jnp.where(jnp.expand_dims(real, axis), new, other)

            if by_columns:
                x, recurrent = _plus(from_input(x), params["bias"], axis), from_hidden(carry[0])
            else:  # cast within the loop, so that the gradients add up over time in float32
                recurrent = carry[0] @ ctx.cast(params["recurrent_kernel"])
            gates = self._gate_inputs(x, recurrent)
            if guarded:
                gates = jax.tree.map(lambda gate: where_real(gate, 1), gates)
            new = cell(params, carry, gates)
            return tuple(map(where_real, new, carry)), where_real(new[0], 0)

        inputs = jnp.moveaxis(x, 0, 2 - axis), None if real is None else real.T
        # By rows, unrolling lets one step's weight gradients run beside the next step.
        unroll = 1 if by_columns else 2
        final, outputs = lax.scan(
            step, tuple(map(turn, start)), inputs, reverse=self.reverse, unroll=unroll
        )
        return tuple(map(turn, final)), jnp.moveaxis(outputs, 2 - axis, 0)


def _plus(x: jax.Array, bias: jax.Array, axis: int) -> jax.Array:
    """In float32, as in `add_bias`."""
    return (masking.at_least_float32(x) + jnp.expand_dims(bias, 1 - axis)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class SimpleRNN(Recurrent):
    """`h = nonlinearity(x @ kernel + bias + h @ recurrent_kernel)`.

    (batch, time, features) -> (batch, time, units), or without `return_sequences` (batch, units).
    """

    _: dataclasses.KW_ONLY
    nonlinearity: ActivationLike = "tanh"

    def __post_init__(self) -> None:
        super().__post_init__()
        activation_function(self.nonlinearity)

    def _cell(self, params: Params, carry: Cells, inputs: jax.Array, axis: int) -> Cells:
        hidden = activate(self.nonlinearity, jnp.moveaxis(inputs, axis, 1))
        return (jnp.moveaxis(hidden, 1, axis),)


@dataclasses.dataclass(frozen=True)
class LSTM(Recurrent):
    """Long short-term memory: (batch, time, features) -> (batch, time, units).

        i, f, g, o = split(x @ kernel + bias + h @ recurrent_kernel, 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    The bias of `f` starts at `forget_bias`. Without `return_sequences` it gives the last `h`.

    Example:
      >>> from jaxdl import Sequential
      >>> net = Sequential([LSTM(16, return_sequences=False)])
      >>> net.summary(jnp.zeros((8, 20, 3))).nodes[-1].shape
      (8, 16)
    """

    _: dataclasses.KW_ONLY
    forget_bias: float = 1.0

    gates = 4
    carried = ("hidden", "cell")

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        params, state = super().init(key, *xs)
        bias = params["bias"].at[self.units : 2 * self.units].set(self.forget_bias)
        return {**params, "bias": bias}, state

    def _cell(self, params: Params, carry: Cells, inputs: jax.Array, axis: int) -> Cells:
        i, f, g, o = jnp.split(inputs, 4, axis)
        memory = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(memory), memory


@dataclasses.dataclass(frozen=True)
class GRU(Recurrent):
    """A gated recurrent unit: (batch, time, features) -> (batch, time, units).

    x_r, x_z, x_n = split(x @ kernel + bias, 3)
    h_r, h_z, h_n = split(h @ recurrent_kernel, 3)
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    h = (1 - z) * tanh(x_n + r * (h_n + recurrent_bias)) + z * h
    """

    gates = 3

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        params, state = super().init(key, *xs)
        return {**params, "recurrent_bias": jnp.zeros(self.units, jnp.float32)}, state

    def _gate_inputs(self, projected: jax.Array, recurrent: jax.Array) -> GateInputs:
        return projected, recurrent

    def _cell(self, params: Params, carry: Cells, inputs: Cells, axis: int) -> Cells:
        (hidden,), (projected, recurrent) = carry, inputs
        x_reset, x_update, x_new = jnp.split(projected, 3, axis)
        h_reset, h_update, h_new = jnp.split(recurrent, 3, axis)
        reset, update = jax.nn.sigmoid(x_reset + h_reset), jax.nn.sigmoid(x_update + h_update)
        new = jnp.tanh(x_new + reset * _plus(h_new, params["recurrent_bias"], axis))
        return ((1 - update) * new + update * hidden,)


_MERGES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "concat": lambda a, b: jnp.concatenate([a, b], axis=-1),
    "add": jnp.add,
    "product": jnp.multiply,
    "average": lambda a, b: (a + b) / 2,
}


@dataclasses.dataclass(frozen=True)
class Bidirectional(BuiltIn):
    """Runs two copies of a recurrent layer, `forward` and `backward`, and merges their outputs.

    `merge` is "concat", "add", "product" or "average". For one vector per sequence give the layer
    `return_sequences=False`: at the last step the backward copy has seen only that step.

    (batch, time, features) -> (batch, time, units), or `2 * units` with "concat".
    """

    layer: Recurrent
    _: dataclasses.KW_ONLY
    merge: str = "concat"

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Recurrent):
            raise TypeError(
                f"Bidirectional takes a SimpleRNN, LSTM or GRU, got {type(self.layer).__name__}."
            )
        check_choice(self, "merge", _MERGES)

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        forward, backward = (self.layer.init(k, *xs)[0] for k in jax.random.split(key))
        return {"forward": forward, "backward": backward}, {}

    def init_carry(self, max_length: int | None, *xs: jax.ShapeDtypeStruct) -> Carry:
        raise ValueError("it cannot be stepped: its backward copy starts at the last step.")

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        forward, backward = (
            dataclasses.replace(self.layer, reverse=reverse).apply(params[name], {}, ctx, *xs)
            for name, reverse in (("forward", False), ("backward", True))
        )
        return Result(_MERGES[self.merge](forward.y, backward.y), mask=forward.mask)

    def penalty(self, params: Params) -> jax.Array | float:
        return self.layer.penalty(params)
