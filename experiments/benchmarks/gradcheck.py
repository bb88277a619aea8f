"""The gradient checker's speed and memory.

python -m experiments.benchmarks.gradcheck speed        # against PyTorch and a jitted loop
python -m experiments.benchmarks.gradcheck memory       # every one of 100,000 parameters
python -m experiments.benchmarks.gradcheck directions   # a million parameters
"""

import argparse
import importlib.util
import resource
import sys
import time

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxdl
from experiments.benchmarks.timing import Timing, machine, print_table
from jaxdl import gradcheck
from jaxdl import layers as L
from jaxdl.gradcheck import programs

EPSILON = 1e-6


def two_conv_network(side: int, hidden: int):
    """The arguments of `check_gradients`, for a batch of 4 images."""
    net = jaxdl.Sequential(
        [
            L.Conv2D(8, 3, activation="relu"),
            L.MaxPool2D(2),
            L.Conv2D(16, 3, activation="relu"),
            L.MaxPool2D(2),
            L.Flatten(),
            L.Dense(hidden, activation="relu"),
            L.Output(10, loss="cross_entropy"),
        ]
    )
    images = np.random.default_rng(0).normal(size=(4, side, side, 1)).astype(np.float32)
    return net, *net.init(jax.random.key(0), images), (images, np.arange(4))


def passing_check(case, **options) -> gradcheck.Report:
    report = gradcheck.check_gradients(*case, progress=False, **options)
    return gradcheck.assert_gradients(report)


def jitted_loop(net, params, state, batch):
    """Central differences by one compiled call each, which is compiled before the clock starts."""
    with jax.enable_x64():
        flat, unravel = ravel_pytree(jax.tree.map(lambda p: p.astype(float), params))

    @jax.jit
    def loss(flat, index, step):
        return net.loss(unravel(flat.at[index].add(step)), state, batch)[0]

    def run(count=flat.size):
        with jax.enable_x64():
            rises = [(loss(flat, i, EPSILON), loss(flat, i, -EPSILON)) for i in range(count)]
            return [(float(ahead) - float(behind)) / (2 * EPSILON) for ahead, behind in rises]

    run(1)
    return run


def torch_check(net, params, state, batch):
    """`torch.autograd.gradcheck` on the same network, weights and batch."""
    import torch
    from torch.nn import functional as F

    images = torch.tensor(batch[0]).double().permute(0, 3, 1, 2)
    weights = []
    for name in ("conv2d_0", "conv2d_1", "dense_0", "output_0"):
        kernel, bias = (torch.tensor(np.array(params[name][part])) for part in ("kernel", "bias"))
        weights += [kernel.permute(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T, bias]
    weights = [w.double().contiguous().requires_grad_() for w in weights]

    def loss(w0, b0, w1, b1, w2, b2, w3, b3):
        x = F.max_pool2d(F.conv2d(images, w0, b0, padding=1).relu(), 2)
        x = F.max_pool2d(F.conv2d(x, w1, b1, padding=1).relu(), 2)
        x = F.linear(x.permute(0, 2, 3, 1).flatten(1), w2, b2).relu()
        return F.cross_entropy(F.linear(x, w3, b3), torch.tensor(batch[1]))

    np.testing.assert_allclose(loss(*weights).item(), net.loss(params, state, batch)[0], rtol=1e-5)
    return lambda: torch.autograd.gradcheck(loss, weights, eps=EPSILON)


def seconds(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def speed(rounds: int) -> None:
    if importlib.util.find_spec("torch") is None:
        print("The gradient checker's race is skipped: PyTorch is not installed.")
        return
    case = two_conv_network(side=12, hidden=64)

    def from_cold():
        jax.clear_caches()
        programs.forget()
        passing_check(case)

    times = []
    for _ in range(rounds):
        cold, warm = seconds(from_cold), seconds(lambda: passing_check(case))
        times.append((cold, warm, seconds(torch_check(*case)), seconds(jitted_loop(*case))))
    cold, warm, torch, loop = (Timing(column, column[0]) for column in np.array(times).T)
    print(f"{passing_check(case).checked:,} parameters, median of {rounds} rounds")
    rows = [
        ("with compiling", cold, "torch.autograd.gradcheck", torch),
        ("once compiled", warm, "a jitted loop, once compiled", loop),
    ]
    print_table(
        ("jaxdl", "seconds", "rival", "seconds", "speed-up"),
        (
            (ours, f"{a.median:.2f}", rival, f"{b.median:.2f}", f"{a.speedup_over(b):.1f}x")
            for ours, a, rival, b in rows
        ),
    )


def once(case, **options) -> None:
    began = time.perf_counter()
    report = passing_check(case, **options)
    elapsed = time.perf_counter() - began
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    size = sum(leaf.size for leaf in jax.tree.leaves(case[1]))
    print(f"{size:,} parameters: {elapsed:.1f} s with compiling, peak RSS {peak / 1e9:.2f} GB")
    print(repr(report))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("speed", "memory", "directions"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    if arguments.what == "speed":
        speed(arguments.rounds)
    elif arguments.what == "memory":
        once(two_conv_network(side=28, hidden=128))
    else:
        once(two_conv_network(side=28, hidden=1280), directions=4)


if __name__ == "__main__":
    main()
