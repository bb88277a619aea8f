"""How many bikes will be rented in the next hour? A GRU reads the 24 hours before it.

    python -m experiments.bike_rentals --data bike_hour.csv [--validation]

The data is hour.csv of UCI Bike Sharing (Fanaee-T and Gama, 2013; CC BY 4.0), published at
https://archive.ics.uci.edu/dataset/275. Of its hours, 165 are absent. The last fifth is the test.
`--validation` scores the tenth before it instead, as was done to choose the settings.
Of the hour to forecast, the model knows the calendar and the weather, but no count.
"""

import argparse
from pathlib import Path

import numpy as np
import optax
import pandas as pd

import jaxdl
from jaxdl import layers as L
from jaxdl.data import Log, OneHot, Standardize, Vectorizer, Window

EPOCHS, BATCH_SIZE = 20, 128
RENTALS = Log("cnt", shift=20, standardize=True)
CIRCUMSTANCES = [
    *(OneHot("hr"), "workingday", "holiday"),
    *map(Standardize, ("weathersit", "temp", "hum", "windspeed")),
]
UNFITTED = Vectorizer(
    inputs={
        "past": Window([RENTALS, *CIRCUMSTANCES], 24, time="time", step="1h", lag=1),
        "now": [*CIRCUMSTANCES, OneHot("weekday")],
    },
    labels={"cnt": RENTALS},
)
NET = jaxdl.Graph(
    inputs=["past", "now"],
    nodes={
        "gru": (L.GRU(48, return_sequences=False), "past"),
        "merge": (L.Merge(), "gru", "now"),
        "hidden": (L.Dense(128, activation="relu"), "merge"),
        "cnt": (L.Output(1, loss="mae"), "hidden"),
    },
    outputs=["cnt"],
)


def run(path: Path, validation: bool = False) -> tuple[float, float]:
    """The model's mean absolute error, and that of repeating the row before."""
    hours = pd.read_csv(path)
    hours["time"] = pd.to_datetime(hours["dteday"]) + pd.to_timedelta(hours["hr"], unit="h")
    start, end = (round(share * len(hours)) for share in ((0.7, 0.8) if validation else (0.8, 1)))
    vec = UNFITTED.fit(hours[:start])
    rows = vec.transform(hours)  # at once, so that the first test rows have their past
    schedule = optax.cosine_decay_schedule(5e-3, EPOCHS * -(-start // BATCH_SIZE))
    result = jaxdl.fit(
        NET,
        optax.adamw(schedule, weight_decay=0.05),
        rows[:start],
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        progress=False,
    )
    scored = slice(start, end)
    model = jaxdl.Model(NET, result.params, result.state, vec)
    return model.evaluate(rows[scored])["mae"], np.abs(hours["cnt"].diff()[scored]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="hour.csv")
    parser.add_argument("--validation", action="store_true", help="leave the test rows alone")
    args = parser.parse_args()
    error, naive = run(args.data, args.validation)
    print(f"MAE {error:.1f} rentals an hour; repeating the hour before gives {naive:.1f}")


if __name__ == "__main__":
    main()
