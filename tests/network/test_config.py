"""Comparing a stored network with the present one, which decides whether a run may resume."""

import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl.network.config import describe, differences


def chain(*layers, **options):
    return describe(jaxdl.Sequential(layers, **options))


@pytest.mark.parametrize("name", ["remat", "name", "nodes", "network", "type", "options", "layer"])
def test_a_layer_may_be_named_like_a_key_of_the_description(name):
    stored, current = (chain(L.Dense(units, name=name)) for units in (2, 3))
    assert differences(stored, current) == [f"{name} units was 2 and is now 3"]


def test_what_differs_is_named():
    stored = chain(jaxdl.Sequential([L.Dense(2, name="a")], name="inner"))
    current = chain(jaxdl.Sequential([L.GRU(2, name="a")], name="inner"), L.Flatten(), l2=0.1)
    assert differences(stored, current) == [
        "outputs was ['inner'] and is now ['flatten_0']",
        "defaults l2 is new",
        "inner a type was 'Dense' and is now 'GRU'",
        "flatten_0 is new",
    ]


def test_remat_and_options_that_a_later_release_adds_are_no_difference():
    layer = L.Output(1, loss=jaxdl.losses.Huber(), name="out")
    stored, current = chain(layer), chain(layer, remat="out")
    options = stored["nodes"]["out"]["layer"]["options"]
    del stored["compute_dtype"], options["use_bias"], options["loss"]["options"]["delta"]
    assert differences(stored, current) == []
    assert len(differences(current, stored)) == 3
