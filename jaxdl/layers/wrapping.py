"""What the layers that wrap another library's module have in common."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxdl._util import paths
from jaxdl._util.masking import combine
from jaxdl._util.text import listing
from jaxdl.kernels.swapping.accelerating import run_swapped
from jaxdl.layers.base import Context, Layer, Params, Result, State
from jaxdl.layers.sequences import without_time

# Arguments of `__call__` that name the mode, and their value in training.
MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Wrapper(Layer):
    """A layer that runs a module, with its convolutions and pools as under `kernels.accelerate`."""

    if TYPE_CHECKING:  # each subclass declares these fields, in the order of its own signature
        module: object
        keeps_time: bool = dataclasses.field(default=True, kw_only=True)

    def _held_variables(self) -> tuple[Params, State] | None:
        """The weights that the module came with; None if it has yet to be initialised."""
        raise NotImplementedError

    def _run(
        self, params: Params, state: State, ctx: Context, xs: Sequence[jax.Array]
    ) -> tuple[jax.Array, State]:
        """The module's output for a batch, and its new state."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.module).__name__})"

    def apply(self, params: Params, state: State, ctx: Context, *xs: jax.Array) -> Result:
        call = functools.partial(self._run, params, state, ctx, xs)
        # An eager call stays one, so that hooks and debuggers within the module see real arrays.
        is_traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves((params, xs)))
        y, state = run_swapped(call) if is_traced and not ctx.forward_mode else call()
        if isinstance(y, jax.Array) and jnp.issubdtype(y.dtype, jnp.floating):
            y = ctx.cast(y)
        if self.keeps_time:
            return Result(y, state=state)
        return Result(y, state=state, mask=combine(*map(without_time, ctx.masks)))

    def _own_variables(self, params: Params, state: State) -> tuple[Params, State]:
        """This layer's variables, given those or the whole network's."""
        if not isinstance(params, Mapping) or not isinstance(state, Mapping):
            raise TypeError(
                "module_from takes the dicts params and state, as in module_from(result.params, "
                f"result.state); got {type(params).__name__} and {type(state).__name__}."
            )
        if any(re.search(r"(^|/)lora/.*_[ab]$", path) for path in paths.flatten(params)):
            raise ValueError("module_from: these params have adapters. Call merge_lora() first.")
        held = self._held_variables()
        if place := self._place_in(params, held):
            params, state = paths.get(params, place), paths.get(state, place)
        for name, wanted, given in zip(
            ("params", "state"), held or (), (params, state), strict=False
        ):
            if differences := paths.shape_differences(wanted, given):
                raise ValueError(
                    f"module_from: this does not fit the {name} of {self!r}: "
                    f"{listing(differences)}. Pass the params and the state of this layer, as in "
                    "params['its name'] and state.get('its name', {})."
                )
        return params, state

    def _place_in(self, params: Params, held: tuple[Params, State] | None) -> str | None:
        """The layer's path in a network's `params`, by its name or its shapes; or None."""
        name = re.escape(self.name) if self.name else rf"{type(self).__name__.lower()}_\d+"
        places = list(_places(params))
        if held is not None:
            if not paths.shape_differences(held[0], params):
                return None
            places = [p for p in places if _same_shapes(held[0], paths.get(params, p))]
        named = [place for place in places if re.fullmatch(name, place.rpartition("/")[2])]
        places = named if held is None or (self.name and named) else places
        if len(places) > 1:
            raise ValueError(
                f"module_from: {self!r} could be any of {listing(places)}. Pass the variables of "
                f"one, as in params[{places[0]!r}] and state.get({places[0]!r}, {{}})."
            )
        return places[0] if places else None


def _places(tree: Params) -> Iterator[str]:
    """The path of every dict within `tree`."""
    for name, part in tree.items():
        if isinstance(part, Mapping):
            yield from (name, *(f"{name}/{inner}" for inner in _places(dict(part))))


def _same_shapes(wanted: Params, given: Params) -> bool:
    return wanted.keys() == given.keys() and not paths.shape_differences(wanted, given)


def nested(leaves: Mapping[str, jax.Array]) -> Params:
    """Nested dicts, from arrays by path."""
    tree: Params = {}
    for path, leaf in leaves.items():
        tree = paths.put(tree, path, leaf)
    return tree
