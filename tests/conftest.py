import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.compiling import HURRY

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Many tests compile the same programs, and a later run compiles nearly nothing. Workers may share
# the folder: JAX compiles again whatever it cannot read.
CACHE = os.environ.get("JAX_COMPILATION_CACHE_DIR", Path(__file__).parents[1] / ".jax_cache")
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

gc.set_threshold(50_000)  # tracing makes a great many short-lived objects

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("full", settings.get_profile("seeded"))  # see helpers.sweep
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--optimize", action="store_true", help="compile as users do, which takes much longer"
    )
    parser.addoption("--spark-master", default="local[2]", help="where Spark's tests run")


def pytest_configure(config):
    flags = os.environ.get("XLA_FLAGS", "")  # workers and other child processes inherit these
    if not config.getoption("optimize") and HURRY not in flags:
        os.environ["XLA_FLAGS"] = f"{HURRY} {flags}"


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
    """No file depends on those before it, and live executables do not exhaust the memory maps."""
    yield
    jax.clear_caches()
