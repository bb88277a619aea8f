"""Checkpoints and models in a bucket, and on mounts that cannot rename folders."""

import errno
import itertools
import os
import shutil
import socket
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from etils import epath

import jaxdl
from jaxdl import layers as L
from jaxdl._util import files
from jaxdl.storage import checkpoint_arrays
from tests.fitting.test_fit import NOISY, fit
from tests.helpers import assert_identical
from tests.storage import stand_ins
from tests.storage.stand_ins import ObjectPath
from tests.storage.test_checkpoint_folder import TRAINER, states  # noqa: F401
from tests.storage.test_checkpoints import At
from tests.storage.test_model_folder import ONE_MODEL, loaded, save

# ruff: noqa: F811


@pytest.fixture(params=["bucket", "mount", "mount that renames files"])
def anywhere(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "bucket":
        yield stand_ins.bucket(tmp_path / "disk")
    else:
        yield stand_ins.mount(tmp_path / "disk", monkeypatch, renames_files=" " in request.param)
    assert os.listdir(tmp_path) == ["disk"]  # and no folder that is named after a URL


@pytest.fixture
def url(tmp_path):
    return stand_ins.bucket(tmp_path / "disk")


def put(location, name):
    file = files.place(location) / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"mine")


def names(location):
    return files.names_in(files.place(location))


@pytest.mark.slow
def test_a_run_resumes_on_the_same_bits_and_deletes_only_its_own(anywhere):
    def second_run(_):
        with pytest.raises(ValueError, match="Another run is writing"):
            fit(checkpoint_dir=anywhere)

    options = {"net": NOISY, "optimizer": optax.adam(0.1)}
    checkpoints = jaxdl.Checkpoints(anywhere, keep_last=1)
    put(anywhere, "2/plot.png")
    fit(steps=1, checkpoint_dir=checkpoints, listeners=[At(1, second_run)], **options)
    put(anywhere, "1/arrays/notes.txt")
    resumed = fit(steps=3, checkpoint_dir=checkpoints, **options)
    assert_identical(resumed.params, fit(steps=3, **options).params)
    assert_identical(jaxdl.Checkpoints(checkpoints.directory).variables()[0], resumed.params)
    others = [name for name in files.files_in(files.place(anywhere)) if not name.startswith("3/")]
    assert others == ["1/arrays/notes.txt", "2/plot.png"]


def test_a_model_is_replaced_beside_other_files(anywhere):
    put(anywhere, "weights-202412261030.safetensors")
    for number in (1, 2):
        save(epath.Path(anywhere), number)
        assert loaded(anywhere) == number
    assert [name.partition("-")[0] for name in names(anywhere)] == [*ONE_MODEL, "weights"]
    put(anywhere, "other/model.json")
    with pytest.raises(jaxdl.FormatError, match="something else wrote it"):
        save(f"{anywhere}/other", 1)


def test_damage_is_blamed_on_the_checkpoint_that_has_it(url, states):
    checkpoints = jaxdl.Checkpoints(url)
    for step in (1, 2):
        checkpoints.save(TRAINER, states[step])
    put(url, "1/metrics/metrics")
    with pytest.warns(UserWarning, match=f"{url}/1 is damaged"):
        assert_identical(checkpoints.restore(TRAINER, states[0])[0], states[2])
    (files.place(url) / "2/arrays/manifest.ocdbt").unlink()
    with pytest.raises(jaxdl.FormatError, match=f"{url}/2 is damaged"):
        checkpoints.variables()


def test_a_failing_service_is_an_os_error_and_not_damage(url, states, monkeypatch):
    def unavailable(*args):
        raise RuntimeError("503")

    checkpoints = jaxdl.Checkpoints(url, keep_last=1)
    checkpoints.save(TRAINER, states[1])
    save(url, 1)
    attempts = {
        "upload": [lambda: checkpoints.save(TRAINER, states[2]), lambda: save(url, 2)],
        "open": [checkpoints.variables, lambda: loaded(url)],
    }
    for operation in attempts:
        with monkeypatch.context() as patch:
            patch.setattr(ObjectPath, operation, unavailable)
            for attempt in attempts[operation]:
                with pytest.raises(OSError, match="503"):
                    attempt()
    assert (checkpoints.steps, loaded(url)) == ([1], 1)


