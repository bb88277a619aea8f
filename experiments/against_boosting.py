"""jaxdl.sklearn's estimators beside scikit-learn's gradient boosting, both with no settings.

    python -m experiments.against_boosting --data FOLDER [--only adult flights ...] [--validation]

The folder holds adult.data and adult.test (see experiments.adult), flights.csv.zip (see
experiments.flight_delays) and bike_hour.csv (see experiments.bike_rentals). The other tables ship
with scikit-learn, or are made by it: in `noisy`, 52 of 60 columns say nothing. Every fifth row is
for the test, but Adult has its own. `--validation` leaves the test rows alone and scores a fifth of
the others, for choosing defaults.

Boosting takes at most 255 categories in a column, so it gets the most frequent.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, metrics

from experiments.adult import COLUMNS
from experiments.benchmarks.timing import machine, print_table
from jaxdl.sklearn import Classifier, Regressor

# What is known before a flight leaves.
FLIGHT_COLUMNS = [
    *("month", "day", "sched_dep_time", "sched_arr_time", "carrier", "flight", "tailnum"),
    *("origin", "dest", "distance"),
]
TABLES = ("adult", "flights", "bike", "breast_cancer", "digits", "diabetes", "noisy")
QUANTITIES = ("bike", "diabetes")

Rows = tuple[pd.DataFrame, pd.Series]


def every_fifth(x: pd.DataFrame, y: pd.Series) -> tuple[Rows, Rows]:
    held = np.arange(len(x)) % 5 == 0
    return (x[~held], y[~held]), (x[held], y[held])


def load(name: str, folder: Path) -> tuple[Rows, Rows]:
    if name == "adult":
        options = {"names": COLUMNS, "skipinitialspace": True, "na_values": "?", "comment": "|"}
        train, test = (pd.read_csv(folder / f"adult.{end}", **options) for end in ("data", "test"))
        return tuple((part, part.pop("income").str.startswith(">")) for part in (train, test))
    if name == "flights":
        flights = pd.read_csv(folder / "flights.csv.zip").dropna(subset="arr_delay")
        weekday = pd.to_datetime(flights[["year", "month", "day"]]).dt.weekday
        x = flights[FLIGHT_COLUMNS].assign(weekday=weekday)
        return every_fifth(x, flights["arr_delay"] >= 30)
    if name == "bike":
        hours = pd.read_csv(folder / "bike_hour.csv").drop(
            columns=["dteday", "casual", "registered"]
        )
        return every_fifth(hours.drop(columns="cnt"), hours["cnt"])
    if name == "noisy":
        x, y = datasets.make_classification(5_000, 60, n_informative=6, random_state=3)
        return every_fifth(pd.DataFrame(x), pd.Series(y))
    return every_fifth(*getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True))


def with_categories(x: pd.DataFrame, train: pd.DataFrame) -> pd.DataFrame:
    text = [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]
    kept = {name: train[name].value_counts().index[:255] for name in text}
    return x.assign(**{n: pd.Categorical(x[n].where(x[n].isin(k)), k) for n, k in kept.items()})


def score(model, x: pd.DataFrame, y: pd.Series) -> float:
    if not hasattr(model, "classes_"):
        return metrics.r2_score(y, model.predict(x))
    chances = model.predict_proba(x)
    chances = chances[:, 1] if chances.shape[1] == 2 else chances
    return metrics.roc_auc_score(y, chances, multi_class="ovr")


def compare(name: str, folder: Path, validation: bool) -> Iterator[tuple[float, float]]:
    """The score and the seconds of fitting: the network's, and then boosting's."""
    (x, y), test = load(name, folder)
    (x, y), (x_test, y_test) = every_fifth(x, y) if validation else ((x, y), test)
    kind = "Regressor" if name in QUANTITIES else "Classifier"
    boosting = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0)
    for model, prepare in (
        (Regressor() if name in QUANTITIES else Classifier(), lambda rows: rows),
        (boosting, lambda rows: with_categories(rows, x)),
    ):
        began = time.perf_counter()
        model.fit(prepare(x), y)
        seconds = time.perf_counter() - began
        yield score(model, prepare(x_test), y_test), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    print(machine())

    def row(name: str) -> list[str]:
        found = compare(name, args.data, args.validation)
        figures = (f"{value:.4f} in {seconds:.1f} s" for value, seconds in found)
        return [name, "R2" if name in QUANTITIES else "AUC", *figures]

    print_table(["Table", "Score", "jaxdl", "Gradient boosting"], map(row, args.only))


if __name__ == "__main__":
    main()
