"""Data frames are read by position, with a warning wherever that can go wrong."""

import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxdl
from jaxdl import MultiDataSet
from jaxdl import layers as L

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLUMNS = {"age": [1.0, 2.0, 3.0], "height": [4.0, 5.0, 6.0]}
FRAME, Y = pd.DataFrame(COLUMNS), pd.Series([0.0, 1.0, 2.0])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
@pytest.mark.parametrize(
    "give",
    [
        MultiDataSet,
        lambda frame: MultiDataSet({"x": frame}),
        lambda frame: MultiDataSet([frame, np.ones(3)]),
        lambda frame: MultiDataSet(np.ones(3), frame),
        lambda frame: MultiDataSet.from_sequences([frame, frame]),
    ],
)
def test_named_columns_warn_once(make, give):
    with pytest.warns(UserWarning, match=r"age, height.*by position.*Vectorizer") as caught:
        give(make(COLUMNS))
    assert [warning.filename for warning in caught] == [__file__]


def test_fit_evaluate_and_predict_warn():
    net = jaxdl.Sequential([L.Output(1, loss="mse")])
    with pytest.warns(UserWarning, match="by position") as caught:
        result = jaxdl.fit(net, optax.sgd(0.01), (FRAME, Y), validation=(FRAME, Y), progress=False)
    assert len(caught) == 2
    with pytest.warns(UserWarning, match="by position"):
        jaxdl.evaluate(net, result.params, result.state, (FRAME, Y))
    with pytest.warns(UserWarning, match="by position"):
        jaxdl.predict(net, result.params, result.state, FRAME[["height", "age"]])


def test_indexes_in_different_orders_warn():
    with pytest.warns(UserWarning, match="features and labels list the same rows"):
        MultiDataSet({"age": FRAME["age"]}, Y[::-1])


def test_what_has_no_order_to_confuse_is_silent():
    MultiDataSet(FRAME[["age"]][::-1], Y[::-1])
    MultiDataSet(FRAME.to_numpy(), Y[::-1])
    MultiDataSet([FRAME["age"], FRAME["height"]], Y.set_axis([7, 8, 9]))
    MultiDataSet(pd.DataFrame(np.ones((3, 2))), pl.DataFrame(np.ones((3, 2))))
