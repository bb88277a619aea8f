"""The only file that calls `pmap` or knows that replicas are stacked along a leading axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"
# On the CPU, JAX 0.10 deadlocks when some dozens of steps with collectives are queued.
STEPS_IN_FLIGHT = 2


class Replicas:
    """A group of devices, over one or more processes, that run the same function."""

    def __init__(self, devices: int | Sequence[Any] | None = None) -> None:
        available = jax.devices()
        if isinstance(devices, np.integer):
            devices = int(devices)
        if isinstance(devices, int) and not 1 <= devices <= len(available):
            raise ValueError(
                f"devices={devices}, but JAX sees {len(available)}. For virtual CPU devices set "
                f"JAX_NUM_CPU_DEVICES={devices} before JAX starts."
            )
        chosen = available[:devices] if devices is None or isinstance(devices, int) else devices
        self.devices = sorted(chosen, key=lambda device: (device.process_index, device.id))
        self.local = [d for d in self.devices if d.process_index == jax.process_index()]
        self.processes = len({device.process_index for device in self.devices})
        if self.processes not in (1, jax.process_count()) or (
            len(self.local) * self.processes != len(self.devices)
        ):
            raise ValueError(
                f"Every process must give the same number of devices, but {len(self.local)} of "
                f"the {len(self.devices)} are this one's, of {jax.process_count()} processes."
            )
        self.process = jax.process_index() if self.processes > 1 else 0
        self._sharding = NamedSharding(Mesh(np.array(self.local), (AXIS,)), PartitionSpec(AXIS))

    def map(self, f: Callable[..., Any], *, same: Any = False, donate: bool = False) -> Any:
        """`f` compiled to run on every replica.

        `same` marks, as a prefix of the result, the parts that are equal on all devices. These come
        back as one copy, and the others stacked. With `donate` the first result takes the
        place of the first argument, which is consumed.
        """

        @functools.wraps(f)
        def in_place(first: Any, *others: Any) -> Any:
            new, *results = f(_fence(first), *others)
            return _fence(new), *results

        return jax.pmap(
            in_place if donate and self.devices[0].platform == "cpu" else f,
            AXIS,
            devices=self.devices,
            out_axes=jax.tree.map(lambda flag: None if flag else 0, same),
            donate_argnums=(0,) if donate else (),
        )

    def replicate(self, tree: Any) -> Any:
        """A copy of `tree` for each local device."""

        def copies(leaf: Any) -> jax.Array:
            parts = [jax.device_put(leaf[None], device) for device in self.local]
            shape = (len(parts), *leaf.shape)
            return jax.make_array_from_single_device_arrays(shape, self._sharding, parts)

        return jax.tree.map(copies, tree)

    def split(self, batch: Any) -> Any:
        """This process's rows, divided among its devices."""
        count = len(self.local)
        return jax.tree.map(lambda a: a.reshape(count, a.shape[0] // count, *a.shape[1:]), batch)

    def first(self, stacked: Any) -> Any:
        """A copy of the first local replica. Indexing would communicate."""
        return jax.tree.map(lambda leaf: leaf.addressable_shards[0].data[0], stacked)

    def gather(self, stacked: Any) -> Any:
        """Every replica of every process, as NumPy arrays or keys with a leading device axis."""

        def whole(leaf: jax.Array) -> Any:
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                data = whole(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            own = np.asarray(leaf)
            return multihost_utils.process_allgather(own, tiled=True) if self.processes > 1 else own

        return jax.tree.map(whole, stacked)

    def scatter(self, gathered: Any) -> Any:
        """The inverse of `gather`."""
        own = slice(self.process * len(self.local), (self.process + 1) * len(self.local))
        return jax.tree.map(lambda leaf: jax.device_put(leaf[own], self._sharding), gathered)


def _fence(tree: Any) -> Any:
    """The identity, as a loop of no turns, which XLA does not fuse across.

    On the CPU it would fuse `pmap`'s reshapes of the leading axis into each array's update, which
    then needs a copy of the array. JAX 0.10 drops a plain barrier too early to prevent that.
    See experiments/benchmarks/slow_link.py.
    """
    return lax.while_loop(lambda _: lax.optimization_barrier(False), lax.optimization_barrier, tree)
