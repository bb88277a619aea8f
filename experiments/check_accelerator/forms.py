"""Runs on the CPU the formulations that kernels keep for GPUs and TPUs."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax


@contextlib.contextmanager
def accelerator_forms() -> Iterator[None]:
    """What is traced within takes the default branch of every `lax.platform_dependent`."""
    choose = jax.lax.platform_dependent

    def never_cpu(*args, default, cpu=None, **others):
        # The CPU's branch stays, for a platform that is not there, so both are traced as usual.
        return choose(*args, default=default, **others, **({"tpu": cpu} if cpu else {}))

    jax.clear_caches()
    try:
        with mock.patch.object(jax.lax, "platform_dependent", never_cpu):
            yield
    finally:
        jax.clear_caches()
