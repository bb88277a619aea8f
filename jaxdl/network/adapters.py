"""Low-rank adapters (LoRA) of one layer: it computes with `kernel + scale * a @ b`.

They lie among its params: those of "query/kernel" at "lora/query/kernel_a" and "..._b".
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxdl._util import paths
from jaxdl.layers.base import Params
from jaxdl.layers.weighted import FACTORS

LORA = "lora"


@dataclasses.dataclass(frozen=True)
class Adapters:
    """What `Model.lora` records of each layer that has params. All of its own are then frozen.

    Attributes:
      kernels: the paths, within the layer's params, that have an adapter; perhaps none.
      base: the names of the layer's own params and state.
      trained: False once the layer has been frozen again, adapters and all.
      train_mode: whether the layer still runs in training mode, for the sake of its dropout.
    """

    kernels: tuple[str, ...]
    base: tuple[str, ...]
    rank: int
    scale: float
    trained: bool = True
    train_mode: bool = True

    def frozen(self) -> "Adapters":
        return dataclasses.replace(self, trained=False, train_mode=False)

    def init(self, key: jax.Array, params: Params) -> Params:
        """`params` with new adapters. `b` is zero, so they change nothing yet."""
        for number, path in enumerate(self.kernels):
            *inputs, outputs = jnp.shape(paths.get(params, path))
            bound = 1 / math.sqrt(math.prod(inputs))
            own_key = jax.random.fold_in(key, number)
            a = jax.random.uniform(own_key, (*inputs, self.rank), jnp.float32, -bound, bound)
            params = paths.put(params, f"{LORA}/{path}_a", a)
            params = paths.put(params, f"{LORA}/{path}_b", jnp.zeros((self.rank, outputs), a.dtype))
        return params

    def merged(self, params: Params) -> Params:
        """The params as the layer knows them, with each adapter added to its kernel."""
        merged = {name: own for name, own in params.items() if name != LORA or not self.kernels}
        for path, (kernel, a, b) in self._factors(params):
            change = jnp.matmul(a, b, precision="highest")
            merged = paths.put(merged, path, (kernel + change).astype(kernel.dtype))
        return merged

    def with_factors(self, merged: Params, params: Params) -> Params:
        """Lets a built-in layer multiply by the factors in turn, and leave the sum unused.

        Then no gradient the size of the kernel is computed.
        """
        for path, factors in self._factors(params):
            if path.rpartition("/")[2] == "kernel":
                merged = paths.put(merged, path.removesuffix("kernel") + FACTORS, factors)
        return merged

    def _factors(self, params: Params) -> Iterator[tuple[str, tuple[jax.Array, ...]]]:
        for path in self.kernels:
            names = path, f"{LORA}/{path}_a", f"{LORA}/{path}_b"
            kernel, a, b = (paths.get(params, name) for name in names)
            shape = getattr(kernel, "shape", (0,))
            expected = shape, (*shape[:-1], self.rank), (self.rank, shape[-1])
            if tuple(getattr(part, "shape", None) for part in (kernel, a, b)) != expected:
                raise ValueError(
                    f"its params lack {path!r} with an adapter of rank {self.rank}. Pass the "
                    "params of the Model that lora() gave, or ones trained from them."
                )
            yield path, (kernel, a, b * self.scale)
