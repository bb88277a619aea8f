"""Reads from a step's jaxpr what XLA's CPU backend will hold in memory for the backward pass."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdl._util.types import Shaped
from jaxdl.kernels import logits
from jaxdl.kernels.inspection import calls_in, kernels_of

_WORTH_KEEPING_BYTES = 8 << 20
_LEAST_VALUES = 1 << 15


class Room(NamedTuple):
    """The variables that a step should give back, and its spare buffers."""

    kept: Sequence[core.Var] = ()
    spare_sizes: Sequence[int] = ()  # in values of float32
    last: core.Var | None = None  # what the backward pass computes last

    def types(self) -> list[Shaped]:
        spares = [jax.ShapeDtypeStruct((size,), np.float32) for size in self.spare_sizes]
        return [*map(_type, self.kept), *spares]


def room_for(closed: core.ClosedJaxpr) -> Room:
    """Room for what XLA stores for the backward pass, unless that is small in all.

    It stores the inputs and outputs of the convolutions that are trained, and what the backward
    pass's products, loops and recomputations read.
    """
    eqns = closed.jaxpr.eqns
    kernels = [kernel for e in eqns for kernel in kernels_of(e)]
    read_back = {id(k.inputs[0]) for k in kernels if k.op == "conv2d_backward_filter"}
    trained = [k for k in kernels if k.op == "conv2d" and id(k.inputs[0]) in read_back]
    convolved = {id(variable) for k in trained for variable in (k.inputs[0], k.output)}
    forward, backward = ([e for e in eqns if _is_backward(e) == side] for side in (False, True))
    readers = filter(_reads_whole_arrays, backward)
    wanted = convolved | {id(v) for e in readers for v in e.invars if _size(v) >= _LEAST_VALUES}
    kept, sizes = [], list(_chunks_of_logits(closed.jaxpr))
    for eqn, variable in ((e, v) for e in forward for v in e.outvars if id(v) in wanted):
        width = _type(variable).dtype.itemsize // 4
        if not width:  # the CPU works on half floats in wider copies, which would be kept as well
            continue
        if id(variable) in convolved or eqn.primitive.name == "scan" or kernels_of(eqn):
            kept.append(variable)
        else:
            sizes.append(_size(variable) * width)
    if 4 * (sum(map(_size, kept)) + sum(sizes)) <= _WORTH_KEEPING_BYTES:
        return Room()
    gradients = (v for e in reversed(backward) for v in e.outvars)
    last = next(v for v in gradients if _size(v) and jnp.issubdtype(_type(v).dtype, jnp.floating))
    return Room(kept, sizes, last)


def _chunks_of_logits(jaxpr: core.Jaxpr) -> Iterator[int]:
    """A large head holds a chunk and its gradient just when all the activations are held too."""
    for call in calls_in(jaxpr, "cpu"):
        if call.op == "head_with_gradients":
            x, kernel, *_ = call.input_shapes
            units = math.prod(kernel) // x[-1]
            yield from [min(logits.chunk_size(units), math.prod(x[:-1])) * units] * 2


def _type(variable: core.Var | core.Literal) -> Shaped:
    return cast(Shaped, variable.aval)


def _size(variable: core.Var | core.Literal) -> int:
    return math.prod(_type(variable).shape)


def _is_backward(eqn: core.JaxprEqn) -> bool:
    return "transpose(" in str(eqn.source_info.name_stack)


def _reads_whole_arrays(eqn: core.JaxprEqn) -> bool:
    """Other operations are fused with what comes before them, which is then never stored."""
    is_attention = any(kernel.op == "attention_backward" for kernel in kernels_of(eqn))
    return is_attention or eqn.primitive.name in ("dot_general", "scan", "checkpoint", "remat2")
