"""What a family makes of a config, and how that network is filled with the stored weights."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

import jax
import numpy as np

from jaxdl._util import paths
from jaxdl._util.text import listing
from jaxdl.layers.base import Params, State
from jaxdl.network import feeding, shapes
from jaxdl.network.graph import Graph
from jaxdl.pretrained.tensors import Tensors

_LEAVES = {"bias": "bias", "mean": "running_mean", "var": "running_var"}  # the rest are "weight"


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A network, and where its variables are in the checkpoint.

    Attributes:
      row: the shape and dtype of one row of each input.
      names: by the path of a layer or of a dense map in one, its module; or by the path of a
        variable, its tensor. Variables that name the same tensor each get a part of its last axis,
        in the order given here.
      ties: second names of tensors. Either may be stored, or both with the same values.
      fallbacks: for a tensor, another that is read if it is absent, and is otherwise harmless.
      harmless: globs of stored tensors that may go unused.
      inputs_first: globs of the dense kernels that are stored as (inputs, outputs), as ours are.
    """

    net: Graph
    row: tuple[tuple[int, ...], str]
    names: Mapping[str, str]
    ties: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fallbacks: Mapping[str, str] = dataclasses.field(default_factory=dict)
    harmless: tuple[str, ...] = ()
    inputs_first: tuple[str, ...] = ()

    def variables(self, tensors: Tensors) -> tuple[Params, State]:
        """In float32. Nothing is read unless all fits, and no random weights are ever made."""
        sample = jax.ShapeDtypeStruct((1, *self.row[0]), self.row[1])
        batch = feeding.as_batch(dict.fromkeys(self.net.inputs, sample))
        found = shapes.infer(self.net.plan, batch)
        wanted = paths.flatten(found.params) | paths.flatten(found.state)
        order = {path: number for number, path in enumerate(self.names)}
        parts = collections.defaultdict(list)
        for path in sorted(wanted, key=lambda path: order[self._key(path)]):
            parts[self._tensor(path)].append(path)
        for name, twin in self.ties.items():
            if {name, twin} <= tensors.shapes.keys() and not tensors.equal(name, twin):
                raise ValueError(
                    f"config.json ties {twin!r} to {name!r}, but their stored values differ. Set "
                    "tie_word_embeddings to false there."
                )
        for name, other in {**self.ties, **self.fallbacks}.items():
            tensors.fall_back(name, other)
        self._check(tensors, parts, wanted)

        arrays = {}
        for name, users in parts.items():
            whole = tensors.read(name).reshape(self._stored_shape(name, users, wanted))
            whole = whole.transpose(self._axes(name, users[0], whole.ndim))
            for path, part in zip(users, np.split(whole, len(users), -1), strict=True):
                on_device = jax.device_put(np.ascontiguousarray(part, np.float32))
                arrays[path] = on_device.block_until_ready()  # so the host's copy can be freed
        trees = found.params, found.state
        params, state = (
            jax.tree.map_with_path(lambda k, _: arrays[paths.path_of(k)], t) for t in trees
        )
        return params, state

    def _key(self, path: str) -> str:
        return path if path in self.names else path.rpartition("/")[0]

    def _tensor(self, path: str) -> str:
        if path in self.names:
            return self.names[path]
        module, _, leaf = path.rpartition("/")
        return f"{self.names[module]}.{_LEAVES.get(leaf, 'weight')}"

    def _axes(self, name: str, path: str, rank: int) -> tuple[int, ...]:
        """From the stored order to ours. PyTorch's kernels are (outputs, inputs, ...)."""
        if path.endswith("/kernel") and not _any_matches(name, self.inputs_first):
            return (*range(2, rank), 1, 0)
        return tuple(range(rank))

    def _stored_shape(
        self, name: str, users: list[str], wanted: Mapping[str, jax.ShapeDtypeStruct]
    ) -> tuple[int, ...]:
        *leading, last = wanted[users[0]].shape
        ours = (*leading, last * len(users))
        return tuple(ours[axis] for axis in np.argsort(self._axes(name, users[0], len(ours))))

    def _check(
        self,
        tensors: Tensors,
        parts: Mapping[str, list[str]],
        wanted: Mapping[str, jax.ShapeDtypeStruct],
    ) -> None:
        problems = []
        for name, users in parts.items():
            expected, given = self._stored_shape(name, users, wanted), tensors.shapes.get(name)
            if given is None:
                problems.append(f"{name!r} is missing")
            # Leading axes of size 1 are passed over.
            elif given[-len(expected) :] != expected or math.prod(given) != math.prod(expected):
                problems.append(f"{tensors.stored_name(name)!r} is {given}, expected {expected}")
        problems += [
            f"{tensors.stored_name(name)!r} would go unused"
            for name in tensors.shapes
            if name not in parts and not _any_matches(name, self.harmless)
        ]
        if problems:
            raise ValueError(f"The weights do not fit config.json: {listing(problems, limit=6)}.")


def _any_matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
