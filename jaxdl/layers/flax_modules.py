"""Flax modules, Linen or NNX, as layers."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import flax
import jax
import jax.numpy as jnp
from flax import linen

from jaxdl import kernels
from jaxdl._util import paths
from jaxdl._util.text import listing
from jaxdl._util.types import Key, PyTree
from jaxdl._util.warning import warn
from jaxdl.layers.base import Context, Layer, Params, State
from jaxdl.layers.core import survivors
from jaxdl.layers.normalization import ONE_FEATURE, ONE_ROW, sees_one_row
from jaxdl.layers.wrapping import MODE_ARGUMENTS, Wrapper, nested

if TYPE_CHECKING:
    from flax import nnx

# The arguments of a call to a part of a module.
Args: TypeAlias = Sequence[PyTree]
Kwargs: TypeAlias = Mapping[str, PyTree]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Flax(Wrapper):
    """Runs a Linen or NNX module, whose `__call__` returns one array.

    An NNX module starts from the weights that it holds, and is never changed. A Linen module is
    initialised, unless `variables` (`{"params": ..., "batch_stats": ...}`) are given.

    An argument named `train`, `training`, `is_training`, `deterministic` or `use_running_average`
    is told the mode. Flax's own BatchNorm and Dropout inside the module are replaced by jaxdl's,
    so that they too ignore padding and the number of devices, and its convolutions and pools run
    as under `kernels.accelerate`. Masked time steps reach the module as zeros; if it removes the
    time axis, set `keeps_time=False`. A module that lets padding into its result in another way
    gets a warning.
    """

    module: Any
    _: dataclasses.KW_ONLY
    variables: Mapping[str, PyTree] | None = dataclasses.field(default=None, repr=False)
    keeps_time: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.module, linen.Module):
            return
        nnx = _import_nnx(self.module)
        if not isinstance(self.module, nnx.Module):
            raise TypeError(f"Flax takes a Linen or NNX module instance, got {self.module!r}.")
        if self.variables is not None:
            raise TypeError("Flax: an NNX module holds its own weights; leave out variables=.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Flax) or other.variables is not self.variables:
            return False
        return all(getattr(self, n) == getattr(other, n) for n in ("module", "name", "keeps_time"))

    __hash__ = Layer.__hash__

    def init(self, key: jax.Array, *xs: jax.ShapeDtypeStruct) -> tuple[Params, State]:
        if not isinstance(self.module, linen.Module):
            return _nnx_variables(self.module)

        def fresh(key: jax.Array) -> PyTree:
            zeros = (jnp.zeros(x.shape, x.dtype) for x in xs)
            return self.module.init(key, *zeros, **self._mode(train=False))

        if self.variables is None:
            variables = fresh(key)
        else:
            variables = self.variables
            if differences := paths.shape_differences(jax.eval_shape(fresh, key), variables):
                raise ValueError(f"variables= do not fit the module: {listing(differences)}.")
        return _linen_variables(variables)

    def module_from(self, params: Params, state: State) -> Any:
        """A copy of the module with these variables, which are the network's or this layer's own.

        A Linen module comes back bound, so it can be called, and has `.variables` and `.unbind()`.
        An NNX module stays in the mode in which it was given.
        """
        params, state = self._own_variables(params, state)
        if isinstance(self.module, linen.Module):
            return self.module.bind({"params": params, **state})
        return _nnx_with(self.module, params, state)

    def _held_variables(self) -> tuple[Params, State] | None:
        if not isinstance(self.module, linen.Module):
            return _nnx_variables(self.module)
        return None if self.variables is None else _linen_variables(self.variables)

    def _run(
        self, params: Params, state: State, ctx: Context, xs: Sequence[jax.Array]
    ) -> tuple[jax.Array, State]:
        run = _run_linen if isinstance(self.module, linen.Module) else _run_nnx
        return run(self.module, params, state, ctx, xs, self._mode(ctx.train))

    def _mode(self, train: bool) -> dict[str, bool]:
        arguments = inspect.signature(self.module.__call__).parameters
        # Linen refuses an option that is given both here and to the constructor.
        is_linen = isinstance(self.module, linen.Module)
        return {
            name: train == in_training
            for name, in_training in MODE_ARGUMENTS.items()
            if name in arguments and not (is_linen and getattr(self.module, name, None) is not None)
        }


def _import_nnx(module: object) -> ModuleType:
    """Only when it is needed: it is slow, and uses private names that a newer JAX may lack."""
    try:
        return importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{type(module).__name__} is not an instance of a Linen module, and flax.nnx of Flax "
            f"{flax.__version__} cannot be imported beside JAX {jax.__version__} ({error}). For "
            "NNX, upgrade Flax or install an older JAX: up to Flax 0.12.12 that is "
            'pip install "jax<0.12.2" "jaxlib<0.12.2". Linen and the rest of jaxdl need neither.'
        ) from error


def _plain(tree: PyTree) -> PyTree:
    if isinstance(tree, Mapping):
        return {str(name): _plain(value) for name, value in tree.items()}
    return jax.tree.map(jnp.asarray, tree)


def _linen_variables(variables: Mapping[str, PyTree]) -> tuple[Params, State]:
    state = _plain(variables)
    return state.pop("params", {}), state


def _run_linen(
    module: Any,
    params: Params,
    state: State,
    ctx: Context,
    xs: Sequence[jax.Array],
    mode: dict[str, bool],
) -> tuple[jax.Array, State]:
    def intercept(
        call: Callable[..., PyTree],
        args: Args,
        kwargs: Kwargs,
        context: linen.module.InterceptorContext,
    ) -> PyTree:
        inner = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if type(inner) is linen.BatchNorm and _is_ours(inner, ctx, xs, args, kwargs):
            vectors = {**inner.variables.get("params", {}), **inner.variables["batch_stats"]}
            result = _batch_norm(inner, ctx, args[0], vectors)
            inner.put_variable("batch_stats", "mean", result.running_mean)
            inner.put_variable("batch_stats", "var", result.running_var)
            return result.out
        if type(inner) is linen.LayerNorm and args:
            _check_layer_norm(inner, ctx, args[0].shape[-1])
        if type(inner) is linen.Dropout and _is_ours(inner, ctx, xs, args, kwargs):
            return _dropout(inner, ctx, args[0], inner.make_rng(inner.rng_collection))
        return call(*args, **kwargs)

    with linen.intercept_methods(intercept):
        y, changed = module.apply(
            {"params": params, **state},
            *xs,
            rngs=None if ctx.key is None else {"params": ctx.key},  # every stream falls back on it
            mutable=list(state),
            **mode,
        )
    return y, _plain(changed)


def _nnx_leaves(module: "nnx.Module") -> dict[str, "nnx.Variable"]:
    """The module's variables by path, without its random streams."""
    from flax import nnx

    flat = nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState)))
    return {"/".join(map(str, keys)): leaf for keys, leaf in flat if isinstance(leaf, nnx.Variable)}


