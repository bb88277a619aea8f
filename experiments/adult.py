"""Does a person earn more than $50,000 a year? Straight from the raw census files.

    python -m experiments.adult --data FOLDER

The folder holds adult.data and adult.test of the UCI Adult set (Becker and Kohavi, 1996; CC BY
4.0), published at https://archive.ics.uci.edu/dataset/2/adult. They have no header, a space after
each comma and "?" for no value. The test file starts with a stray line, and its labels end in a
full stop. A tenth of adult.data decides when training stops.
"""

import argparse
from pathlib import Path

import optax

import jaxdl
from jaxdl import layers as L
from jaxdl.data import Classes, OneHot, Standardize, Table, Vectorizer

COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
]
NUMBERS = ["age", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
# Gains and losses take few distinct amounts, and income is far from smooth in them.
CATEGORIES = [
    *("workclass", "education", "marital-status", "occupation", "relationship", "race", "sex"),
    *("native-country", "capital-gain", "capital-loss"),
]
INCOMES = ["<=50K", ">50K"]


def run(folder: Path) -> jaxdl.Evaluation:
    train = Table(folder / "adult.data", names=COLUMNS, missing="?")
    test = Table(folder / "adult.test", names=COLUMNS, missing="?", skip=1)
    features = [Standardize(name) for name in NUMBERS]
    features += [OneHot(name, min_count=5, unseen="ignore") for name in CATEGORIES]
    income = Classes("income", names=INCOMES, aliases={f"{name}.": name for name in INCOMES})
    vec = Vectorizer({"person": features}, {"income": income}).fit(train)

    data, validation = vec.transform(train).split(0.9, seed=0)
    net = jaxdl.Sequential([
        L.Dense(64, activation="relu"), L.Dropout(0.3), L.Output(1, loss="binary_cross_entropy"),
    ])  # fmt: skip
    stopping = jaxdl.listeners.EarlyStopping("val_auc", patience=3, restore_best=True)
    result = jaxdl.fit(
        net,
        optax.adam(2e-3),
        data,
        epochs=30,
        batch_size=256,
        validation=validation,
        listeners=[stopping],
    )
    return jaxdl.evaluate(net, result.params, result.state, vec.transform(test))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds adult.data and adult.test")
    evaluation = run(parser.parse_args().data)
    print(f"Test AUC {evaluation['auc']:.4f}, accuracy {evaluation['accuracy']:.1%}")


if __name__ == "__main__":
    main()
