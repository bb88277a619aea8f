"""`make check-accelerator` runs and can fail, and the H100 benchmark counts rightly."""

import math
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments.benchmarks.h100 import hlo, large
from experiments.check_accelerator import comparison
from tests.helpers import assert_close, normal

HLO = """
%rows (p: f32[100,8], i: s32[]) -> bf16[10,8] {
  %p = f32[100,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %part = f32[10,8]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={10,8}
  ROOT %narrow = bf16[10,8]{1,0} convert(%part)
}
%body (a: f32[100,8], n: s32[]) -> bf16[10,8] {
  %a = f32[100,8]{1,0} parameter(0)
  %n = s32[] parameter(1)
  %own = bf16[10,8]{1,0} fusion(%a, %n), kind=kLoop, calls=%rows
  %start = bf16[10,8]{1,0} all-reduce-start(%own), to_apply=%add
  ROOT %sum = bf16[10,8]{1,0} all-reduce-done(%start)
}
ENTRY %main (x: f32[100,8]) -> f32[100,8] {
  %x = f32[100,8]{1,0} parameter(0)
  %loop = f32[100,8]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %conv = (f32[100,8]{1,0}, u8[4096]{0}) custom-call(%loop), custom_call_target="conv"
}
"""


def test_kernels_bytes_and_collectives_are_counted_as_by_hand():
    module = hlo.Module(HLO)
    found = [(kernel.launches, kernel.moved) for kernel in module.kernels()]
    assert found == [(3, 320 + 4 + 160), (3, 160 + 160), (1, 3200 + 3200)]
    assert module.collectives() == {"all-reduce": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (large.ResNet("float32", (8, 16), (2, 1), classes=3), normal(4, 32, 32, 3)),
        (large.GPT2("float32", 8, 2, depth=2, classes=11), np.arange(10).reshape(2, 5)),
    ],
    ids=["resnet", "gpt"],
)
def test_the_large_models_in_flax_are_ours(module, inputs):
    net = module.network()
    params, state = net.init(jax.random.key(0), inputs)
    ours, _ = net.apply(params, state, inputs, train=True, key=jax.random.key(0))
    with jax.numpy_rank_promotion("allow"):
        theirs, _ = module.apply({"params": params, "batch_stats": state}, inputs, mutable=True)
    assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize(
    ("found", "expected", "gap"),
    [
        ([1.0, 4.2], [1.0, 4.0], 0.05),
        ([np.nan, 1.0], [np.nan, 1.0], 0),
        ([np.nan, 1.0], [0.0, 1.0], math.inf),
        ([0.0, 1.0], [np.nan, 1.0], math.inf),
        ([1000, 1], [1001, 1], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_the_gap_between_two_devices(found, expected, gap):
    assert comparison.gap([np.array(found)], [np.array(expected)]) == pytest.approx(gap)


@pytest.mark.slow
def test_the_check_passes_on_the_cpu_with_the_core_dependencies_alone(tmp_path):
    for name in ("chex", "hypothesis", "matplotlib", "pandas", "pyarrow", "sklearn", "torch"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r});"
        "from experiments.check_accelerator.__main__ import main;"
        "sys.exit(main(['--models', 'e', '--rounds', '1']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    groups = {line.split()[1] for line in done.stdout.splitlines() if line.startswith("| ")}
    checks = ("kernels", "layers", "strategies", "statistics", "resume", "checker", "speed")
    assert groups == {"On", *(f"{name}:" for name in checks)}
