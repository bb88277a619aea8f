"""Two compressors from the literature and a control, as codecs for `ThresholdSharing(codec=)`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np


class Whole:
    """Sends every entry as it is."""

    def encode(self, residual, key):
        return residual

    def decode(self, message, size):
        return message


@dataclasses.dataclass(frozen=True)
class TopK:
    """The largest `density` of the entries: a place in 32 bits and a value in 16."""

    density: float

    def encode(self, residual, key):
        _, places = jax.lax.top_k(abs(residual), max(1, int(residual.size * self.density)))
        return places, residual[places].astype(jnp.bfloat16)

    def decode(self, message, size):
        places, values = message
        return jnp.zeros(size).at[places].set(values.astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class PowerSGD:
    """Each matrix as a product of two thin ones, and each vector whole, all in bfloat16.

    A codec keeps no state and sees one worker's residual. So where Vogels et al. take one power
    iteration on the workers' mean, from the last step's factor, this takes three from a random one.

    Attributes:
      shapes: of the params, in the order of `jax.tree.leaves`.
    """

    shapes: tuple[tuple[int, ...], ...]
    rank: int = 1

    def encode(self, residual, key):
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = zip(self.shapes, jnp.split(residual, ends[:-1]), strict=True)
        message = [
            self._factors(part.reshape(-1, shape[-1]), key) if len(shape) > 1 else (part,)
            for shape, part in parts
        ]
        return jax.tree.map(lambda array: array.astype(jnp.bfloat16), message)

    def _factors(self, matrix, key):
        right = jax.random.normal(key, (matrix.shape[1], self.rank))
        for _ in range(3):
            left = jnp.linalg.qr(matrix @ right)[0]
            right = matrix.T @ left
        return left, right

    def decode(self, message, size):
        parts = jax.tree.map(jnp.float32, message)
        return jnp.concatenate([(p[0] @ p[1].T).ravel() if len(p) > 1 else p[0] for p in parts])
