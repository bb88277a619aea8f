"""Deeply nested networks."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl.network import plan


def nested(depth, offset=1):
    net = jaxdl.Sequential([L.Shift(offset)])
    for _ in range(depth - 1):
        net = jaxdl.Sequential([net, L.Shift(1)])
    return net


def test_each_level_is_planned_once(monkeypatch):
    levels, run_order = [], plan.run_order
    monkeypatch.setattr(plan, "run_order", lambda nodes: levels.append(1) or run_order(nodes))
    net = nested(300)
    assert net.apply({}, {}, np.zeros((1, 1), "f4"))[0] == 300
    assert len(levels) == 300


def test_the_deepest_networks_compare_and_a_deeper_one_is_refused():
    deepest = nested(400)
    assert deepest == nested(400)
    assert deepest != nested(400, offset=2)
    with pytest.raises(jaxdl.GraphError, match="nested 400 deep"):
        jaxdl.Sequential([deepest])


def test_a_plan_does_not_depend_on_whether_inner_networks_have_theirs():
    def planned(inner_first):
        core = jaxdl.Sequential([L.Dense(2), L.Dense(2, l2=3.0)], activation="relu")
        nodes = {"a": (core, "x"), "b": (L.Shared("a"), "a")}
        middle = jaxdl.Graph(["x"], nodes, ["b"], l2=1.0, activation="elu", compute_dtype="float16")
        if inner_first:
            assert len(core.plan.steps) + len(middle.plan.steps) == 6
        outer = jaxdl.Sequential([L.Dense(2), middle, L.Dense(1)], l2=2.0, remat="graph_0/a")
        return dataclasses.asdict(outer.freeze("graph_0/b/dense_1").plan)

    found = planned(False)
    assert found == planned(True)
    step = found["steps"][4]
    assert (step["path"], step["owner"]) == ("graph_0/b/dense_1", "graph_0/a/dense_1")
    assert (step["dtype"], step["frozen"], step["layer"]["l2"]) == (jnp.float16, True, 3.0)
    assert [step["layer"]["activation"] for step in found["steps"]] == [None, *["relu"] * 4, None]
