"""Much of the tests' time goes on compiling small programs, so XLA is told to hurry."""

import functools

import jax

# Each option's value in the tests, and XLA's default.
_OPTIONS = {
    "xla_backend_optimization_level": (0, 3),
    "xla_cpu_parallel_codegen_split_count": (1, 32),
}
if jax.__version_info__ < (0, 11):  # JAX 0.12 has only the newer emitters, and aborts on the flag
    _OPTIONS["xla_cpu_use_fusion_emitters"] = (False, True)

HURRY = " ".join(f"--{name}={str(value).lower()}" for name, (value, _) in _OPTIONS.items())

# `jax.jit` as users have it.
optimized_jit = functools.partial(
    jax.jit, compiler_options={name: default for name, (_, default) in _OPTIONS.items()}
)
