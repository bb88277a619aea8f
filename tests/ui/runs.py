"""Stored runs made by hand, so that the dashboard's tests need no training."""

import contextlib
import sqlite3

from jaxdl.stats import Report, RunInfo, Summary
from jaxdl.stats.records import GarbageCollection, Memory, Performance
from jaxdl.stats.storage import FILE_NAME, RunDatabase

MARKUP = "<img src=x onerror=document.title='broken'><b>&amp;%{y}"
ENDS_SCRIPT = "</script><!--"


def summary(low=-1.0, high=1.0, histogram=(10, 40, 40, 10), **figures):
    defaults = {"mean": 0.0, "std": 0.4, "mean_magnitude": 0.3, "zeros": 0.0, "non_finite": 0}
    figures = {**defaults, "count": sum(histogram), **figures}
    return Summary(shape=(20, 5), min=low, max=high, histogram=histogram, **figures)


def report(step, layer="hidden", dead=0.0):
    weights = {f"{name}/kernel": summary() for name in (layer, "head")}
    return Report(
        step=step,
        loss=100 / step,
        time=1e9 + step,
        parameters=weights,
        gradients=weights,
        updates=weights,
        activations={layer: summary(dead_units=dead), "head": summary()},
        update_ratios=dict.fromkeys(weights, 1e-3),
        learning_rates={layer: 0.01},
        learning_rate_groups={f"{layer}/kernel": layer},
        sharing={
            "bytes_sent": 8,
            "threshold": 0.1,
            "density": 0.01,
            "format": 1,
            "residual_norm": 1,
        },
        scalars={layer: 1.0, "constructor": 2.0, "__proto__": 3.0},
        performance=Performance(total_seconds=step, total_batches=step, examples_per_second=64.0),
        memory=Memory(
            process_bytes=10**8, available_bytes=10**9, devices={"gpu:0": {"bytes_in_use": 10**6}}
        ),
        garbage_collection=GarbageCollection(collections=1, seconds=0.001),
    )


@contextlib.contextmanager
def open_run(folder, layer="hidden", **fields):
    nodes = [
        {"path": "input", "layer": "input", "inputs": [], "options": {}},
        {"path": layer, "layer": "Dense", "inputs": ["input"], "options": {"activation": "relu"}},
        {"path": "head", "layer": "Output", "inputs": [layer, "input"], "options": {}},
    ]
    shapes = {"parameters": {f"{name}/kernel": [20, 5] for name in (layer, "head")}}
    usual = {"model": {"name": ENDS_SCRIPT, "nodes": nodes}, "shapes": shapes}
    info = RunInfo(**usual | {"software": {"jax": "9"}} | fields)
    with contextlib.closing(RunDatabase(folder)) as store:
        store.begin(info, None)
        yield store


def write_run(folder, steps=(10, 20, 30), layer="hidden", dead=0.0):
    with open_run(folder, layer) as store:
        for step in steps:
            store.add_report(report(step, layer, dead))
            store.add_evaluation(step, {"val_loss": 200 / step, "val_accuracy": 0.75})
        store.set("status", "finished")
    return folder


def write_sweep(folder, count):
    """It is "run-0" that ends best, but the others were once better, and "run-1" the best."""
    for n in range(count):
        settings = {
            "learning_rate": 10.0 ** (n % 5 - 5),
            "seed": n,
            "batch_size": 32,
            MARKUP: n % 2,
        }
        losses = (0.9, 0.5, 0.404) if n == 0 else (0.9, 0.315 + n / 1000, 0.6 + n / 1000)
        with open_run(folder / f"run-{n}", settings=settings, started=1e9 + n) as store:
            store.add_report(report(30))
            for step, loss in zip((10, 20, 30), losses, strict=True):
                store.add_evaluation(step, {"val_loss": loss, "val_accuracy": 1 - loss})
            store.set("status", "finished")
    return folder


def damage_a_report(folder, step):
    """Not the latest, so that it shows only when the whole run is read."""
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as connection, connection:
        connection.execute("UPDATE reports SET report = '{}' WHERE step = ?", (step,))