def _nnx_variables(module: "nnx.Module") -> tuple[Params, State]:
    from flax import nnx

    found: dict[bool, dict[str, jax.Array]] = {True: {}, False: {}}
    for path, variable in _nnx_leaves(module).items():
        if variable.get_value() is not None:
            found[isinstance(variable, nnx.Param)][path] = jnp.asarray(variable.get_value())
    return nested(found[True]), nested(found[False])


def _nnx_with(original: "nnx.Module", params: Params, state: State) -> "nnx.Module":
    """A copy of the module that holds these variables."""
    from flax import nnx

    module = nnx.clone(original, variables=True)
    values = {**paths.flatten(params), **paths.flatten(state)}
    for path, variable in _nnx_leaves(module).items():
        if variable.get_value() is not None:
            variable.set_value(jnp.asarray(values[path]))
    return module


def _run_nnx(
    original: Any,
    params: Params,
    state: State,
    ctx: Context,
    xs: Sequence[jax.Array],
    mode: dict[str, bool],
) -> tuple[jax.Array, State]:
    from flax import nnx

    class BatchNorm(nnx.BatchNorm):
        def __call__(self, *args: PyTree, **kwargs: PyTree) -> jax.Array:
            if not _is_ours(self, ctx, xs, args, kwargs):
                return super().__call__(*args, **kwargs)
            held = {name: getattr(self, name) for name in ("scale", "bias", "mean", "var")}
            vectors = {name: value[...] for name, value in held.items() if value is not None}
            result = _batch_norm(self, ctx, args[0], vectors)
            self.mean[...], self.var[...] = result.running_mean, result.running_var
            return result.out

    class Dropout(nnx.Dropout):
        def __call__(self, *args: PyTree, **kwargs: PyTree) -> jax.Array:
            if not _is_ours(self, ctx, xs, args, kwargs):
                return super().__call__(*args, **kwargs)
            return _dropout(self, ctx, args[0], next(keys))

    def fresh_keys() -> Iterator[Any]:
        key = ctx.key
        while key is not None:
            key, subkey = jax.random.split(key)
            yield subkey
        while True:
            yield None

    keys = fresh_keys()
    module = _nnx_with(original, params, state)
    module.train() if ctx.train else module.eval()
    for _, part in nnx.iter_graph(module):
        if isinstance(part, nnx.RngKey) and ctx.key is not None:
            part.set_value(jax.random.split(next(keys), part.shape))
        elif type(part) is nnx.LayerNorm:
            _check_layer_norm(part, ctx, part.num_features)
        elif type(part) in (nnx.BatchNorm, nnx.Dropout):
            part.__class__ = BatchNorm if type(part) is nnx.BatchNorm else Dropout
    y = module(*xs, **mode)
    after = _nnx_leaves(module)
    new_state = jax.tree.map_with_path(lambda at, _: after[paths.path_of(at)].get_value(), state)
    return y, new_state