def moments_of(action, tmp_path, monkeypatch):
    """The URLs of copies of the bucket, as it is before each change that `action` makes."""
    found = []

    def after_a_copy(operation):
        def run(*args, **options):
            copy = shutil.copytree(tmp_path / "disk", tmp_path / str(len(found)))
            found.append(stand_ins.bucket(copy))
            return operation(*args, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("upload", "unlink"):
            patch.setattr(ObjectPath, name, after_a_copy(getattr(ObjectPath, name)))
        action()
    return found


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(url, states, tmp_path, monkeypatch):
    checkpoints, found = jaxdl.Checkpoints(url, keep_last=1), []
    checkpoints.save(TRAINER, states[1])
    for moment in moments_of(lambda: checkpoints.save(TRAINER, states[2]), tmp_path, monkeypatch):
        left = jaxdl.Checkpoints(moment)
        found.append(left.steps)
        assert_identical(left.variables(), TRAINER.variables(states[left.steps[-1]]))
        with left.claimed():
            assert names(moment) == [str(step) for step in found[-1]]
    assert [steps for steps, _ in itertools.groupby(found)] == [[1], [1, 2], [2]]


def test_a_kill_at_any_moment_leaves_a_whole_model(url, tmp_path, monkeypatch):
    save(url, 1)
    found = []
    for moment in moments_of(lambda: save(url, 2), tmp_path, monkeypatch):
        found.append(loaded(moment))
        save(moment, 3)
        assert len(files.files_in(files.place(moment))) == 3
    assert [number for number, _ in itertools.groupby(found)] == [1, 2]


def on_another_machine(action, monkeypatch, tmp_path):
    """It has another name, and locks of its own."""
    (tmp_path / "other").mkdir(exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "other")
        patch.setattr("tempfile.tempdir", str(tmp_path / "other"))
        action()


def test_of_two_runs_on_two_machines_the_slower_is_refused(url, states, tmp_path, monkeypatch):
    write = checkpoint_arrays.write

    def overtaken(*args, **options):
        monkeypatch.undo()
        write(*args, **options)
        rival = jaxdl.Checkpoints(url, keep_last=1)
        on_another_machine(
            lambda: rival.save(TRAINER, states[1], extra="rival"), monkeypatch, tmp_path
        )
        assert names(url) == ["1", "1.jaxdl"]

    monkeypatch.setattr(checkpoint_arrays, "write", overtaken)
    with pytest.raises(ValueError, match="already has a checkpoint of step 1"):
        fit(steps=1, checkpoint_dir=url)
    assert jaxdl.Checkpoints(url).restore(TRAINER, states[0])[1] == "rival"
    assert names(url) == ["1.jaxdl"]


def test_a_save_from_another_machine_may_come_between_any_two_steps(tmp_path, monkeypatch):
    upload = ObjectPath.upload
    for turn in range(5):
        url, count = stand_ins.bucket(tmp_path / str(turn)), itertools.count()
        save(url, 1)

        def overtaken(path, data, url=url, count=count, turn=turn):
            if next(count) == turn:
                on_another_machine(lambda: save(url, 3), monkeypatch, tmp_path)
                assert loaded(url) == 3
            upload(path, data)

        with monkeypatch.context() as patch:
            patch.setattr(ObjectPath, "upload", overtaken)
            save(url, 2)
        assert next(count) > 5
        assert (loaded(url), len(names(url))) == (2, 3)


def test_what_another_machine_left_unfinished_goes_after_an_hour(url, monkeypatch):
    put(url, "7/arrays/_METADATA")
    stamp = f'{{"host": "other", "began": {time.time()}}}'
    (files.place(url) / "7/.jaxdl-unfinished").write_bytes(stamp.encode())
    for seconds, left in [(3500, ["7"]), (3700, [])]:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time() + seconds: now)  # noqa: B008
            with jaxdl.Checkpoints(url).claimed():
                assert (jaxdl.Checkpoints(url).steps, names(url)) == ([], left)


def test_urls_that_would_become_local_folders_are_refused(url):
    with pytest.raises(ValueError, match="lost a slash"):
        jaxdl.Checkpoints(Path("nowhere://bucket/run"))
    with pytest.raises(ValueError, match="etils.epath does not know"):
        jaxdl.Checkpoints("nowhere://bucket/run")
    with pytest.raises(ValueError, match="only models, checkpoints and vectorizers"):
        jaxdl.stats.Recorder(url)
    with pytest.raises(FileNotFoundError, match="no model at"):
        jaxdl.load(url)


@pytest.mark.parametrize("can_restore", [True, False])
def test_a_full_mount_that_cannot_rename_loses_no_weights(tmp_path, monkeypatch, can_restore):
    folder = Path(stand_ins.mount(tmp_path, monkeypatch, renames_files=False))
    net = jaxdl.Sequential([L.Output(2)])
    old, new = (net.init(jax.random.key(seed), np.ones((1, 3), np.float32)) for seed in (0, 1))
    jaxdl.save(folder, net, *old)
    manifest, write = (folder / "model.json").read_bytes(), Path.write_bytes

    def on_a_full_disk(file, data):
        if file.name != "model.json" or (can_restore and data == manifest):
            return write(file, data)
        write(file, b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", on_a_full_disk)
    with pytest.raises(OSError, match="No space"):
        jaxdl.save(folder, net, *new)
    if not can_restore:
        write(folder / "model.json", manifest)
    assert_identical(jaxdl.load(folder).params, old[0])
