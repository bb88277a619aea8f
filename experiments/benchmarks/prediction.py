"""`Model.predict` against eager PyTorch, from NumPy's arrays to probabilities in NumPy."""

import argparse
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxdl
from experiments.benchmarks.isolation import race_workers, workers
from experiments.benchmarks.options import add_shared_options, print_conditions, write_figures
from experiments.benchmarks.steps import models
from experiments.benchmarks.timing import print_table, seconds_per_call
from jaxdl import layers as L


def small_mlp(**options: object) -> jaxdl.Graph:
    hidden = [L.Dense(128, activation="relu"), L.Dense(64, activation="relu")]
    return jaxdl.Sequential([*hidden, L.Output(2)], **options)


CASES = [
    models.Model(name, network, (rows, *shape))
    for name, network, shape, counts in (
        ("32-128-64-2 MLP", small_mlp, (32,), (1, 20_000)),
        ("two-conv CNN", models.two_conv_net, (28, 28, 1), (1, 8, 1024)),
    )
    for rows in counts
]


class Jaxdl:
    @classmethod
    def prepare(cls, platform: str) -> None:
        pass

    def __init__(self, problem: models.Problem) -> None:
        (self.x,) = problem.batches[0][0]
        self.predict = self.predictor(problem)

    def predictor(self, problem: models.Problem) -> Callable[[np.ndarray], np.ndarray]:
        state = problem.net.init(jax.random.key(0), self.x[:1])[1]
        return jaxdl.Model(problem.net, jax.device_put(problem.params), state).predict

    def result(self) -> np.ndarray:
        return self.predict(self.x)

    def seconds(self, calls: int) -> float:
        return seconds_per_call(lambda: self.result() is None, calls)


class Torch(Jaxdl):
    @classmethod
    def prepare(cls, platform: str) -> None:
        from experiments.benchmarks.steps import torch_peer

        torch_peer.Torch.prepare(platform)

    def predictor(self, problem: models.Problem) -> Callable[[np.ndarray], np.ndarray]:
        import torch

        from experiments.benchmarks.steps import torch_peer

        peer = torch_peer.Torch(problem)
        for _, layer, _ in peer.nodes:
            if isinstance(layer, torch.nn.Module):
                layer.eval()

        @torch.inference_mode()
        def predict(x: np.ndarray) -> np.ndarray:
            y = torch.from_numpy(x).to(peer.device)
            y = y.permute(0, 3, 1, 2) if x.ndim == 4 else y
            for _, layer, _ in peer.nodes:
                y = layer(y)
            return y.softmax(1).cpu().numpy()

        return predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_options(parser, rounds=7)
    options, figures = parser.parse_args(), {}
    paths = {name: f"{__spec__.name}:{name}" for name in ("Jaxdl", "Torch")}

    def rows() -> Iterator[list[object]]:
        with workers(paths) as (rivals, _):
            for case in CASES:
                for worker in rivals.values():
                    worker.build(case.problem(batch_count=1))
                found = [worker.call("result") for worker in rivals.values()]
                np.testing.assert_allclose(found[0], found[-1], atol=1e-4)
                schedule = {"rounds": options.rounds, "seconds_per_turn": 0.1}
                ours, *peer = race_workers(rivals, dict.fromkeys(rivals, 0), **schedule).values()
                figures[f"{case.name}, {case.shape[0]}"] = [t.record() for t in (ours, *peer)]
                ratio = f"{ours.speedup_over(peer[0]):.2f}x" if peer else "skipped"
                yield [case.name, case.shape[0], ours, *(peer or ["skipped"]), ratio]

    print_conditions(options)
    print_table(["predict", "rows", "jaxdl", "PyTorch", "jaxdl's speed"], rows())
    write_figures(options, figures)


if __name__ == "__main__":
    main()
