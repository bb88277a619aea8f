"""A damaged model, vectorizer or run raises FormatError, or gives what it gave."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl import stats
from jaxdl.data import Vectorizer
from jaxdl.stats.storage import RunDatabase, reading
from tests.storage import mutations

TESTS = Path(__file__).parents[1]
OLD_MODEL = TESTS / "stored" / "model-1"
OLD_VECTORIZER = TESTS / "data" / "vectorizer_v1"
OLD_RUN = TESTS / "stats" / "samples" / "version-1"
# Where a format is one file, a folder without it has nothing that could be called damaged.
OR_ABSENT = (jaxdl.FormatError, FileNotFoundError)


def open_model(folder, **options):
    model = jaxdl.load(folder, **options)
    variables = jax.tree.map(lambda a: np.asarray(a).tolist(), (model.params, model.state))
    return model.net, variables, model.vectorizer


def open_run(folder):
    run = stats.read_run(folder)
    with reading(folder) as tables:
        return repr((dataclasses.asdict(run), tables.losses(), stats.diagnose(run)))


def halve(x):
    return x / 2


def test_a_model(tmp_path):
    net = jaxdl.Sequential([L.Dense(2, activation=halve), L.BatchNorm(), L.Output(2)])
    vec = Vectorizer({"x": jaxdl.data.Standardize("x")}).fit({"x": [1, 2, 4]})
    shapes = jax.eval_shape(lambda: net.init(jax.random.key(0), np.ones((1, 1))))
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.3, leaf.dtype), shapes)
    jaxdl.save(tmp_path / "model", net, *variables, vectorizer=vec)
    open_it = functools.partial(open_model, custom=[halve])
    assert mutations.check(tmp_path / "model", tmp_path / "copy", open_it, trials=250) > 200


def test_a_vectorizer(tmp_path):
    Vectorizer.load(OLD_VECTORIZER).save(tmp_path / "vec")
    refused = mutations.check(
        tmp_path / "vec", tmp_path / "copy", Vectorizer.load, trials=250, refusals=OR_ABSENT
    )
    assert refused > 200


@pytest.mark.parametrize("mutate", [mutations.mutate_a_file, mutations.mutate_a_row])
def test_a_run(mutate, tmp_path):
    shutil.copytree(OLD_RUN, tmp_path / "run")
    expected = open_run(tmp_path / "run")
    RunDatabase(tmp_path / "run").close()  # a writer gives the rows of an old run their checksums
    refused = mutations.check(
        tmp_path / "run", tmp_path / "copy", open_run, trials=200, mutate=mutate, refusals=OR_ABSENT
    )
    assert refused > 100
    assert open_run(tmp_path / "run") == expected


@pytest.mark.parametrize(
    ("sample", "open_it", "mutate"),
    [
        (OLD_MODEL, jaxdl.load, mutations.mutate_a_file),
        (OLD_VECTORIZER, Vectorizer.load, mutations.mutate_a_file),
        (OLD_RUN, stats.read_run, mutations.mutate_a_file),
        (OLD_RUN, open_run, mutations.mutate_a_row),
    ],
    ids=["model", "vectorizer", "run", "rows"],
)
def test_files_without_a_checksum_may_open_but_raise_nothing_else(
    sample, open_it, mutate, tmp_path
):
    options = {"trials": 120, "mutate": mutate, "refusals": OR_ABSENT}
    assert mutations.check(sample, tmp_path / "copy", lambda f: bool(open_it(f)), **options) > 20


@pytest.mark.parametrize("key", ["dict", "array", "kernel", "options", "type", "params", "nodes"])
def test_a_renamed_key_is_noticed_without_a_checksum(key, tmp_path):
    shutil.copytree(OLD_MODEL, tmp_path, dirs_exist_ok=True)
    before, _, after = (tmp_path / "model.json").read_text().rpartition(f'"{key}":')
    (tmp_path / "model.json").write_text(f'{before}"{key}x":{after}')
    with pytest.raises(jaxdl.FormatError):
        jaxdl.load(tmp_path)


def test_an_edit_on_purpose_opens_once_the_checksum_is_deleted(tmp_path):
    Vectorizer({"x": "old"}).fit({"old": [1]}).save(tmp_path)
    file = tmp_path / "vectorizer.json"
    document = json.loads(file.read_text().replace("old", "new"))
    file.write_text(json.dumps(document))
    with pytest.raises(jaxdl.FormatError, match='delete its "checksum" entry'):
        Vectorizer.load(tmp_path)
    del document["checksum"]
    file.write_text(json.dumps(document))
    assert Vectorizer.load(tmp_path).feature_names("x") == ["new"]
