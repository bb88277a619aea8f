"""Does the gradient checker catch planted bugs, and keep quiet about a correct network?

    python -m experiments.gradcheck_mutants [--seeds 100]

A bug counts as located only if the reported entries are exactly those where the faulty gradient
departs from that of JAX's own rules. The exit status is 1 after any miss or false alarm.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxdl
from experiments.benchmarks.timing import machine, print_table
from jaxdl import gradcheck
from jaxdl import layers as L

MASK = np.array([[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 0, 0]], float)
KEPT = np.arange(12).reshape(3, 4) % 3 > 0
IDS = np.array([2, 0, 2, 4])


def conv(x, w, padding="SAME"):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=numbers)


def pool(x, reduce):
    return reduce(x.reshape(2, 2, 2, 2, 2, 2), axis=(2, 4))


def unpool(dout):
    return dout.repeat(2, 1).repeat(2, 2)


def inv_std(x):
    return lax.rsqrt(x.var(0, keepdims=True) + 1e-3)


def normalized(x):
    return (x - x.mean(0, keepdims=True)) * inv_std(x)


def batch_norm_dx(v, *, mean_term=1.0, variance_term=1.0):
    z = normalized(v.x)
    shift, slope = v.dout.mean(0, keepdims=True), (v.dout * z).mean(0, keepdims=True)
    return v.scale * inv_std(v.x) * (v.dout - mean_term * shift - variance_term * z * slope)


def recur(x, w, carry=lambda h: h):
    return lax.scan(lambda h, x: (jnp.tanh(carry(h) @ w + x), None), jnp.zeros_like(x[0]), x)[0]


def vjp(f, x, dout):
    return jax.vjp(f, x)[1](dout)[0]


# Each op, and the shapes of its arguments.
OPS = {
    "dense": (lambda x, w, b: x @ w + b[None], {"x": (4, 4), "w": (4, 4), "b": (4,)}),
    "conv": (conv, {"x": (2, 4, 4, 2), "w": (3, 3, 2, 2)}),
    "max pool": (lambda x: pool(x, jnp.max), {"x": (2, 4, 4, 2)}),
    "avg pool": (lambda x: pool(x, jnp.mean), {"x": (2, 4, 4, 2)}),
    "batch norm": (lambda x, scale: normalized(x) * scale, {"x": (6, 3), "scale": (1, 3)}),
    "masked mean": (lambda x: (x * MASK).sum(1) / MASK.sum(1), {"x": (3, 4)}),
    "dropout": (lambda x: x * KEPT / 0.7, {"x": (3, 4)}),
    "relu": (jax.nn.relu, {"x": (3, 4)}),
    "gelu": (lambda x: jax.nn.gelu(x, approximate=False), {"x": (3, 4)}),
    "softmax": (jax.nn.softmax, {"x": (3, 4)}),
    "embedding": (lambda table: table[IDS], {"table": (5, 3)}),
    "rnn": (recur, {"x": (4, 2, 3), "w": (3, 3)}),
    "loss of 1e7": (lambda x: 1e7 + jnp.sin(x), {"x": (6,)}),
    "loss of 1e-4": (lambda x: 1e-4 * jnp.exp(x), {"x": (6,)}),
}


@dataclasses.dataclass(frozen=True)
class Mutant:
    """`wrong` makes `leaf`'s gradient from the op's arguments, `dout` and the `right` one."""

    op: str
    leaf: str
    bug: str
    wrong: Callable[[SimpleNamespace], jax.Array]

    def __str__(self) -> str:
        return f"{self.op}: {self.bug}"


def _relu_with(slope_at_0):
    return lambda v: jnp.where(v.x == 0, slope_at_0 * v.dout, v.right)


MUTANTS = [
    Mutant("dense", "w", "factor 1.001", lambda v: v.right * 1.001),
    Mutant("dense", "w", "one element off by 0.1%", lambda v: v.right.at[2, 1].multiply(1.001)),
    Mutant("dense", "w", "transposed gradient", lambda v: v.right.T),
    Mutant("dense", "w", "stray weight decay", lambda v: v.right + 1e-3 * v.w),
    Mutant("dense", "w", "one NaN", lambda v: v.right.at[0, 3].set(jnp.nan)),
    Mutant("dense", "x", "weights not transposed", lambda v: v.dout @ v.w),
    Mutant("dense", "x", "flipped sign", lambda v: -v.right),
    Mutant("dense", "x", "clipped gradient", lambda v: v.right.clip(-1, 1)),
    Mutant("dense", "b", "mean for sum", lambda v: v.dout.mean(0)),
    Mutant("dense", "b", "sum over the wrong axis", lambda v: v.dout.sum(1)),
    Mutant("dense", "b", "last row forgotten", lambda v: v.dout[:-1].sum(0)),
    Mutant("dense", "b", "no gradient", lambda v: 0 * v.right),
    Mutant("conv", "x", "unflipped filter", lambda v: conv(v.dout, v.w.swapaxes(2, 3))),
    Mutant("conv", "x", "channels not swapped", lambda v: conv(v.dout, v.w[::-1, ::-1])),
    Mutant("conv", "x", "last column dropped", lambda v: v.right.at[:, :, -1].set(0)),
    Mutant(
        "conv",
        "x",
        "padding off by one",
        lambda v: conv(v.dout, v.w[::-1, ::-1].swapaxes(2, 3), ((2, 0), (1, 1))),
    ),
    Mutant("conv", "w", "transposed filter", lambda v: v.right.swapaxes(0, 1)),
    Mutant("conv", "w", "flipped filter", lambda v: v.right[::-1, ::-1]),
    Mutant(
        "conv", "w", "first image only", lambda v: vjp(lambda w: conv(v.x[:1], w), v.w, v.dout[:1])
    ),
    Mutant(
        "max pool",
        "x",
        "routed to the minimum",
        lambda v: vjp(lambda x: pool(x, jnp.min), v.x, v.dout),
    ),
    Mutant("max pool", "x", "routed to the whole window", lambda v: unpool(v.dout)),
    Mutant("avg pool", "x", "divided by the width", lambda v: unpool(v.dout) / 2),
    Mutant("batch norm", "x", "no mean term", lambda v: batch_norm_dx(v, mean_term=0)),
    Mutant("batch norm", "x", "no variance term", lambda v: batch_norm_dx(v, variance_term=0)),
    Mutant("batch norm", "x", "n - 1 for n", lambda v: batch_norm_dx(v, variance_term=6 / 5)),
    Mutant("batch norm", "x", "scale forgotten", lambda v: v.right / v.scale),
    Mutant(
        "batch norm", "scale", "no epsilon", lambda v: v.right / inv_std(v.x) / v.x.std(0)[None]
    ),
    Mutant(
        "masked mean", "x", "mask ignored", lambda v: (v.dout / MASK.sum(1))[:, None].repeat(4, 1)
    ),
    Mutant("masked mean", "x", "padding counted", lambda v: v.dout[:, None] * MASK / 4),
    Mutant("dropout", "x", "not rescaled", lambda v: v.dout * KEPT),
    Mutant("dropout", "x", "another mask", lambda v: v.dout * KEPT[::-1] / 0.7),
    Mutant("relu", "x", "slope 2 at 0", _relu_with(2)),
    Mutant("relu", "x", "slope 1.001 at 0", _relu_with(1.001)),
    Mutant("relu", "x", "slope -0.01 at 0", _relu_with(-0.01)),
    Mutant("relu", "x", "threshold 1e-6 for 0", lambda v: v.dout * (v.x > 1e-6)),
    Mutant("relu", "x", "gated by the cotangent", lambda v: v.right * (v.dout > 0)),
    Mutant("gelu", "x", "tanh approximation", lambda v: vjp(jax.nn.gelu, v.x, v.dout)),
    Mutant("softmax", "x", "diagonal only", lambda v: v.dout * v.out * (1 - v.out)),
    Mutant(
        "embedding", "table", "repeated id overwrites", lambda v: (0 * v.table).at[IDS].set(v.dout)
    ),
    Mutant(
        "rnn",
        "w",
        "one step back only",
        lambda v: vjp(lambda w: recur(v.x, w, lax.stop_gradient), v.w, v.dout),
    ),
    Mutant("loss of 1e7", "x", "factor 1.001", lambda v: v.right * 1.001),
    Mutant("loss of 1e-4", "x", "factor 1.001", lambda v: v.right * 1.001),
]


def arguments(op: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=shape) for name, shape in OPS[op][1].items()}
    if op == "relu":  # on the kink, and within a step of it
        values["x"][0] = 0, 0, 4e-7, -4e-7
    return values


def loss_through(op: str, mutant: Mutant | None = None) -> Callable:
    """A scalar function of the op's arguments, with JAX's backward pass or the mutant's."""

    def forward(values):
        return OPS[op][0](**values)

    def backward(values, dout):
        right = vjp(forward, values, dout)
        seen = SimpleNamespace(**values, dout=dout, out=forward(values), right=right[mutant.leaf])
        return (right | {mutant.leaf: mutant.wrong(seen)},)

    faulty = jax.custom_vjp(forward)
    faulty.defvjp(lambda values: (forward(values), values), backward)

    def loss(values):
        out = (forward if mutant is None else faulty)(values)
        return (out * np.random.default_rng(1).normal(size=out.shape)).sum()

    return loss