def _is_ours(inner: Any, ctx: Context, xs: Sequence[jax.Array], args: Args, kwargs: Kwargs) -> bool:
    """Whether this is an ordinary training call of a BatchNorm or Dropout, on the batch's rows."""
    off = "use_running_average" if hasattr(inner, "momentum") else "deterministic"
    given = args[1] if len(args) > 1 else kwargs.get(off)
    if not args or (getattr(inner, off) if given is None else given):
        return False
    x = args[0]
    if x.ndim < 2 or x.shape[0] != xs[0].shape[0] or kwargs.get("mask") is not None:
        return False
    if off == "deterministic":
        return 0 < inner.rate < 1 and not inner.broadcast_dims
    return inner.axis in (-1, x.ndim - 1)


def _check_layer_norm(
    inner: "linen.LayerNorm | nnx.LayerNorm", ctx: Context, features: int
) -> None:
    if ctx.train and features == 1 and inner.reduction_axes == -1:
        warn(f"A LayerNorm in layer {ctx.path!r} {ONE_FEATURE}")


def _batch_norm(
    inner: "linen.BatchNorm | nnx.BatchNorm",
    ctx: Context,
    x: jax.Array,
    vectors: Mapping[str, jax.Array],
) -> kernels.BatchNormResult:
    if sees_one_row(ctx, x):
        warn(f"A BatchNorm in layer {ctx.path!r} {ONE_ROW}")
    mask = ctx.mask
    if mask is not None and mask.shape != x.shape[:-1][: mask.ndim]:
        mask = ctx.row_mask
    return kernels.batch_norm(
        x,
        vectors.get("scale", jnp.ones_like(vectors["mean"])),
        vectors.get("bias", jnp.zeros_like(vectors["mean"])),
        vectors["mean"],
        vectors["var"],
        train=True,
        epsilon=inner.epsilon,
        momentum=inner.momentum,
        mask=mask,
        axis_name=ctx.axis_name,
        forward_mode=ctx.forward_mode,
    )


def _dropout(
    inner: "linen.Dropout | nnx.Dropout", ctx: Context, x: jax.Array, key: Key | None
) -> jax.Array:
    kept = survivors(dataclasses.replace(ctx, key=key), x, inner.rate)
    return jnp.where(kept, x / (1 - inner.rate), 0)
