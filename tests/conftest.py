import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Most of the tests' time goes on compiling small programs, so XLA is told to hurry. Processes that
# the tests start inherit these flags.
HURRY = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    HURRY.append("--xla_cpu_use_fusion_emitters=false")  # JAX 0.12 aborts on this flag
os.environ["XLA_FLAGS"] = " ".join([*HURRY, os.environ.get("XLA_FLAGS", "")])

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Spares the garbage collector from walking every imported module again and again."""
    gc.freeze()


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
