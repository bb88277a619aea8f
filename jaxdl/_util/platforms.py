"""What depends on the platforms that JAX runs on."""

from collections.abc import Callable
from typing import TypeVar

import jax

T = TypeVar("T")


def listed_platforms() -> str | None:
    return jax.config.values["jax_platforms"]


def recomputed(f: Callable[..., T]) -> Callable[..., T]:
    """For cheap arithmetic: an accelerator redoes it in the backward pass, and stores none of it.

    There memory is scarcer than arithmetic. On the CPU it is the other way round.
    """
    return f if jax.default_backend() == "cpu" else jax.checkpoint(f)


def cpu_device(needed_by: str) -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        listed = listed_platforms()
        raise RuntimeError(
            f"{needed_by} JAX's CPU backend, but JAX_PLATFORMS={listed} leaves it out. Set "
            f"JAX_PLATFORMS={listed},cpu or unset it; the first platform stays the default."
        ) from error
