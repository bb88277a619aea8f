"""Runs on the CPU the formulations that kernels keep for GPUs and TPUs."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax


def as_on_a_gpu() -> contextlib.AbstractContextManager[object]:
    """For the layers that choose their form by the default backend, as they are traced."""
    return mock.patch.object(jax, "default_backend", return_value="gpu")


@contextlib.contextmanager
def accelerator_forms() -> Iterator[None]:
    """What is traced within takes the default branch of every `lax.platform_dependent`."""
    choose = jax.lax.platform_dependent

    def never_cpu(*args, default, cpu=None, **others):
        # The CPU's branch stays, for a platform that is not there, so both are traced as usual.
        return choose(*args, default=default, **others, **({"tpu": cpu} if cpu else {}))

    jax.clear_caches()
    try:
        with as_on_a_gpu(), mock.patch.object(jax.lax, "platform_dependent", never_cpu):
            yield
    finally:
        jax.clear_caches()
