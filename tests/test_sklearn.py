import logging
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import permutation_importance
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxdl
from jaxdl import layers as L
from jaxdl.data import Index, Standardize, Table, Vectorizer
from jaxdl.sklearn import Classifier, Regressor

SMALL = {"hidden": (16,), "batch_size": 32, "max_epochs": 15, "learning_rate": 0.02}
NOT_MET = {
    "check_sample_weight_equivalence_on_dense_data": "a repeated row changes the random batches",
}


@pytest.mark.slow
@parametrize_with_checks(
    [Classifier(**SMALL), Regressor(**SMALL)], expected_failed_checks=lambda estimator: NOT_MET
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    columns = {"age": rng.normal(40, 9, 600), "noise": rng.normal(size=600)}
    x = pd.DataFrame(columns | {"town": rng.choice([f"t{n}" for n in range(80)], 600)})
    x.loc[::50, "noise"] = np.nan
    return x, pd.Series(np.where(x["age"] > 45, "old", "young"), name="group")


@pytest.fixture(scope="module")
def fitted(people):
    return Classifier(**SMALL).fit(*people)


def test_a_frame_needs_no_preparing_and_the_model_serves_requests(people, fitted, tmp_path):
    x, y = people
    chances = fitted.predict_proba(x)
    assert fitted.score(x, y) > 0.95
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(x), chances)
    np.testing.assert_array_equal(fitted.predict_proba(pl.from_pandas(x)), chances)
    model = fitted.model_
    jaxdl.save(tmp_path, model.net, model.params, model.state, vectorizer=model.vectorizer)
    served = jaxdl.load(tmp_path)
    np.testing.assert_allclose(served.predict(x.to_dict("records")[3]), chances[3:4], atol=1e-5)
    assert served.evaluate(x.assign(group=y))["accuracy"] == pytest.approx(fitted.score(x, y))
    importance = permutation_importance(fitted, x, y, n_repeats=1, random_state=0)
    assert importance.importances_mean[0] > 0.2 > importance.importances_mean[1:].max()


def test_folds_compile_nothing_more(people, fitted, caplog):
    x, y = people
    cross_val_score(Classifier(**SMALL), x, y, cv=[(np.arange(500), np.arange(500, 600))])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        grid = {"class_weight": [None, "balanced"]}
        search = GridSearchCV(Classifier(**SMALL), grid, cv=4, error_score="raise").fit(x, y)
        assert "Compiling" not in caplog.text
        jax.jit(lambda a: a + 1)(1)
        assert "Compiling" in caplog.text
    assert search.best_score_ > 0.9


def test_in_a_pipeline_with_calibration_and_class_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 2))
    y = x[:, 0] + rng.normal(size=900) > 2
    plain, balanced = (Classifier(**SMALL, class_weight=w).fit(x, y) for w in (None, "balanced"))
    assert recall_score(y, balanced.predict(x)) > recall_score(y, plain.predict(x)) + 0.25
    calibrated = make_pipeline(StandardScaler(), CalibratedClassifierCV(balanced, cv=2)).fit(x, y)
    assert calibrated.predict_proba(x)[:, 1].mean() == pytest.approx(y.mean(), abs=0.02)
    assert balanced.predict_proba(x)[:, 1].mean() > y.mean() + 0.1


def test_columns_that_say_nothing_are_dropped():
    x = np.random.default_rng(0).normal(size=(600, 20))
    y = 2 * x[:, 0] + np.random.default_rng(1).normal(size=600) / 4
    regressor = Regressor(**SMALL).fit(x[:300], y[:300])
    assert regressor.score(x[300:], y[300:]) > 0.97  # 0.985 at best


def test_it_stops_early_on_noise(people):
    noise = np.random.default_rng(1).integers(2, size=600)
    stopped = Classifier(**SMALL | {"max_epochs": 500}, patience=2).fit(people[0], noise)
    assert stopped.n_iter_ == len(stopped.losses_) <= np.argmin(stopped.losses_) + 3 < 100


def test_a_regressor_with_a_net_and_a_vectorizer_of_ones_own(people):
    x, _ = people
    y = 1e6 + 100 * x["age"].rename("pay")

    def net(vec):
        nodes = {
            "towns": (L.Embedding(vec.size("town"), 2), "town"),
            "both": (L.Merge(), "towns", "age"),
            "pay": (L.Output(1, loss="huber"), "both"),
        }
        return jaxdl.Graph(["town", "age"], nodes, ["pay"])

    vec = Vectorizer({"town": Index("town"), "age": Standardize("age")})
    regressor = Regressor(**SMALL | {"max_epochs": 30}, net=net, vectorizer=vec).fit(x, y)
    error = np.abs(regressor.predict(x) - y).mean()
    assert error < 60
    assert regressor.model_.evaluate(x.assign(pay=y))["mae"] == pytest.approx(error, 1e-3)


def test_a_table_gives_options_and_a_column_may_be_named_like_the_label():
    size = np.arange(100.0)
    x, price = pd.DataFrame({"y": [f"{n} mm" for n in size]}), 500 + 30 * size
    regressor = Regressor(**SMALL | {"hidden": 16}).fit(table := Table(x, symbols="mm"), price)
    found, model = regressor.predict(table), regressor.model_
    np.testing.assert_allclose(found, price, atol=200)
    scores = model.evaluate({"y": size, "y_label": price})
    assert scores["mae"] == pytest.approx(np.abs(found - price).mean(), 1e-3)


def test_mistakes_are_named(people, fitted):
    x, y = people
    with pytest.raises(ValueError, match=r"2 classes, so net must end with Output\(2\), or"):
        Classifier(net=jaxdl.Sequential([L.Output(3)])).fit(x[["age"]], y)
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.predict(x.rename(columns={"age": "years"}))
    with pytest.raises(ValueError, match="batch_size == 0"):
        Classifier(batch_size=0).fit(x, y)


@pytest.mark.slow
def test_the_defaults_are_near_gradient_boosting(shared_data):
    from experiments import against_boosting

    (ours, _), (theirs, _) = against_boosting.compare("adult", shared_data, validation=False)
    assert ours > theirs - 0.01
