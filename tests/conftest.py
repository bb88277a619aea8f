import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Nearly all of the tests' time is spent compiling small programs. This halves it.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout, in ../shared/data")
    return folder


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Thousands of live executables exhaust the process's memory maps."""
    yield
    jax.clear_caches()
