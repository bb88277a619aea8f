"""What depends on the platforms that JAX runs on."""

import jax


def listed_platforms() -> str | None:
    return jax.config.values["jax_platforms"]


def cpu_device(needed_by: str) -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        listed = listed_platforms()
        raise RuntimeError(
            f"{needed_by} JAX's CPU backend, but JAX_PLATFORMS={listed} leaves it out. Set "
            f"JAX_PLATFORMS={listed},cpu or unset it; the first platform stays the default."
        ) from error
