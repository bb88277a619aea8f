"""A click model's training, as a function and as a program that waits to be killed."""

import sys
from pathlib import Path

import optax

import jaxdl
from jaxdl import layers as L
from jaxdl import parallel, stats
from jaxdl.data import Index, OneHot, Standardize, Vectorizer
from tests.integration.killing import WaitToBeKilled

SAVE_EVERY, REPORT_EVERY = 17, 3


def train(table, folder, listeners=()):
    vectorizer = Vectorizer(
        inputs={"user": Index("userid"), "other": [OneHot("weekday"), Standardize("price")]},
        labels={"click": "click"},
    ).fit(table)
    nodes = {
        "embed": (L.Embedding(vectorizer.size("user"), 4, sparse=True), "user"),
        "merge": (L.Merge(), "embed", "other"),
        "hidden": (L.Dense(16), "merge"),
        "norm": (L.BatchNorm(), "hidden"),
        "relu": (L.Activation("relu"), "norm"),
        "drop": (L.Dropout(0.1), "relu"),
        "click": (L.Output(1, loss="binary_cross_entropy"), "drop"),
    }
    net = jaxdl.Graph(["user", "other"], nodes, ["click"])
    config = stats.StatsConfig(reporting_frequency=REPORT_EVERY)
    result = jaxdl.fit(
        net,
        optax.adam(0.03),
        vectorizer.stream(table),
        epochs=6,
        batch_size=64,
        strategy=parallel.ThresholdSharing(threshold=parallel.Quantile(density=0.1), devices=4),
        listeners=[stats.StatsListener(folder / "stats", config), *listeners],
        checkpoint_dir=jaxdl.Checkpoints(folder / "checkpoints", every_steps=SAVE_EVERY),
        progress=False,
    )
    jaxdl.save(folder / "model", net, result.params, result.state, vectorizer=vectorizer)
    return net, vectorizer, result


if __name__ == "__main__":
    train(*map(Path, sys.argv[1:]), [WaitToBeKilled()])
