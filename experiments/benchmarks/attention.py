"""Forward plus backward of attention and of a large head, against plain JAX and PyTorch."""

import argparse
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdl
from experiments.benchmarks import kernels as grid
from experiments.benchmarks.grid.cases import Case
from experiments.benchmarks.grid.rivals import Ours
from experiments.benchmarks.isolation import Worker, workers
from experiments.benchmarks.options import add_shared_options, print_conditions, write_figures
from experiments.benchmarks.timing import Timing, megabytes, print_table, seconds_per_call
from jaxdl import kernels
from jaxdl import layers as L

RIVALS = {
    **grid.RIVALS,
    "formula": "experiments.benchmarks.attention:Formula",
    "torch": "experiments.benchmarks.grid.torch_attention:TorchAttention",
}
PEERS = {"stock": "stock JAX", "formula": "the formula", "torch": "PyTorch"}


@dataclasses.dataclass(frozen=True)
class Attention(Case):
    """`x` is the shape of q, k and v: (batch, time, heads, size)."""

    causal: bool

    @property
    def name(self) -> str:
        batch, steps, heads, size = self.x
        return f"{batch} x {heads} x {steps:,} x {size}" + ", causal" * self.causal

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.x,) * 3

    def ours(self, q, k, v):
        return kernels.attention(q, k, v, causal=self.causal)

    def stock(self, q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=self.causal)

    def formula(self, q, k, v):
        """As `SelfAttention` had it in release 0.1.0."""
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
        scores /= self.x[3] ** 0.5
        if self.causal:
            seen = jnp.tri(self.x[1], dtype=bool)[None, None]
            scores = jnp.where(seen, scores, jnp.finfo(jnp.float32).min)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


class Formula(Ours):
    def function(self, case: Attention) -> Callable[..., Any]:
        return case.formula


@dataclasses.dataclass(frozen=True)
class Head(Case):
    """`x` is (batch, time, features). A `Dense` and a `Loss` make the same head, but unfused."""

    units: int

    @property
    def name(self) -> str:
        return f"{self.x[0] * self.x[1]:,} x {self.x[2]} to {self.units:,}"

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.x, (self.x[2], self.units), (self.units,)

    def ours(self, *operands):
        return self.loss([L.Output(self.units, name="head")], *operands)

    def stock(self, *operands):
        return self.loss([L.Dense(self.units, name="head"), L.Loss()], *operands)

    def loss(self, layers, x, kernel, bias):
        net = jaxdl.Sequential(layers, compute_dtype=x.dtype)
        labels = np.random.default_rng(0).integers(0, self.units, self.x[:2], np.int32)
        params = {"head": {"kernel": kernel, "bias": bias}}
        return net.loss(params, {}, (x / self.x[2] ** 0.5, labels))[0]


LONG, SHORT = (
    [(1, 1024, 12, 64), (1, 2048, 4, 32)],
    [(32, 64, 4, 32), (8, 128, 6, 32), (4, 256, 4, 64)],
)
CASES = [Attention("", x, causal) for x in LONG + SHORT for causal in (True, False)]
HEAD = Head("", (8, 512, 256), 50_000)


def compiled(case: Case, function: Callable[..., Any], dtype: str) -> Any:
    def passes(*operands):
        out, pull_back = jax.vjp(function, *operands[:-1])
        return out, *pull_back(operands[-1].astype(out.dtype))

    return jax.jit(passes).lower(*case.arrays(dtype)).compile()


def temporaries(program: Any) -> str:
    return megabytes(program.memory_analysis().temp_size_in_bytes)


def attention_row(case: Attention, times: Mapping[str, Timing]) -> tuple[Any, ...]:
    ours = times["jaxdl"]
    ratios = (f"{ours.speedup_over(times[p]):.2f}x" if p in times else "skipped" for p in PEERS)
    return case.name, ours, *ratios


def length_rows(lengths: Sequence[int], dtype: str) -> Iterator[tuple[Any, ...]]:
    for steps in lengths:
        case = Attention("", (1, steps, 4, 32), causal=True)
        began = time.perf_counter()
        program = compiled(case, case.ours, dtype)
        compiling = time.perf_counter() - began
        arrays = jax.device_put(case.arrays(dtype))
        seconds = min(seconds_per_call(lambda: program(*arrays), 1) for _ in range(2))  # noqa: B023
        yield case.name, f"{seconds * 1e3:,.0f} ms", temporaries(program), f"{compiling:.2f} s"


def head_rows(case: Head, times: Mapping[str, Timing], dtype: str) -> Iterator[tuple[Any, ...]]:
    for name, title, f in (("jaxdl", "in chunks", case.ours), ("stock", "whole", case.stock)):
        yield title, times[name], temporaries(compiled(case, f, dtype))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("attention", "lengths", "head"), help="one table")
    add_shared_options(parser, rounds=5)
    options = parser.parse_args(arguments)
    dtype, figures = options.dtype, {}

    def measure(case: Case, rivals: Mapping[str, Worker], rounds: int) -> dict[str, Timing]:
        times = grid.measure(case, rivals, dtype, rounds)
        figures[case.name] = {name: timing.record() for name, timing in times.items()}
        return times

    print_conditions(options)
    if options.only in (None, "attention"):
        with workers(RIVALS) as (rivals, skipped):
            header = ("batch x heads x time x size", "jaxdl", *(f"vs {p}" for p in PEERS.values()))
            rows = (attention_row(case, measure(case, rivals, options.rounds)) for case in CASES)
            print_table(header, rows)
        for peer, reason in skipped.items():
            print(f"{PEERS[peer]} was skipped: {reason}.")
    if options.only in (None, "lengths"):
        header = ("batch x heads x time x size", "time", "temporaries", "compiling")
        print_table(header, length_rows((1024, 4096, 16384), dtype))
    if options.only in (None, "head"):
        with workers({name: RIVALS[name] for name in ("jaxdl", "stock")}) as (rivals, _):
            times = measure(HEAD, rivals, min(options.rounds, 3))  # a call takes seconds
        print_table((f"head, {HEAD.name}", "time", "temporaries"), head_rows(HEAD, times, dtype))
    write_figures(options, {"cases": figures})


if __name__ == "__main__":
    main()
