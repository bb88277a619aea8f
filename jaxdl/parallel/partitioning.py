"""How params, an optimiser's state and batches are split over a mesh."""

import contextlib
import dataclasses
import functools
import glob as globbing
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Self, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxdl._util import meshes, paths
from jaxdl._util.arrays import from_host, on_key_data
from jaxdl._util.text import listing
from jaxdl._util.types import Array, PyTree, Shape
from jaxdl.parallel.devices import DeviceGroup

T = TypeVar("T")

BATCH_AXIS = "data"
# By default XLA's CPU backend gathers all weights at the start, and sums all gradients at the end.
_ONE_LAYER_AT_A_TIME = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-all-reduce-combiner",
}

Rules = tuple[tuple[str, PartitionSpec], ...]


@dataclasses.dataclass(frozen=True)
class Partitioning:
    """A mesh with automatic axes. The batch goes over its axis "data".

    Attributes:
      rules: globs of params' paths, and how those are split. The first that matches counts.
      splits_params: whether the other large params are split too, or copied to every device.
    """

    mesh: Mesh
    rules: Rules = ()
    splits_params: bool = True

    @classmethod
    def over(
        cls, devices: Sequence[jax.Device], *, rules: Rules = (), splits_params: bool = True
    ) -> Self:
        return cls(Mesh(np.array(devices), (BATCH_AXIS,)), rules, splits_params)

    @classmethod
    def of(cls, params: PyTree) -> Self | None:
        """The one that keeps `params` where they are, if they lie on a mesh that splits batches."""
        found = {path: mesh_sharding(leaf) for path, leaf in paths.flatten(params).items()}
        spread = {path: sharding for path, sharding in found.items() if sharding is not None}
        mesh = next((sharding.mesh for sharding in spread.values()), None)
        if not isinstance(mesh, Mesh) or BATCH_AXIS not in mesh.axis_names:
            return None
        rules = tuple((globbing.escape(path), sharding.spec) for path, sharding in spread.items())
        return cls(automatic(mesh), rules)

    @functools.cached_property
    def group(self) -> DeviceGroup:
        return DeviceGroup(list(self.mesh.devices.flat))

    @property
    def rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def compiler_options(self) -> dict[str, str] | None:
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        return _ONE_LAYER_AT_A_TIME if on_cpu and self.splits_params else None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Programs that are traced within run on this mesh, whichever the caller has set."""
        with jax.set_mesh(self.mesh), meshes.rows_split_as(self.rows):
            yield

    def shardings(self, tree: PyTree, params: PyTree) -> PyTree:
        """For each leaf of `tree`, which may hold `params` and an optimiser's moments of them."""
        return shardings_like(tree, self._placed(params), self._by_size)

    def _placed(self, params: PyTree) -> dict[str, jax.ShapeDtypeStruct]:
        leaves = paths.flatten(params)
        specs: dict[str, PartitionSpec] = {}
        for glob, spec in self.rules:
            free = [path for path in paths.select(leaves, glob, "param") if path not in specs]
            if not free:
                raise ValueError(
                    f"The rule {glob!r} would have no effect: a param takes the first rule that "
                    "matches, and earlier ones match all of its params. Put it before those."
                )
            for path in free:
                specs[path] = self._checked(glob, spec, path, np.shape(leaves[path]))
        return {
            path: jax.ShapeDtypeStruct(
                np.shape(leaf),
                np.float32,
                sharding=NamedSharding(self.mesh, specs[path])
                if path in specs
                else self._by_size(np.shape(leaf), path),
            )
            for path, leaf in leaves.items()
        }

    def _checked(
        self, glob: str, spec: PartitionSpec, path: str, shape: tuple[int, ...]
    ) -> PartitionSpec:
        where = f"The rule {glob!r}: {spec} does not fit {path!r}, of shape {shape}"
        if len(spec) > len(shape):
            raise ValueError(f"{where}: it has {len(spec)} entries. Narrow the glob or the spec.")
        for axis, (names, size) in enumerate(zip(spec, shape, strict=False)):
            if size % (count := meshes.parts(self.mesh, names)):
                raise ValueError(
                    f"{where}: axis {axis}, of {size}, cannot be split over the {count} devices of "
                    f"{names!r}. Split another axis, or make this one a multiple of {count}."
                )
        return spec

    def _by_size(self, shape: tuple[int, ...], path: str = "") -> NamedSharding:
        """Each mesh axis, "data" first, splits the first free axis of the array that it divides.

        Two that split one axis of a kernel make the compiler gather activations. So they share an
        axis only if no other will do, or in an embedding, which is looked up by rows.
        """
        if not self.splits_params or math.prod(shape) < meshes.SMALLEST_SPLIT:
            return self.whole
        is_table = path.rpartition("/")[2] == "embedding"
        spec: list[tuple[str, ...]] = [()] * len(shape)
        for name in sorted(self.mesh.axis_names, key=lambda name: name != BATCH_AXIS):
            fitting = [
                axis
                for axis, size in enumerate(shape)
                if size % meshes.parts(self.mesh, (*spec[axis], name)) == 0
            ]
            if fitting and self.mesh.shape[name] > 1:
                axis = fitting[0] if is_table else min(fitting, key=lambda a: len(spec[a]))
                spec[axis] += (name,)
        while spec and not spec[-1]:
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in spec)))


