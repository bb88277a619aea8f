"""XLA's GPU compiler, told of an H100 that is not there."""

import argparse
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import make_single_device_sharding

from experiments.benchmarks.h100 import hlo
from experiments.check_accelerator.forms import as_on_a_gpu

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84929347584
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 minor: 0 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 29 } runtime_version { major: 13 minor: 0 }
"""
_OPTIONS = {
    "xla_gpu_autotune_level": "0",  # tuning would need the card
    # These save time on the machine code, which is never run. The HLO stays the same.
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}


@functools.cache
def devices(count: int = 1) -> list[jax.Device]:
    try:
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=_H100, topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise SystemExit(
            'This needs XLA\'s GPU compiler, but no GPU: pip install "jax[cuda13]==0.12.1", on '
            f"Python 3.12 or later, and set JAX_PLATFORMS=cpu. JAX said: {error}"
        ) from None
    return topology.devices


def placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """The shapes of `tree`, as if it lay there."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def lower(jitted: Callable[..., Any], *args: Any) -> jax.stages.Lowered:
    """For one H100."""
    with as_on_a_gpu():
        return jitted.lower(*placed(args, make_single_device_sharding(devices()[0])))


@dataclasses.dataclass(frozen=True)
class Figures:
    """Of one step on one device. None of them is a time."""

    kernels: int
    moved: int
    temporaries: int
    collectives: dict[str, int]


def measure(lowered: jax.stages.Lowered, folder: Path | None = None, name: str = "") -> Figures:
    """`folder` keeps the optimised HLO, to be read, and spares compiling the same program again."""
    digest = hashlib.sha256((jax.__version__ + lowered.as_text()).encode()).hexdigest()[:12]
    file = folder and folder / f"{name}-{digest}.hlo"
    if file and file.exists():
        memory, text = file.read_text().split("\n", 1)
        temporaries = json.loads(memory.removeprefix("//"))["temporaries"]
    else:
        compiled = lowered.compile(_OPTIONS)
        text, temporaries = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"// {json.dumps({'temporaries': temporaries})}\n{text}")
    module = hlo.Module(text)
    kernels = list(module.kernels())
    launches = sum(kernel.launches for kernel in kernels)
    return Figures(launches, hlo.moved(kernels), temporaries, module.collectives())


COMPARED = ("Kernels", "Moved, MB", "Temporaries, MB")


def compared(ours: Figures, theirs: Figures) -> list[str]:
    """The cells under `COMPARED`."""

    def cell(a: float, b: float) -> str:
        both = " / ".join(f"{n:,.0f}" if n >= 10 else f"{n:.2g}" for n in (a, b))
        return f"{both} ({a / b:.2f})" if b else both

    return [
        cell(ours.kernels, theirs.kernels),
        cell(ours.moved / 1e6, theirs.moved / 1e6),
        cell(ours.temporaries / 1e6, theirs.temporaries / 1e6),
    ]


def add_keep_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the HLO here, and reuse what is here"
    )
