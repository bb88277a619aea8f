"""Graph and Sequential."""

import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxdl._util import paths
from jaxdl._util.text import listing
from jaxdl._util.types import AxisName, DTypeLike, PyTree
from jaxdl.data.dataset import as_dataset
from jaxdl.data.matching import GroupLike
from jaxdl.data.types import Batch, Inputs
from jaxdl.layers.activations import ActivationLike
from jaxdl.layers.base import KEEP, Carry, Keep, Layer, Params, State
from jaxdl.layers.initializers import InitializerLike
from jaxdl.layers.weighted import check_defaults
from jaxdl.network import carry as carrying
from jaxdl.network import (
    executor,
    feeding,
    freezing,
    objective,
    plan,
    shapes,
    summary,
    surgery,
    wiring,
)
from jaxdl.network.adapters import Adapters
from jaxdl.network.plan import Node, Nodes


class _Options(TypedDict, total=False):
    compute_dtype: DTypeLike | None
    remat: str | Iterable[str]
    activation: ActivationLike | None
    kernel_init: InitializerLike | None
    l1: float | None
    l2: float | None
    name: str | None


@struct.dataclass
class Forward:
    """What `Graph.forward` returns.

    Attributes:
      outputs: an array, or a dict of them if the network has several outputs.
      state: the new state.
      activations: the value of every input and node, by path.
      masks: the mask of each of these, row padding included; None where there is none.
    """

    outputs: PyTree
    state: State
    activations: dict[str, jax.Array]
    masks: dict[str, jax.Array | None]