def automatic(mesh: Mesh) -> Mesh:
    """The same mesh, with automatic axes: the compiler chooses the shardings not given."""
    return Mesh(mesh.devices, mesh.axis_names)


def check_rules(rules: Rules, axis_names: Sequence[str]) -> None:
    for glob, spec in rules:
        if not isinstance(glob, str) or not isinstance(spec, PartitionSpec):
            raise TypeError(
                "rules must map globs of params' paths to PartitionSpecs, as in "
                f"{{'*/kernel': P(None, 'model')}}; got {glob!r}: {spec!r}."
            )
        used = [name for entry in spec for name in meshes.axis_names(entry)]
        if len(set(used)) < len(used) or set(used) - set(axis_names):
            raise ValueError(
                f"The rule {glob!r}: {spec} may use each of the mesh's axes once, and those are: "
                f"{listing(axis_names)}. Give mesh= for others."
            )


def shardings_like(
    tree: PyTree, params: Mapping[str, jax.ShapeDtypeStruct], otherwise: Callable[[Shape], Sharding]
) -> PyTree:
    """The sharding of the param whose shape a leaf has and whose path ends its own.

    That is how an optimiser keeps its moments. Other leaves get `otherwise(shape)`.
    """

    def sharding(keys: Sequence[Hashable], leaf: Array) -> Sharding:
        shape, endings = np.shape(leaf), paths.endings(paths.path_of(keys))
        alike = (params[p] for p in endings if p in params and params[p].shape == shape)
        return next((param.sharding for param in alike), None) or otherwise(shape)

    return jax.tree.map_with_path(sharding, tree)


def put(tree: T, shardings: PyTree, *, copy: bool = False) -> T:
    """`jax.device_put`, except that each process sends its own devices' parts and checks no others.

    JAX would gather every process's copy of a host array to compare them.
    """

    def placed(leaf: Array, sharding: NamedSharding) -> jax.Array:
        if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1:
            # `may_alias=False` still shares the buffers of devices that both shardings have.
            moved = jax.device_put(leaf, sharding)
            return moved.copy() if copy else moved
        return from_host(np.asarray(leaf, jax.typeof(leaf).dtype), sharding)

    return jax.tree.map(on_key_data(placed), tree, jax.tree.broadcast(shardings, tree))


def mesh_sharding(leaf: object) -> NamedSharding | None:
    """Its sharding, if it is known to lie on a mesh of several devices."""
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        return None
    return sharding if sharding.mesh.size > 1 else None