def is_located(mutant: Mutant, report: gradcheck.Report) -> bool:
    with jax.enable_x64():
        right, wrong = (
            np.asarray(jax.jit(jax.grad(loss))(arguments(mutant.op))[mutant.leaf])
            for loss in (loss_through(mutant.op), loss_through(mutant.op, mutant))
        )
    differs = ~np.isclose(wrong, right, rtol=2e-5, atol=1e-8)
    planted = {(mutant.leaf, tuple(index)) for index in np.argwhere(differs).tolist()}
    return bool(planted) and planted == {(f.path, f.index) for f in report.failures}


def check_correct_network(seed: int, **options) -> gradcheck.Report:
    """Odd seeds get images with a blank half, which put ReLUs on 0 and tie pooling windows."""
    net = jaxdl.Sequential(
        [
            L.Conv2D(3, 3, activation="relu"),
            L.MaxPool2D(2),
            L.Conv2D(4, 3),
            L.BatchNorm(),
            L.Activation("relu"),
            L.MaxPool2D(2),
            L.Flatten(),
            L.Dropout(0.3),
            L.Dense(8, activation="relu"),
            L.Output(3, loss="cross_entropy"),
        ]
    )
    rng = np.random.default_rng(seed)
    images = rng.normal(size=(4, 8, 8, 1)).astype(np.float32)
    images[:, : 4 * (seed % 2)] = 0
    params, state = net.init(jax.random.key(seed), images)
    batch = images, rng.integers(3, size=4)
    return gradcheck.check_gradients(net, params, state, batch, inputs=True, seed=seed, **options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=100)
    seeds = parser.parse_args().seeds
    print(machine())

    rows = []
    for mutant in MUTANTS:
        loss, values = loss_through(mutant.op, mutant), arguments(mutant.op)
        report = gradcheck.check_function(loss, values)
        along = gradcheck.check_function(loss, values, directions=4)
        named = {failure.path for failure in along.failures} == {mutant.leaf}
        (pattern,) = (leaf.pattern for leaf in report.leaves if leaf.path == mutant.leaf)
        rows.append((mutant, not report, is_located(mutant, report), named, pattern or ""))
    print_table(("planted bug", "caught", "located", "named by 4 directions", "pattern"), rows)
    caught, located, named = (sum(row[column] for row in rows) for column in (1, 2, 3))
    print(
        f"\nOf {len(rows)} bugs: {caught} caught, {located} located, {named} named by directions."
    )

    controls = [gradcheck.check_function(loss_through(op), arguments(op)) for op in OPS]
    print(f"False alarms on the {len(OPS)} ops without bugs: {sum(not r for r in controls)}.")

    reports = [check_correct_network(seed) for seed in range(seeds)]
    alarms = [seed for seed, report in enumerate(reports) if not report]
    print(
        f"False alarms on {seeds} seeds of a correct network: {len(alarms)} {alarms or ''}"
        f"({sum(r.checked for r in reports):,} entries, {sum(r.kinks for r in reports):,} at "
        f"kinks, {sum(r.unresolved for r in reports):,} unresolved)."
    )
    return int(located < len(rows) or not all(controls) or bool(alarms))


if __name__ == "__main__":
    sys.exit(main())
