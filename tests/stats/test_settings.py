import functools
import math
import pathlib

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdl import losses, parallel, stats
from jaxdl.ui.outline import outline
from jaxdl.ui.views import Snapshot, run_view
from tests.stats.test_listener import fit, light


def test_a_run_stores_fits_options_its_highest_rate_and_the_users_own():
    storage, schedule = stats.MemoryStorage(), optax.linear_schedule(0.001, 0.004, 3)
    listener = light(storage, 2, learning_rate=schedule, settings={"rate": 1e-3, "shuffle": "no"})
    fit([listener], steps=4, seed=7, strategy=parallel.ParameterAveraging(3))
    expected = {"rate": 1e-3, "shuffle": "no", "learning_rate": 0.004, "batch_size": 8, "seed": 7}
    expected |= {"strategy": "ParameterAveraging", "strategy.frequency": 3, "ema": None}
    settings = stats.read_run(storage).info.settings
    assert {name: settings[name] for name in expected} == expected


def test_a_resumed_run_keeps_the_highest_rate_of_each_group(tmp_path):
    for step, rate in ((10, 0.5), (20, 0.25)):
        with stats.Recorder(tmp_path) as recorder:
            recorder.record(step, 1.0, learning_rate={"head": rate, "*": step})
    settings = stats.read_run(tmp_path).info.settings
    assert settings == {"learning_rate.head": 0.5, "learning_rate.*": 20}


def resume(folder, after, rates, **settings):
    """Takes a step with each rate, and gives the settings that are then stored."""
    with stats.Recorder(folder, stats.StatsConfig(reporting_frequency=1), settings=settings) as r:
        r.start(step=after)
        for step, rate in enumerate(rates, after + 1):
            r.record(step, 1.0, learning_rate=rate)
    return stats.read_run(folder).info.settings


def test_steps_that_a_resume_drops_leave_no_settings_behind(tmp_path):
    resume(tmp_path, 0, [0.05, 0.1])
    assert resume(tmp_path, 2, [1e12], wild=True) == {"wild": True, "learning_rate": 1e12}
    assert resume(tmp_path, 2, [0.05]) == {"learning_rate": 0.1}
    assert resume(tmp_path, 3, [0.2, 0.3]) == {"learning_rate": 0.3}
    assert resume(tmp_path, 4, []) == {"learning_rate": 0.2}
    assert resume(tmp_path, 1, []) == {"learning_rate": 0.05}


def test_a_resume_counts_once_it_trains_and_what_it_changes_is_marked(tmp_path):
    resume(tmp_path, 0, [0.5, 0.5], batch_size=32, seed=1)
    assert resume(tmp_path, 2, [], batch_size=7, seed=1)["batch_size"] == 32
    assert resume(tmp_path, 2, [0.25], batch_size=50, seed=1)["batch_size"] == 50
    shown = {"batch_size": "32 → 50 (after step 2)", "seed": 1, "learning_rate": 0.5}
    assert (
        outline("a", tmp_path)["settings"] == run_view(Snapshot.of(tmp_path))["settings"] == shown
    )


def test_a_resume_that_trains_nothing_leaves_the_layers_options(tmp_path):
    for step, rate in ((0, "0.1"), (10, "0.5")):
        node = {"path": "a", "layer": "Dropout", "inputs": [], "options": {"rate": rate}}
        with stats.Recorder(tmp_path) as recorder:
            recorder.start(step=step, model={"nodes": [node]})
            if not step:
                recorder.record(10, 1.0)
    assert stats.read_run(tmp_path).info.model["nodes"][0]["options"] == {"rate": "0.1"}


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (np.float32(0.001), 0.001),
        (np.int64(3), 3),
        (np.True_, True),
        (math.inf, "inf"),
        ([64, 32], "(64, 32)"),
        (pathlib.PurePosixPath("data/a"), "data/a"),
        (jnp.bfloat16, "bfloat16"),
        (optax.adam, "adam"),
        (losses.CrossEntropy(label_smoothing=0.1), "CrossEntropy(label_smoothing=0.1)"),
        (functools.partial(fit), "partial"),  # not its address, which no two runs share
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_value_is_stored_as_a_number_or_a_text(value, stored):
    storage = stats.MemoryStorage()
    stats.Recorder(storage, settings={"outer": {"inner": value}}).close()
    assert repr(stats.read_run(storage).info.settings) == repr({"outer.inner": stored})


@pytest.mark.parametrize(("settings", "words"), [([1], "must be a dict"), ({1: 2}, "by strings")])
def test_mistakes_are_named_before_training(settings, words):
    with pytest.raises(TypeError, match=words):
        stats.StatsListener(stats.MemoryStorage(), settings=settings)
