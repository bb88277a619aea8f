"""The bytes that one of 8 devices needs for an Adam step of a 1B-parameter transformer.

The step is compiled for virtual CPU devices from shapes alone and never run, so these are the
compiler's figures.
"""

import argparse

import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jaxdl
from experiments.benchmarks.options import count
from experiments.benchmarks.timing import print_table
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.parallel.replicas import Replicas

RULES = {
    "*/mlp/dense_0/kernel": P("data", "model"),
    "*/mlp/dense_1/kernel": P("model", "data"),
}


def transformer(blocks: int, width: int, vocabulary: int) -> jaxdl.Graph:
    nodes = {
        "norm_0": (L.LayerNorm(), "x"),
        "attention": (L.SelfAttention(width // 128, causal=True), "norm_0"),
        "add_0": (L.ElementWise("add"), "x", "attention"),
        "norm_1": (L.LayerNorm(), "add_0"),
        "mlp": (
            jaxdl.Sequential([L.Dense(4 * width, activation="gelu"), L.Dense(width)]),
            "norm_1",
        ),
        "add_1": (L.ElementWise("add"), "add_0", "mlp"),
    }
    block = jaxdl.Graph(["x"], nodes, ["add_1"])
    return jaxdl.Sequential(
        [L.Embedding(vocabulary, width), *[block] * blocks, L.Output(vocabulary)]
    )


def lowered(trainer: jaxdl.Trainer, batch: jaxdl.MultiDataSet) -> jax.stages.Lowered:
    if not trainer.strategy.replicated:
        return trainer.placement.lower(batch)
    replicas = Replicas()
    ts = jax.eval_shape(trainer.pure_init, jax.random.key(0), batch)
    devices = len(replicas.devices)
    stacked = jax.tree.map(lambda a: jax.ShapeDtypeStruct((devices, *a.shape), a.dtype), ts)
    return replicas.map(trainer.pure_step, donate=True).lower(stacked, replicas.split(batch))


def measure(blocks: int, width: int, vocabulary: int, tokens: int) -> dict[str, tuple[int, int]]:
    """By strategy, the bytes of the step's arguments and of all else that it holds at its peak."""
    devices = jax.device_count()
    net, ids = transformer(blocks, width, vocabulary), np.zeros((devices, tokens), np.int32)
    print(f"{net.summary(ids).total_params:,} params, {devices} x {tokens} tokens, float32")
    grid = jax.make_mesh((devices // 2, 2), ("data", "model"))
    strategies = {
        "AllReduce()": parallel.AllReduce(),
        "Sharded()": parallel.Sharded(),
        "Sharded(mesh, rules)": parallel.Sharded(mesh=grid, rules=RULES),
    }
    found = {}
    for name, strategy in strategies.items():
        trainer = jaxdl.Trainer(net, optax.adam(1e-4), strategy=strategy)
        memory = lowered(trainer, jaxdl.MultiDataSet(ids, ids)).compile().memory_analysis()
        new = memory.output_size_in_bytes - memory.alias_size_in_bytes
        found[name] = memory.argument_size_in_bytes, memory.temp_size_in_bytes + new
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("blocks", 18), ("width", 2048), ("vocabulary", 32_000), ("tokens", 128)):
        parser.add_argument(f"--{name}", type=count, default=default)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    print_table(
        ("strategy", "state", "temporaries", "in all"),
        (
            (name, *(f"{size / 1e9:.2f} GB" for size in (*sizes, sum(sizes))))
            for name, sizes in measure(**vars(options)).items()
        ),
    )


if __name__ == "__main__":
    main()
