"""The only file that calls `pmap` or knows that replicas are stacked along a leading axis."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdl._util.arrays import on_key_data
from jaxdl._util.types import Array, PyTree
from jaxdl.parallel.devices import DeviceGroup, Devices

T = TypeVar("T")

AXIS = "devices"


class Replicas(DeviceGroup):
    """Devices that run the same function. A stack holds this process's replicas only."""

    def __init__(self, devices: Devices = None) -> None:
        super().__init__(devices)
        self._local_stack, self.global_stack = (
            NamedSharding(Mesh(np.array(group), (AXIS,)), PartitionSpec(AXIS))
            for group in (self.local, self.devices)
        )

    def map(
        self,
        f: Callable[..., PyTree],
        *,
        in_axes: PyTree = 0,
        same: PyTree = False,
        donate: bool = False,
    ) -> Callable[..., PyTree]:
        """`f` compiled to run on every replica.

        `same` marks, as a prefix of the result, the parts that are equal on all devices. These come
        back as one copy, and the others stacked. With `donate` the first result takes the
        place of the first argument, which is consumed.
        """

        @functools.wraps(f)
        def in_place(first: PyTree, *others: object) -> tuple[PyTree, ...]:
            new, *results = f(_fence(first), *others)
            return _fence(new), *results

        return jax.pmap(
            in_place if donate and self.devices[0].platform == "cpu" else f,
            AXIS,
            devices=self.devices,
            in_axes=in_axes,
            out_axes=jax.tree.map(lambda flag: None if flag else 0, same),
            donate_argnums=(0,) if donate else (),
        )

    def replicate(self, tree: T) -> T:
        """A copy of `tree` for each local device, by way of the host so that none holds two."""

        def copies(leaf: Array) -> jax.Array:
            host = np.asarray(leaf)[None]
            parts = [jax.device_put(host.copy(), device) for device in self.local]
            return _stack(parts, self._local_stack)

        return jax.tree.map(on_key_data(copies), tree)

    def split(self, batch: T) -> T:
        """This process's rows, divided among its devices."""
        count = len(self.local)
        return jax.tree.map(lambda a: a.reshape(count, a.shape[0] // count, *a.shape[1:]), batch)

    def scatter(self, batch: T) -> T:
        """`split`, with each device's rows on that device."""

        def spread(array: Array) -> Array:  # first, so that the reshape moves nothing
            is_on_host = isinstance(array, np.ndarray)
            return array if is_on_host else jax.device_put(array, self._local_stack)

        return jax.device_put(self.split(jax.tree.map(spread, batch)), self._local_stack)

    def first(self, stacked: T) -> T:
        """A copy of the first local replica. Indexing would communicate."""
        return jax.tree.map(lambda leaf: leaf.addressable_shards[0].data[0], stacked)

    def first_on_host(self, stacked: T) -> T:
        """The same in NumPy, which takes no room on a device."""

        def fetch(leaf: jax.Array) -> np.ndarray:
            return np.asarray(leaf.addressable_shards[0].data)[0, ...]

        return jax.tree.map(on_key_data(fetch), stacked)

    def to_global(self, stacked: T) -> T:
        """Arrays that span every process's replicas. Nothing is copied or sent."""
        return jax.tree.map(on_key_data(lambda leaf: _restack(leaf, self.global_stack)), stacked)

    def from_global(self, stacked: T) -> T:
        """The inverse of `to_global`. It also takes NumPy arrays with a row for every device."""
        own = slice(self.process * len(self.local), (self.process + 1) * len(self.local))

        def local(leaf: Array) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding == self.global_stack:
                return _restack(leaf, self._local_stack)
            return jax.device_put(np.asarray(leaf)[own], self._local_stack)

        return jax.tree.map(on_key_data(local), stacked)


def _stack(parts: list[jax.Array], sharding: NamedSharding) -> jax.Array:
    shape = (sharding.mesh.size, *parts[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, sharding, parts)


def _restack(stacked: jax.Array, sharding: NamedSharding) -> jax.Array:
    return _stack([shard.data for shard in stacked.addressable_shards], sharding)


def _fence(tree: T) -> T:
    """The identity, as a loop of zero iterations, which XLA does not fuse across.

    On the CPU it would fuse `pmap`'s reshapes of the leading axis into each array's update, which
    then needs a copy of the array. JAX 0.10 drops a plain barrier too early to prevent that.
    See experiments/benchmarks/slow_link.py.
    """
    return lax.while_loop(lambda _: lax.optimization_barrier(False), lax.optimization_barrier, tree)
