"""Adds low-rank adapters to a network and its params, and merges them into the kernels."""

import math
import numbers
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxdl._util import paths
from jaxdl.layers.base import Layer, Params, State
from jaxdl.layers.checks import is_size
from jaxdl.network.adapters import LORA, Adapters
from jaxdl.network.executor import blame
from jaxdl.network.graph import Graph


def adapt(
    net: Graph,
    params: Params,
    state: State,
    globs: Sequence[str],
    *,
    rank: int,
    alpha: float | None,
    seed: int,
) -> tuple[Graph, Params]:
    """See `Model.lora`."""
    if not globs:
        raise ValueError("lora takes globs of the kernels to adapt, such as '*/query/kernel'.")
    if not is_size(rank):
        raise ValueError(f"rank must be a positive int, got {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise ValueError(f"alpha must be a positive number, got {alpha!r}.")
    if _has_adapters(net):
        raise ValueError("This model has adapters already. Call merge_lora() first.")
    layers = {owner: own for owner in net.plan.owners if (own := paths.get(params, owner))}
    kernels = {
        f"{owner}/{path}": (owner, path)
        for owner, own in layers.items()
        for path, leaf in paths.flatten(own).items()
        if jnp.ndim(leaf) >= 2 and not path.endswith(("embedding", "bias"))
    }
    chosen = [kernels[path] for path in paths.select(kernels, globs, "kernel")]

    adapters = {}
    adapted: Params = {}  # without the params of layers that were cut off
    for number, (owner, own) in enumerate(layers.items()):
        own_state = paths.get(state, owner)
        adapters[owner] = Adapters(
            kernels=tuple(path for layer, path in chosen if layer == owner),
            base=tuple(sorted({*own, *own_state})),
            rank=int(rank),
            scale=1.0 if alpha is None else float(alpha / rank),
            # A layer with a state, such as a batch norm, would change it in training mode.
            train_mode=not (net.plan.owners[owner].frozen or own_state),
        )
        if adapters[owner].kernels:
            if LORA in own:
                raise ValueError(f"{owner!r} has a param named {LORA!r} of its own. Rename it.")
            own = adapters[owner].init(jax.random.fold_in(jax.random.key(seed), number), own)
        adapted = paths.put(adapted, owner, own)
    return _with_adapters(net, adapters), adapted


def merge(net: Graph, params: Params) -> tuple[Graph, Params]:
    """See `Model.merge_lora`."""
    if not _has_adapters(net):
        raise ValueError("This model has no adapters to merge. lora() adds them.")
    for owner, step in net.plan.owners.items():
        if step.adapters and step.adapters.kernels:
            with blame(owner, step.layer):
                params = paths.put(params, owner, step.adapters.merged(paths.get(params, owner)))
    return _with_adapters(net, {}), params


def _with_adapters(net: Graph, adapters: Mapping[str, Adapters]) -> Graph:
    """With these in place of all that it has, within nested networks too."""

    def plain(layer: Layer | Graph) -> Layer | Graph:
        adapted = isinstance(layer, Graph) and _has_adapters(layer)
        return _with_adapters(layer, {}) if isinstance(layer, Graph) and adapted else layer

    nodes = {name: (plain(node[0]), *node[1:]) for name, node in net.nodes.items()}
    return net._rebuilt(net.inputs, nodes, net.outputs, net._frozen, adapters)


def _has_adapters(net: Graph) -> bool:
    return any(step.adapters for step in net.plan.steps)