class Graph:
    """An immutable description of a network with named inputs, nodes and outputs.

    Args:
      inputs: the inputs' names.
      nodes: for each name, in any order, `(layer or network, *names that it reads)`. A node inside
        a nested network can be read as "outer/inner".
      outputs: the nodes that are returned. Those that are `Output` or `Loss` layers are scored.
      compute_dtype: such as `jnp.bfloat16`. Params stay float32, and norms and losses use at least
        float32.
      remat: globs of layers or nested networks whose insides are recomputed in the backward pass
        and not stored.
      activation, kernel_init, l1, l2: defaults for the layers that have these options and leave
        them unset.
      name: its name as a layer of a `Sequential`.

    Example:
      >>> from jaxdl import layers as L
      >>> net = Graph(
      ...     inputs=["user", "context"],
      ...     nodes={
      ...         "embedded": (L.Embedding(1000, 8), "user"),
      ...         "merged": (L.Merge(), "embedded", "context"),
      ...         "click": (L.Output(1, loss="binary_cross_entropy"), "merged"),
      ...     },
      ...     outputs=["click"],
      ... )
      >>> net.summary({"user": [3, 7], "context": [[0.5, 1.0], [2.0, 0.0]]}).total_params
      8011
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    compute_dtype: np.dtype | None
    remat: tuple[str, ...]
    name: str | None
    _nesting: wiring.Nesting
    _nodes: dict[str, Node]
    _defaults: dict[str, object]
    _frozen: tuple[str, ...] = ()
    _adapters: Mapping[str, Adapters] = types.MappingProxyType({})

    def __init__(
        self,
        inputs: Sequence[str],
        nodes: Mapping[str, Sequence[object]],
        outputs: Sequence[str],
        *,
        compute_dtype: DTypeLike | None = None,
        remat: str | Iterable[str] = (),
        activation: ActivationLike | None = None,
        kernel_init: InitializerLike | None = None,
        l1: float | None = None,
        l2: float | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(nodes, Mapping):
            raise TypeError(
                f"nodes must be a dict of name: (layer, 'input name', ...), got "
                f"{type(nodes).__name__}. For a list of layers use Sequential."
            )
        check_defaults(activation, kernel_init, l1, l2)
        if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
            raise ValueError(f"compute_dtype must be a floating-point dtype, got {compute_dtype}.")
        defaults = {"activation": activation, "kernel_init": kernel_init, "l1": l1, "l2": l2}
        vars(self).update(
            inputs=paths.as_globs(inputs),
            outputs=paths.as_globs(outputs),
            compute_dtype=None if compute_dtype is None else jnp.dtype(compute_dtype),
            remat=paths.as_globs(remat),
            name=name,
            _nodes={key: tuple(n) if isinstance(n, list) else n for key, n in nodes.items()},
            _frozen=self._frozen,
            _adapters=dict(self._adapters),
            _defaults={key: value for key, value in defaults.items() if value is not None},
        )
        wiring.check(self.inputs, self.nodes, self.outputs)
        layers = [layer for layer, *_ in self.nodes.values()]
        inner = [layer._nesting for layer in layers if isinstance(layer, Graph)]
        vars(self)["_nesting"] = wiring.nesting(layers, inner)
        if self._nesting.order_matters or self.remat or self._frozen or self._adapters:
            wiring.check_plan(self.plan)

    @functools.cached_property
    def plan(self) -> plan.Plan:
        """Built when first needed: a network that is only nested in another needs none."""
        return plan.build(self, self._frozen, self._adapters, isinstance(self, Sequential))

    @property
    def nodes(self) -> Mapping[str, Node]:
        """For each name, `(layer or network, *names that it reads)`."""
        return types.MappingProxyType(self._nodes)

    @property
    def defaults(self) -> Mapping[str, object]:
        """Those of `activation`, `kernel_init`, `l1` and `l2` that were given."""
        return types.MappingProxyType(self._defaults)

    def init(self, key: jax.Array, inputs: Inputs) -> tuple[Params, State]:
        """Fresh `(params, state)`. Sizes are inferred from sample inputs or `ShapeDtypeStruct`s."""
        if isinstance(key, int):
            raise TypeError(f"init takes a key, such as jax.random.key({key}), not an int.")
        values = shapes.abstract_inputs(self.plan, feeding.as_batch(inputs))
        params, state = (
            # A user's layer may give plain numbers.
            {name: jax.tree.map(jnp.asarray, own) for name, own in tree.items()}
            for tree in executor.initialize(self.plan, key, values)[:2]
        )
        return params, state

    def apply(
        self,
        params: Params,
        state: State,
        inputs: Inputs,
        *,
        train: bool = False,
        key: jax.Array | None = None,
        masks: GroupLike = None,
        axis_name: AxisName = None,
        forward_mode: bool = False,
    ) -> tuple[PyTree, State]:
        """`(outputs, new state)`. Outputs are logits: an array, or a dict if there are several.

        Args:
          inputs: an array, a list by position, a dict by name, or a MultiDataSet.
          train: use batch statistics and dropout.
          key: needed by layers that draw random numbers.
          masks: for the inputs, in the same forms; each (batch,) or (batch, time).
          axis_name: the `pmap` or `shard_map` axis over which the batch is split.
          forward_mode: avoid `custom_vjp`, so that `jax.jvp` works.
        """
        run = objective.forward(
            self.plan,
            params,
            state,
            feeding.as_batch(inputs, masks),
            train=train,
            key=key,
            axis_name=axis_name,
            forward_mode=forward_mode,
        )
        return objective.outputs(self.plan, run), run.state

    def forward(
        self,
        params: Params,
        state: State,
        inputs: Inputs,
        *,
        train: bool = False,
        key: jax.Array | None = None,
        masks: GroupLike = None,
        axis_name: AxisName = None,
        forward_mode: bool = False,
    ) -> Forward:
        """As `apply`, with every node's activation and mask. Under `jit`, unused ones are free."""
        run = objective.forward(
            self.plan,
            params,
            state,
            feeding.as_batch(inputs, masks),
            train=train,
            key=key,
            axis_name=axis_name,
            forward_mode=forward_mode,
            keep_all=True,
        )
        values = objective.named_values(self.plan, run)
        return Forward(
            objective.outputs(self.plan, run),
            run.state,
            {name: value.y for name, value in values.items()},
            {name: value.real for name, value in values.items()},
        )

    def loss(
        self,
        params: Params,
        state: State,
        batch: Batch,
        *,
        train: bool = True,
        key: jax.Array | None = None,
        axis_name: AxisName = None,
        forward_mode: bool = False,
    ) -> tuple[jax.Array, State]:
        """`(loss, new state)` for a MultiDataSet or `(inputs, labels)`.

        Each output adds its `loss_weight` times `sum(weight * loss) / sum(weight)` over its
        unmasked entries; the layers add their own terms and penalties. With `axis_name` this is the
        loss of the global batch, and the `pmean` of its gradient is that batch's gradient.
        """
        batch = as_dataset(batch)
        freezing.confirm(self.plan, params)
        run = objective.forward(
            self.plan,
            params,
            state,
            batch,
            train=train,
            key=key,
            axis_name=axis_name,
            forward_mode=forward_mode,
        )
        return objective.total_loss(self.plan, params, run, batch, axis_name), run.state

    def init_carry(self, inputs: Inputs, max_length: int | None = None) -> Carry:
        """What `step` starts from, for as many rows as `inputs`: zeros, and empty caches.

        It is nested dicts by layer, like `state`, and every array leads with the rows. A layer that
        cannot take a sequence in pieces is refused by name.

        Args:
          inputs: like those of a piece; only their shapes are read.
          max_length: the most unmasked steps that a row will get, which sizes attention's caches.
            By default it is that of the network's `PositionEmbedding`. Windows need none.
        """
        return carrying.init_carry(self.plan, feeding.as_batch(inputs), max_length)

    def step(
        self, params: Params, state: State, carry: Carry, inputs: Inputs, masks: GroupLike = None
    ) -> tuple[PyTree, Carry]:
        """`(outputs, next carry)` for the next piece of a sequence, of any number of time steps.

        The outputs of the pieces, joined, are what `apply` gives for the pieces and masks, joined.
        A row that overruns a cache raises, or under `jit` gets NaN from there on.

        What leads only to attention's memory or to an initial state comes whole with the first
        piece. After that, a dict of inputs may leave it out.
        """
        batch = feeding.as_batch(inputs, masks)
        run, carry = carrying.step(self.plan, params, state, carry, batch)
        return objective.outputs(self.plan, run), carry

    def freeze(self, *globs: str) -> Self:
        """A copy whose matching layers, or params, bypass the optimiser.

        They get no gradient and add no penalty. Gradients still flow through them. A frozen layer
        runs in inference mode, and freezing a tied `Output` freezes its table too.

        A glob that names no layer names params, such as "*/bias" or "encoder/Dense_0". Their layers
        stay in training mode. Within a Linen module or a layer of your own, a glob that names
        nothing is reported by `init`, `loss` or `fit`.
        """
        if not globs:
            raise ValueError("freeze takes the layers or params to freeze; use '*' for all.")
        steps = self.plan.by_path
        of_params = [
            glob
            for glob in globs
            if isinstance(glob, str) and not any(paths.matches(path, glob) for path in steps)
        ]
        of_layers = [glob for glob in globs if glob not in of_params]
        # By owner, so that shared weights stay frozen when the node that was named is cut off.
        named = [steps[path] for path in paths.select(steps, of_layers, "layer")]
        chosen = [part.owner for step in named for part in (step, step.tied_to) if part]
        adapters = {path: a.frozen() if path in chosen else a for path, a in self._adapters.items()}
        params = [path for glob in of_params for path in freezing.resolve(self.plan, glob)]
        frozen = (*self._frozen, *chosen, *params)
        return self._rebuilt(self.inputs, self.nodes, self.outputs, frozen, adapters)

    def cut(self, *nodes: str) -> Self:
        """The part of this network that leads to `nodes`, which become its outputs.

        Paths stay as they are, so `apply` and `predict` take the whole network's variables.
        """
        if not nodes:
            raise ValueError("cut takes the nodes that are to become the outputs.")
        return self._rebuilt(*surgery.leading_to(self, nodes), nodes, self._frozen)

    def extend(self, *layers: "Layer | Graph") -> Self:
        """This network, which must have one output, followed by a chain of layers: a new head."""
        if len(self.outputs) != 1:
            raise ValueError("Only a network with one output can be extended; use cut() first.")
        nodes = wiring.chain(self.outputs[0], layers, self.nodes)
        return self._rebuilt(self.inputs, {**self.nodes, **nodes}, list(nodes)[-1:], self._frozen)

    def replace(
        self,
        *,
        compute_dtype: DTypeLike | Keep | None = KEEP,
        remat: str | Iterable[str] | Keep = KEEP,
    ) -> Self:
        """A copy with these options changed. Its paths, frozen layers and adapters stay."""
        settings: dict[str, object] = {"compute_dtype": self.compute_dtype, "remat": self.remat}
        changes = {"compute_dtype": compute_dtype, "remat": remat}
        settings |= {name: value for name, value in changes.items() if value is not KEEP}
        settings |= {"name": self.name, **self.defaults}
        parts = self.inputs, self.nodes, self.outputs
        return self._assemble(*parts, self._frozen, settings, self._adapters)

    def _rebuilt(
        self,
        inputs: Sequence[str],
        nodes: Nodes,
        outputs: Sequence[str],
        frozen: Sequence[str],
        adapters: Mapping[str, Adapters] | None = None,
    ) -> Self:
        settings = {"compute_dtype": self.compute_dtype, "name": self.name, **self.defaults}
        kept = self._assemble(inputs, nodes, outputs, (), settings).plan.by_path
        remat = [glob for glob in self.remat if any(paths.matches(path, glob) for path in kept)]
        frozen = freezing.among(frozen, kept)
        adapters = self._adapters if adapters is None else adapters
        adapters = {path: adapters[path] for path in kept if path in adapters}
        return self._assemble(inputs, nodes, outputs, frozen, settings | {"remat": remat}, adapters)

    @classmethod
    def _assemble(
        cls,
        inputs: Sequence[str],
        nodes: Nodes,
        outputs: Sequence[str],
        frozen: Sequence[str],
        settings: Mapping[str, Any],
        adapters: Mapping[str, Adapters] = _adapters,
    ) -> Self:
        graph = object.__new__(cls)
        vars(graph).update(_frozen=tuple(frozen), _adapters=adapters)
        Graph.__init__(graph, inputs, nodes, outputs, **settings)
        return graph

    @property
    def frozen_paths(self) -> tuple[str, ...]:
        """The paths of all frozen layers and params, those within nested networks too.

        For a layer whose adapters train, the paths of its other variables stand in its place.
        Within a Linen module or a layer of your own, a path may be a glob.
        """
        return tuple(path for step in self.plan.owners.values() for path in step.frozen_paths)

    def summary(self, inputs: Inputs) -> summary.Summary:
        """Shapes, parameter counts and wiring for inputs like these. Nothing is computed."""
        return summary.summarize(self.plan, shapes.infer(self.plan, feeding.as_batch(inputs)))

    def to_mermaid(self) -> str:
        """The graph as Mermaid text, which GitHub and Jupyter draw."""
        return summary.mermaid(self.plan)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A network is immutable; make a new one to change {name!r}.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph) or type(other) is not type(self):
            return NotImplemented
        # A loop, since recursion would overflow on deep nesting.
        pairs: list[tuple[Any, Any]] = [(self, other)]
        while pairs:
            a, b = pairs.pop()
            settings = vars(a).keys() - {"plan", "_nodes"}
            if a.nodes.keys() != b.nodes.keys() or any(vars(a)[k] != vars(b)[k] for k in settings):
                return False
            for name, node in a.nodes.items():
                twin = b.nodes[name]
                nested = isinstance(node[0], Graph) and type(twin[0]) is type(node[0])
                if nested and node[0] is not twin[0]:
                    pairs.append((node[0], twin[0]))
                if node[nested:] != twin[nested:]:
                    return False
        return True

    def __hash__(self) -> int:
        return hash((self.inputs, frozenset(self.nodes), self.outputs, frozenset(self._frozen)))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(inputs: {listing(self.inputs)}; nodes: {listing(self.nodes)}; "
            f"outputs: {listing(self.outputs)})"
        )


class Sequential(Graph):
    """A chain of layers or networks, with one input named "input". It takes `Graph`'s options.

    An unnamed layer is called `<snake_class>_<n>`, counted per class from 0.

    Example:
      >>> from jaxdl import layers as L
      >>> net = Sequential([L.Dense(16, activation="relu"), L.Output(3)])
      >>> list(net.nodes)
      ['dense_0', 'output_0']
      >>> x = jnp.ones((5, 4))
      >>> params, state = net.init(jax.random.key(0), x)
      >>> logits, state = net.apply(params, state, x)
      >>> logits.shape
      (5, 3)
    """

    def __init__(self, layers: Iterable[Layer | Graph], **options: Unpack[_Options]) -> None:
        if not isinstance(layers, Iterable):
            raise TypeError(f"Sequential takes a list of layers, got {type(layers).__name__}.")
        nodes = wiring.chain("input", list(layers), {})
        super().__init__(["input"], nodes, list(nodes)[-1:], **options)

    @property
    def layers(self) -> tuple[Layer | Graph, ...]:
        """The layers and nested networks, in order."""
        return tuple(layer for layer, *_ in self.nodes.values())
