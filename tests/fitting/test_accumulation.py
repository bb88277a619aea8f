import optax
import pytest

from jaxdl import Sequential, layers, parallel, stats
from tests.fitting.test_fit import X, Y, fit

GATHERING = {
    "MultiSteps": lambda k: optax.MultiSteps(optax.sgd(0.1), k),
    "apply_every": lambda k: optax.chain(optax.apply_every(k), optax.sgd(0.1)),
}


def batches(*sizes):
    return [(X[:size], Y[:size]) for size in sizes]


@pytest.mark.parametrize(
    ("name", "strategy"), [("MultiSteps", None), ("apply_every", parallel.ParameterAveraging(2))]
)
def test_dropped_batches_are_warned_of(name, strategy):
    with pytest.warns(UserWarning, match="The last 3 of 7 batches were dropped"):
        fit(optimizer=GATHERING[name](4), steps=7, strategy=strategy)


@pytest.mark.parametrize("name", GATHERING)
def test_only_batches_that_share_an_update_must_be_equal(name):
    fit(data=batches(3, 3, 1, 1), optimizer=GATHERING[name](2), epochs=2)
    with pytest.warns(UserWarning, match="Steps 3 and 4 have 3 and 1 rows.*unequally") as caught:
        fit(data=batches(3, 3, 3, 1), optimizer=GATHERING[name](2), epochs=2)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("optimizer", "kinds"), [(GATHERING["MultiSteps"](4), []), (optax.sgd(0.0), ["update_ratio"])]
)
@pytest.mark.filterwarnings("ignore:The last 3")
def test_steps_that_only_gather_are_not_taken_for_a_stall(optimizer, kinds):
    run = stats.MemoryStorage()
    listener = stats.StatsListener(run, stats.StatsConfig(reporting_frequency=1))
    fit(Sequential([layers.Output(1, loss="mse")]), optimizer=optimizer, listeners=[listener])
    assert [finding.kind for finding in stats.diagnose(run)] == kinds
