"""PyTorch's weights under jaxdl's names, and in its order of axes."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxdl import layers as L
from jaxdl.layers.recurrent import Recurrent
from jaxdl.network.plan import Plan, Step

Arrays = dict[str, np.ndarray]

_LEAVES = {"running_mean": "mean", "running_var": "var"}
_WEIGHTS = ("kernel", "scale", "embedding", "slope")
_TRANSPOSED = (L.Conv1DTranspose, L.Conv2DTranspose)
_RECURRENT = re.compile(
    r"(?P<module>.*)/(?P<leaf>(weight|bias)_(ih|hh|hr))(_l(?P<depth>\d+))?(?P<reverse>_reverse)?"
)
_ATTENTION = re.compile(
    r"((?P<module>.*)/)?"
    r"(?P<leaf>(in|q|k|v)_proj_weight|in_proj_bias|out_proj/(weight|bias)|bias_[kv])"
)
_PROJECTIONS = ("query", "key", "value")


class Converted(NamedTuple):
    """The `value` for `path`, which takes the place of the weights at `sources`."""

    path: str
    value: np.ndarray
    sources: tuple[str, ...]


def translate(
    plan: Plan, targets: Mapping[str, jax.Array], path: str, value: np.ndarray
) -> tuple[str, np.ndarray]:
    """The path and the value of a weight that has one counterpart, such as a dense kernel."""
    owner, _, leaf = path.rpartition("/")
    if leaf == "weight":
        leaf = next((name for name in _WEIGHTS if f"{owner}/{name}" in targets), leaf)
    if leaf.endswith("kernel") and value.ndim >= 2:
        step = plan.owners.get(owner)
        transposed = step is not None and isinstance(step.layer, _TRANSPOSED)
        value = value.transpose(*range(2, value.ndim), *((0, 1) if transposed else (1, 0)))
    return f"{owner}/{_LEAVES.get(leaf, leaf)}", value


def regrouped(plan: Plan, targets: Mapping[str, jax.Array], values: Arrays) -> list[Converted]:
    """Recurrent and attention weights, which PyTorch splits up in another way."""
    strangers = [path for path in values if path not in targets]
    return [*_recurrent(plan, strangers, values), *_attention(plan, strangers, values)]


def _recurrent(plan: Plan, strangers: list[str], values: Arrays) -> Iterator[Converted]:
    # By module, then by depth in its stack, then by whether it runs backward: the leaves' paths.
    modules: dict[str, dict[int, dict[bool, dict[str, str]]]] = collections.defaultdict(dict)
    for path in strangers:
        if match := _RECURRENT.fullmatch(path):
            directions = modules[match["module"]].setdefault(int(match["depth"] or 0), {})
            directions.setdefault(bool(match["reverse"]), {})[match["leaf"]] = path
    for module, stack in modules.items():
        if not (steps := _stack_at(plan, module)):
            continue  # the weights are reported as extra
        if len(steps) < len(stack):
            raise ValueError(
                f"PyTorch's {module or 'module'!r} stacks {len(stack)} recurrent layers, but the "
                f"network has {len(steps)} there. Give it one for each: in a row, or in a "
                "Sequential of that name."
            )
        for step, depth in zip(steps, sorted(stack), strict=False):
            for reverse, leaves in stack[depth].items():
                yield from _cell(step, reverse, leaves, values)


def _stack_at(plan: Plan, module: str) -> list[Step]:
    """The recurrent layers in the network `module`; or that layer and those that follow it."""
    stack = _layers_at(plan, module, (Recurrent, L.Bidirectional))
    if stack and module in plan.owners:
        last = stack[0].path
        for step in plan.steps:
            if step.inputs[0] == last and isinstance(step.layer, L.Dropout):
                last = step.path
            elif step.inputs[0] == last and type(step.layer) is type(stack[0].layer):
                stack, last = [*stack, step], step.path
    return stack


def _layers_at(plan: Plan, module: str, kinds: tuple[type, ...]) -> list[Step]:
    """A bare module's weights have no name in front, and so go with the whole network."""
    return [
        step
        for owner, step in plan.owners.items()
        if isinstance(step.layer, kinds) and (not module or f"{owner}/".startswith(f"{module}/"))
    ]


def _cell(step: Step, reverse: bool, leaves: dict[str, str], values: Arrays) -> Iterator[Converted]:
    """One direction of one layer. The gates are in PyTorch's order already."""
    layer, at, sources = step.layer, step.owner, tuple(leaves.values())
    if isinstance(layer, L.Bidirectional):
        layer, at = layer.layer, f"{at}/{'backward' if reverse else 'forward'}"
    elif reverse and isinstance(layer, Recurrent) and not layer.reverse:
        raise ValueError(
            f"{sources[0]!r} is of a bidirectional layer, but {at!r} runs forward only. Wrap it "
            "in Bidirectional."
        )
    assert isinstance(layer, Recurrent)
    if "weight_hr" in leaves:
        raise ValueError(
            f"{leaves['weight_hr']!r} is of an LSTM with proj_size, which {at!r} cannot compute. "
            "Write a Layer for it."
        )
    size = layer.gates * layer.units
    for source in sources:
        if values[source].shape[:1] != (size,):
            raise ValueError(
                f"{source!r} has shape {values[source].shape}, but {at!r} ({type(layer).__name__}) "
                f"needs {size} rows: {layer.gates} gate(s) of {layer.units} units. Give it "
                "PyTorch's kind of layer and its hidden_size."
            )
    for leaf, name in (("weight_ih", "kernel"), ("weight_hh", "recurrent_kernel")):
        if leaf in leaves:
            yield Converted(f"{at}/{name}", values[leaves[leaf]].T, (leaves[leaf],))

    biases = tuple(leaves[leaf] for leaf in ("bias_ih", "bias_hh") if leaf in leaves)
    if len(biases) == 2:
        wide = np.promote_types(values[biases[0]].dtype, np.float32)
        of_input, of_hidden = (values[source].astype(wide) for source in biases)
    elif not biases and f"{at}/bias" not in values:  # bias=False
        of_input, of_hidden = np.zeros((2, size), np.float32)
    else:
        return
    if isinstance(layer, L.GRU):  # the reset gate scales this part, so it cannot join the other
        of_hidden, last = np.split(of_hidden, [2 * layer.units])
        of_hidden = np.pad(of_hidden, (0, layer.units))
        yield Converted(f"{at}/recurrent_bias", last, biases or sources)
    yield Converted(f"{at}/bias", of_input + of_hidden, biases or sources)


def _attention(plan: Plan, strangers: list[str], values: Arrays) -> Iterator[Converted]:
    for path in strangers:
        if not (match := _ATTENTION.fullmatch(path)):
            continue
        steps = _layers_at(plan, match["module"] or "", (L.SelfAttention, L.CrossAttention))
        if len(steps) != 1:
            continue  # the weight is reported as extra
        at, leaf, value = steps[0].owner, match["leaf"], values[path]
        name = "kernel" if leaf.endswith("weight") else "bias"
        if leaf.startswith("bias_"):
            raise ValueError(
                f"{path!r} is of attention with add_bias_kv, which {at!r} cannot compute. Write a "
                "Layer for it."
            )
        if leaf.startswith("in_proj"):
            for projection, part in zip(_PROJECTIONS, np.array_split(value, 3), strict=True):
                yield Converted(f"{at}/{projection}/{name}", part.T, (path,))
        else:
            projection = next(p for p in (*_PROJECTIONS, "out") if p[0] == leaf[0])
            yield Converted(f"{at}/{projection}/{name}", value.T, (path,))
