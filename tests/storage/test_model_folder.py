"""Saving beside other people's files, other writers, readers, kills and a full disk."""

import errno
import itertools
import os
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxdl
from jaxdl import layers as L
from jaxdl._util import files
from jaxdl.data import Index, Vectorizer
from jaxdl.storage import model_folder

NET = jaxdl.Sequential([L.Embedding(4, 1)])


def vectorizer(number):
    return Vectorizer({"input": Index("id")}).fit({"id": [number]})


def save(folder, number):
    """A model whose weights and vocabulary both say which it is."""
    params = {"embedding_0": {"embedding": np.full((4, 1), number, np.float32)}}
    jaxdl.save(folder, NET, params, {}, vectorizer=vectorizer(number))


def loaded(folder):
    model = jaxdl.load(folder)
    (number,) = set(np.asarray(model.params["embedding_0"]["embedding"]).flat)
    assert model.vectorizer.vocabulary("input") == (f"{number:.0f}",)
    return number


def contents(folder):
    found = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def kinds(folder):
    return sorted(name.partition("-")[0] for name in os.listdir(folder))


ONE_MODEL = ["model.json", "vectorizer", "weights"]


def test_files_that_only_look_like_parts_are_kept(tmp_path):
    save(tmp_path, 1)
    (old_vectorizer,) = tmp_path.glob("vectorizer-*")
    before = set(contents(tmp_path))
    shutil.copy(tmp_path / "model.json", tmp_path / "model-202412261030.json")
    shutil.copy(next(tmp_path.glob("weights-*")), tmp_path / "weights-202412261030.safetensors")
    vectorizer(1).save(tmp_path / "vectorizer-202412261030")
    (tmp_path / "model-202412261031.json").write_text('{"accuracy": 0.9}')
    (tmp_path / "model-202412261032.json").mkdir()
    (old_vectorizer / "notes.txt").write_text("mine")
    mine = {name: data for name, data in contents(tmp_path).items() if name not in before}
    save(tmp_path, 2)
    after = contents(tmp_path)
    assert mine.items() <= after.items()
    assert (before & set(after), len(after)) == ({"model.json"}, len(mine) + 3)


@pytest.mark.parametrize(
    "text", ["{'a': 1}", "// mine\n{}", "[1]", "[" * 5000, '{"version": 1}'], ids=range(5)
)
@pytest.mark.parametrize("name", ["model.json", "vectorizer.json"])
def test_a_foreign_file_is_not_replaced(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(jaxdl.FormatError, match="something else wrote it") as caught:
        save(tmp_path, 1) if name == "model.json" else vectorizer(1).save(tmp_path)
    assert caught.value.reason == "foreign"
    assert contents(tmp_path) == {name: text.encode()}


@pytest.mark.parametrize("kept", [None, -20])
def test_what_the_first_release_wrote_is_replaced_even_if_damaged(kept, tmp_path):
    tests = Path(__file__).parents[1]
    shutil.copytree(tests / "stored" / "model-1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(tests / "data" / "vectorizer_v1", tmp_path, dirs_exist_ok=True)
    for file in (tmp_path / "model.json", tmp_path / "vectorizer.json"):
        file.write_bytes(file.read_bytes()[:kept])
    save(tmp_path, 1)
    vectorizer(2).save(tmp_path)
    assert (loaded(tmp_path), Vectorizer.load(tmp_path)) == (1, vectorizer(2))
    assert kinds(tmp_path) == sorted([*ONE_MODEL, "predictions.json", "vectorizer.json"])


@pytest.mark.parametrize("is_first", [True, False])
def test_a_kill_at_any_moment_leaves_a_whole_model_and_strands_nothing(
    is_first, tmp_path, monkeypatch
):
    folder, moments = tmp_path / "model", []
    if not is_first:
        save(folder, 1)

    def after_a_copy(operation):
        def run(*args, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return operation(*args, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        save(folder, 2)
    found = []
    for moment in moments:
        try:
            found.append(loaded(moment))
        except jaxdl.FormatError as error:
            found.append(error.reason)
        save(moment, 3)
        assert (kinds(moment), len(contents(moment))) == (ONE_MODEL, 3)
    assert [key for key, _ in itertools.groupby(found)] == ["foreign" if is_first else 1, 2]


def test_threads_that_save_and_load_at_once_see_only_whole_models(tmp_path):
    save(tmp_path, 0)
    with ThreadPoolExecutor(3) as pool:
        saves = [pool.submit(save, tmp_path, number) for number in range(1, 25)]
        while not all(future.done() for future in saves):
            loaded(tmp_path)
    assert [future.exception() for future in saves] == [None] * 24
    assert loaded(tmp_path) > 0
    assert kinds(tmp_path) == ONE_MODEL


def test_threads_that_save_vectorizers_at_once_leave_a_whole_one(tmp_path):
    vectorizers = [vectorizer("x" * 100 * n) for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda vec: vec.save(tmp_path), vectorizers))
    assert Vectorizer.load(tmp_path) in vectorizers
    assert os.listdir(tmp_path) == ["vectorizer.json"]


@pytest.mark.parametrize("before", [True, False], ids=["before_the_weights", "after_them"])
def test_a_load_that_a_save_overtakes_gives_the_new_model(before, tmp_path, monkeypatch):
    save(tmp_path, 1)
    read = model_folder.read_weights

    def overtaken(file):
        monkeypatch.undo()
        arrays = None if before else read(file)
        save(tmp_path, 2)
        return arrays or read(file)

    monkeypatch.setattr(model_folder, "read_weights", overtaken)
    assert loaded(tmp_path) == 2


def test_loading_writes_nothing(tmp_path):
    save(tmp_path, 1)
    folders = [tmp_path, *tmp_path.glob("vectorizer-*")]
    for folder in folders:
        os.utime(folder, (0, 0))
    assert loaded(tmp_path) == 1
    assert [folder.stat().st_mtime for folder in folders] == [0, 0]


def test_a_full_disk_is_an_oserror_and_leaves_the_old_model_alone(tmp_path):
    save(tmp_path, 1)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    net = jaxdl.Sequential([L.Embedding(2**22, 1)])
    params = {"embedding_0": {"embedding": np.zeros((2**22, 1), np.float32)}}
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(OSError, match="weights-") as caught:
            jaxdl.save(tmp_path, net, params, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (contents(tmp_path), kinds(tmp_path)) == (before, ONE_MODEL)


def test_the_lock_admits_one_at_a_time_though_its_file_comes_and_goes(tmp_path):
    inside = threading.Lock()

    def enter(_):
        with files.locked(tmp_path, "model"):
            assert inside.acquire(blocking=False)
            os.listdir(tmp_path)  # lets the other threads run
            inside.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enter, range(300)))


HOLD_THE_LOCK = """
import pathlib, sys
from jaxdl._util import files
with files.locked(pathlib.Path(sys.argv[1]), "model"):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_a_process_that_is_killed_releases_the_lock(tmp_path):
    command = [sys.executable, "-c", HOLD_THE_LOCK, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as child:
        assert child.stdout.readline() == b"held\n"
        with pytest.raises(TimeoutError), files.locked(tmp_path, "model", timeout=0):
            pass
        child.kill()
    save(tmp_path, 1)
    assert (loaded(tmp_path), kinds(tmp_path)) == (1, ONE_MODEL)
