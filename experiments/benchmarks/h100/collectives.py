"""Compiles Adam steps for 8 H100s, and counts the collectives that each device launches."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from experiments.benchmarks.h100 import compiler, hlo
from experiments.benchmarks.steps.models import LEARNING_RATE, MODELS
from experiments.benchmarks.timing import print_table
from experiments.check_accelerator.forms import as_on_a_gpu
from jaxdl import layers as L
from jaxdl import parallel
from jaxdl.parallel.replicas import AXIS
from jaxdl.parallel.strategy import Strategy

DEVICES = 8


def lower(net: jaxdl.Graph, batch: Any, strategy: Strategy) -> jax.stages.Lowered:
    trainer = jaxdl.Trainer(net, optax.adam(LEARNING_RATE), strategy=strategy)
    if not strategy.replicated:
        return trainer.placement.lower(jaxdl.MultiDataSet(*batch))
    mesh = Mesh(np.array(strategy.devices), (AXIS,))
    share = jax.tree.map(lambda a: a[: len(a) // mesh.size], batch)
    ts = jax.eval_shape(trainer.pure_init, jax.random.key(0), share)
    # As `pmap` does it, which cannot take devices that are not there.
    on_each = jax.shard_map(
        trainer.pure_step, mesh=mesh, in_specs=(P(), P(AXIS)), out_specs=P(), check_vma=False
    )
    whole, rows = NamedSharding(mesh, P()), NamedSharding(mesh, P(AXIS))
    step = jax.jit(on_each, donate_argnums=0)
    return step.lower(compiler.placed(ts, whole), compiler.placed(batch, rows))


def unsynchronized(net: jaxdl.Graph) -> jaxdl.Graph:
    nodes = {
        name: (L.BatchNorm(synchronized=False) if isinstance(layer, L.BatchNorm) else layer, *reads)
        for name, (layer, *reads) in net.nodes.items()
    }
    return jaxdl.Graph(net.inputs, nodes, net.outputs)


def rows(folder: Path | None) -> Iterator[list[Any]]:
    cnn, mlp, clicks = (MODELS[key].problem(batch_count=1) for key in "aeg")
    for name, net, problem, strategy in [
        ("MLP", mlp.net, mlp, parallel.AllReduce),
        ("MLP", mlp.net, mlp, parallel.ThresholdSharing),
        ("MLP", mlp.net, mlp, parallel.Sharded),
        ("CNN with two batch norms", cnn.net, cnn, parallel.AllReduce),
        ("the same, `synchronized=False`", unsynchronized(cnn.net), cnn, parallel.AllReduce),
        ("CNN with two batch norms", cnn.net, cnn, parallel.Sharded),
        ("click model, sparse table", clicks.net, clicks, parallel.AllReduce),
    ]:
        with as_on_a_gpu():
            lowered = lower(net, problem.batches[0], strategy(devices=compiler.devices(DEVICES)))
        found = compiler.measure(lowered, folder, strategy.__name__)
        counts = (found.collectives.get(kind, 0) for kind in hlo.COLLECTIVES)
        yield [name, f"`{strategy.__name__}`", *counts, found.kernels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    compiler.add_keep_option(parser)
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, compiled for {DEVICES} H100s and not run.")
    print_table(["Adam step", "Strategy", *hlo.COLLECTIVES, "Kernels"], rows(options.keep))


if __name__ == "__main__":
    main()
