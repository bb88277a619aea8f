"""The data behind the comparison page."""

import math

import pytest

from jaxdl.ui.comparison import comparison
from jaxdl.ui.outline import leading, outline
from tests.ui.runs import open_run


def compare(folder, **runs):
    for name, fields in runs.items():
        with open_run(folder / name, **fields):
            pass
    table = comparison([outline(name, folder / name) for name in runs])
    return {column["name"]: column["values"] for column in table["settings"]}


def test_only_settings_that_differ_get_a_column_and_old_runs_cause_none(tmp_path):
    plain = {"seed": 0, "note": "x", "strategy": None}
    sharing = {"seed": 0, "strategy": "ThresholdSharing", "strategy.timeout": 9}
    found = compare(tmp_path, a={"settings": plain}, b={"settings": sharing}, old={})
    assert found == {
        "note": {"a": "x", "b": None},
        "strategy": {"a": None, "b": "ThresholdSharing"},
    }


def test_an_option_that_changes_alike_in_many_layers_gets_one_column(tmp_path):
    def model(rate, depth, **options):
        nodes = [("dense", "Dense", {"units": "4", **options})]
        nodes += [(f"drop_{n}", "Dropout", {"rate": rate}) for n in range(depth)]
        keys = ("path", "layer", "options")
        return {"nodes": [dict(zip(keys, node, strict=True), inputs=[]) for node in nodes]}

    found = compare(tmp_path, a={"model": model("0.1", 3)}, b={"model": model("0.5", 4, l2="1")})
    assert found == {
        "layers": {"a": 4, "b": 5},
        "dense.l2": {"a": None, "b": "1"},
        "drop_0.rate (+2)": {"a": "0.1", "b": "0.5"},
    }


def test_the_best_is_known_only_of_jaxdls_own_figures_and_is_never_a_nan(tmp_path):
    with open_run(tmp_path) as store:
        for step, value in enumerate([math.nan, 0.5, 0.25, math.inf], 1):
            store.add_evaluation(step, dict.fromkeys(("val_loss", "val_auc", "bleu"), value))
    extremes = {"lowest": (0.25, 3), "highest": (0.5, 2), "last": (None, 4)}
    best = {"val_loss": "lowest", "val_auc": "highest", "bleu": None}
    expected = {name: {"best": which, **extremes} for name, which in best.items()}
    assert outline("a", tmp_path)["figures"] == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train_loss train_accuracy valid_loss", "valid_loss"),
        ("test_loss loss/train val_loss", "val_loss test_loss"),
        ("train_loss constraint", "constraint"),
        ("train_loss", "train_loss"),
    ],
)
def test_runs_are_judged_by_held_out_figures(names, expected):
    assert leading(names.split()) == expected.split()


def test_a_run_with_only_training_figures_does_not_decide_the_ranking(tmp_path):
    for name in ("train_loss", "valid_loss"):
        with open_run(tmp_path / name) as store:
            store.add_evaluation(10, {"train_loss": 1.0, name: 2.0})
    table = comparison([outline(folder.name, folder) for folder in sorted(tmp_path.iterdir())])
    assert table["leading"] == ["valid_loss"]


def test_integers_that_a_float_would_round_are_given_as_text(tmp_path):
    found = compare(tmp_path, **{f"r{n}": {"settings": {"seed": 2**60 + n}} for n in (1, 2)})
    assert found == {"seed": {"r1": "1152921504606846977", "r2": "1152921504606846978"}}
