"""From a table in a file, through a killed run on four devices, to a served model."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from sklearn.metrics import roc_auc_score

import jaxdl
from jaxdl import stats
from tests.helpers import assert_close, assert_identical
from tests.integration import click_model
from tests.integration.killing import ROOT, measured, run_until_killed

SERVE = """
import sys, numpy, jaxdl
model, table, out = sys.argv[1:]
numpy.save(out, jaxdl.load(model).predict(table))
"""


def click_log(rows, seed):
    """Neither the user nor the price tells a click alone."""
    rng = np.random.default_rng(seed)
    user, price = rng.integers(30, size=rows), rng.uniform(10, 90, rows).round(2)
    columns = {"userid": [f"u{n}" for n in user], "weekday": rng.integers(7, size=rows)}
    return pa.table(columns | {"price": price, "click": (user % 2 == 0) & (price < 50)})


@pytest.mark.slow
def test_killed_resumed_saved_and_served(tmp_path, capsys):
    table, broken, unbroken = (tmp_path / name for name in ("clicks.csv", "broken", "unbroken"))
    pyarrow.csv.write_csv(click_log(610, seed=0), table)

    run_until_killed(click_model, table, broken)
    assert stats.read_run(broken / "stats").status == "running"
    _, _, resumed = click_model.train(table, broken)
    assert f"Resuming from step {click_model.SAVE_EVERY} " in capsys.readouterr().out

    net, vectorizer, expected = click_model.train(table, unbroken)
    assert_identical(*((r.params, r.state, r.history.steps) for r in (resumed, expected)))
    assert expected.history.steps["examples"].sum() == 6 * 610
    assert measured(broken) == measured(unbroken)
    assert [row[0] for row in measured(broken)] == list(range(3, 61, click_model.REPORT_EVERY))
    assert stats.read_run(broken / "stats").status == "finished"

    new, raw, served = click_log(200, seed=1), tmp_path / "new.csv", tmp_path / "served.npy"
    pyarrow.csv.write_csv(new.select(["price", "weekday", "userid"]), raw)
    command = [sys.executable, "-c", SERVE, broken / "model", raw, served]
    subprocess.run(command, cwd=ROOT, check=True)
    here = jaxdl.predict(net, expected.params, expected.state, vectorizer.transform(new))
    assert_close(np.load(served), here)
    assert roc_auc_score(new["click"].to_numpy(), np.load(served)) > 0.95
