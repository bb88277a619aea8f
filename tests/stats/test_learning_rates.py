import numpy as np
import optax
import pytest

from jaxdl._util.sparse_rows import SplitState
from jaxdl.stats.learning_rates import injected_rates


def injected(rate):
    return optax.inject_hyperparams(optax.sgd)(rate)


@pytest.mark.parametrize(
    ("dense", "sparse", "expected"),
    [
        (injected(0.5), injected(2.0), {"out/bias": ("dense", 0.5), "ids/t": ("ids/t", 2)}),
        (injected(0.5), optax.sgd(2.0), {"out/bias": ("dense", 0.5)}),
        (optax.chain(optax.clip(1), injected(0.5)), optax.adam(2.0), {"out/bias": ("dense", 0.5)}),
        (optax.sgd(0.5), injected(2.0), {"ids/t": ("ids/t", 2)}),
    ],
)
def test_a_table_with_an_optimiser_of_its_own_never_gets_the_others_rate(dense, sparse, expected):
    state = SplitState(
        dense.init({"out": {"bias": np.ones(1)}}), {"ids/t": sparse.init(np.ones(1))}
    )
    rates, groups = injected_rates(state, ["out/bias", "ids/t"])
    assert {path: (group, rates[group]) for path, group in groups.items()} == expected


def test_moments_under_a_parameters_path_do_not_make_it_a_group():
    state = optax.chain(optax.scale_by_adam(), injected(0.5)).init({"out/bias": np.ones(1)})
    assert injected_rates(state, ["out/bias"]) == ({"all": 0.5}, {"out/bias": "all"})
