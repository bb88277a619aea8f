"""Tells nine speakers apart from sequences of 7 to 29 steps, with a masked bidirectional LSTM.

The data is UCI's Japanese Vowels (Kudo, Toyama and Shimbo, 1999; CC BY 4.0), whose authors report
94.1%. `--data` is a folder with JapaneseVowels_TRAIN.ts and JapaneseVowels_TEST.ts, which are
published at https://timeseriesclassification.com and inside the `sktime` wheel.

The settings were fixed beforehand, and the test set is read once per seed, after the last epoch.
"""

import argparse
from pathlib import Path

import numpy as np
import optax

import jaxdl
from jaxdl import layers as L

EPOCHS, BATCH_SIZE = 40, 30


def read(path: Path) -> tuple[list[np.ndarray], np.ndarray]:
    lines = path.read_text(encoding="utf-8").splitlines()
    records = [line.split(":") for line in lines if line and line[0] not in "#@"]
    sequences = [np.array([c.split(",") for c in r[:-1]], np.float32).T for r in records]
    return sequences, np.array([int(record[-1]) - 1 for record in records])


def load(folder: Path) -> list[jaxdl.MultiDataSet]:
    parts = [read(folder / f"JapaneseVowels_{part}.ts") for part in ("TRAIN", "TEST")]
    steps = np.concatenate(parts[0][0])
    return [
        jaxdl.MultiDataSet.from_sequences([(s - steps.mean(0)) / steps.std(0) for s in x], y)
        for x, y in parts
    ]


def accuracy(train: jaxdl.MultiDataSet, test: jaxdl.MultiDataSet, seed: int) -> float:
    net = jaxdl.Sequential(
        [L.Bidirectional(L.LSTM(64)), L.GlobalAvgPool(), L.Dropout(0.3), L.Output(9)]
    )
    schedule = optax.cosine_decay_schedule(5e-3, EPOCHS * len(train) // BATCH_SIZE)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    result = jaxdl.fit(
        net, optimizer, train, epochs=EPOCHS, batch_size=BATCH_SIZE, seed=seed, progress=False
    )
    return jaxdl.evaluate(net, result.params, result.state, test)["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    train, test = load(parser.parse_args().data)
    scores = [accuracy(train, test, seed) for seed in range(3)]
    print("Test accuracy by seed:", *(f"{s:.1%}" for s in scores), f"mean {np.mean(scores):.1%}")


if __name__ == "__main__":
    main()
