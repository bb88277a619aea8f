"""Equinox modules as layers. Equinox itself is imported only once there is a module."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax

from jaxdl.layers.base import Context, Layer, Params, State
from jaxdl.layers.wrapping import Wrapper


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Equinox(Wrapper):
    """Runs an Equinox module that is written for one example, and returns one array.

    Inputs of (batch, *shape) reach it a row at a time, as `shape`, under a `vmap` whose axis is
    named "batch". No axis is moved, so Equinox's convolutions want (batch, channels, ...).

    It starts from the weights that it holds, and is never changed. Its floating-point arrays are
    the params, under paths such as "layers/0/weight". Its other arrays, and what it keeps in an
    `eqx.nn.State`, are the state. `module` may be the pair that `eqx.nn.make_with_state` gives.

    It is put in inference mode whenever it is not training. An argument named `key` gets a key for
    each row; one named `state` gets the `eqx.nn.State`, which must be returned after the output;
    `inference`, and the arguments that `Flax` knows, are told the mode. `eqx.nn.BatchNorm` skips
    padding and spans all devices. Under a `compute_dtype` such as bfloat16, Equinox's `Linear` and
    convolutions multiply in it, and the rest stays float32. Masks are as for `Flax`: if the module
    removes the time axis, set `keeps_time=False`.
    """

    module: Any
    _: dataclasses.KW_ONLY
    keeps_time: bool = True
    _came_with_state: bool = dataclasses.field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        eqx, given = sys.modules.get("equinox"), self.module
        module, state = given if type(given) is tuple and len(given) == 2 else (given, None)
        if not (eqx and isinstance(module, eqx.Module) and isinstance(state, eqx.nn.State | None)):
            what = (
                f"the class {given.__name__}" if isinstance(given, type) else type(given).__name__
            )
            raise TypeError(
                "Equinox takes an instance of eqx.Module, or the (module, state) of "
                f"eqx.nn.make_with_state; got {what}. Wrap a function in Lambda, and a Flax module "
                "in Flax."
            )
        if not callable(module):
            raise TypeError(f"Equinox: {type(module).__name__} must define __call__.")
        from jaxdl.layers import equinox_trees

        object.__setattr__(self, "module", equinox_trees.holding(module, state))
        object.__setattr__(self, "_came_with_state", state is not None)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Equinox):
            return False
        same_options = (self.name, self.keeps_time) == (other.name, other.keeps_time)
        return same_options and (self.module is other.module or bool(self.module == other.module))

    __hash__ = Layer.__hash__

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        return self._held_variables()

    def module_from(self, params: Params, state: State) -> Any:
        """A copy of the module with these variables, which are the network's or this layer's own.

        If the layer was given `(module, state)`, this is such a pair. Otherwise
        `eqx.nn.State(copy)` is the trained state. The mode stays as it was given.
        """
        from jaxdl.layers import equinox_trees

        module = equinox_trees.with_variables(self.module, *self._own_variables(params, state))
        return equinox_trees.apart(module) if self._came_with_state else module

    def _held_variables(self) -> tuple[Params, State]:
        from jaxdl.layers import equinox_trees

        return equinox_trees.variables(self.module)

    def _run(
        self, params: Params, state: State, ctx: Context, xs: Sequence[jax.Array]
    ) -> tuple[jax.Array, State]:
        from jaxdl.layers import equinox_batches

        return equinox_batches.run(self.module, params, state, ctx, xs)
