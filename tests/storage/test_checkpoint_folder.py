"""A run's folder beside other files, other writers, readers, damage and a failing disk."""

import concurrent.futures
import errno
import json
import os
import resource
import shutil
import threading
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxdl
from jaxdl._util import files
from jaxdl.storage import checkpoint_arrays, checkpoint_folder
from tests.fitting.test_fit import KEY, LINEAR, X, Y, fit
from tests.helpers import assert_identical, normal
from tests.storage import mutations, samples
from tests.storage.test_checkpoints import At

# When one read fails, Orbax closes its event loop under the others, which then say so.
pytestmark = pytest.mark.filterwarnings(
    "ignore:(?s).*Event loop is closed:pytest.PytestUnraisableExceptionWarning"
)

TRAINER = jaxdl.Trainer(LINEAR, optax.sgd(0.1))


@pytest.fixture(scope="module")
def states():
    """By step."""
    found = [TRAINER.init(KEY, (X, Y))]
    for _ in range(6):
        found.append(TRAINER.step(jax.tree.map(np.array, found[-1]), (X, Y))[0])
    return found


@pytest.fixture(scope="module")
def original(states, tmp_path_factory):
    checkpoints = jaxdl.Checkpoints(tmp_path_factory.mktemp("original"))
    for step, metric in [(1, 0.5), (2, 0.1), (3, 0.3)]:
        checkpoints.save(TRAINER, states[step], extra={"rows": np.arange(step)}, metric=metric)
    return checkpoints.directory


@pytest.fixture
def folder(original, tmp_path):
    """Holds steps 1, 2 and 3, of which 2 is the best."""
    return Path(shutil.copytree(original, tmp_path / "run"))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return {folder / name: name.encode() for name in names}


def test_only_our_own_files_are_deleted(folder, states, tmp_path):
    shutil.copytree(folder / "1", folder / "0")  # somebody's backup
    shutil.move(folder / "3", tmp_path / "elsewhere")
    (folder / "3").symlink_to(tmp_path / "elsewhere")
    kept = contents(tmp_path / "elsewhere") | contents(folder / "0")
    kept |= put(folder, "1/plot.png", "1/arrays/notes.txt", f"1/arrays/d/{'0' * 32}", "007/a")
    kept |= put(folder, "4/plot.png", "5", "99/plot.png", "98/meta/metadata", "97/arrays/a.npy")
    kept |= put(folder, "2.orbax-checkpoint-tmp/a", "6.orbax-checkpoint-tmp-1/a")
    (folder / "96").mkdir()
    checkpoints = jaxdl.Checkpoints(folder, keep_last=1)
    assert checkpoints.steps == [0, 1, 2, 3]
    assert_identical(checkpoints.restore(TRAINER, states[0])[0], states[3])
    for step in (4, 5, 6):
        checkpoints.save(TRAINER, states[step])
        assert_identical(checkpoints.variables(), TRAINER.variables(states[step]))
    assert checkpoints.steps == [0, 2, 3, 6]
    assert (folder / "96").is_dir()
    assert contents(tmp_path) == kept | contents(folder / "2") | contents(folder / "6")


def test_of_version_1_too_only_our_own_files_are_deleted(states, tmp_path):
    kept = put(samples.copy_of("checkpoint-1", tmp_path), "4/arrays/d/notes.txt", "4/meta/plot.png")
    jaxdl.Checkpoints(tmp_path, keep_last=1).save(TRAINER, states[5])
    assert contents(tmp_path / "4") == kept
    assert jaxdl.Checkpoints(tmp_path).steps == [5]


def test_a_writer_that_died_while_deleting_is_finished_by_the_next(folder, states, monkeypatch):
    def die(dropped):
        (dropped / "arrays/_METADATA").unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_folder, "_delete", die)
        with pytest.raises(KeyboardInterrupt):
            jaxdl.Checkpoints(folder).save(TRAINER, states[4])
    put(folder, "5/.jaxdl-unfinished", "5/arrays/_METADATA", "5/meta/metadata")
    assert jaxdl.Checkpoints(folder).steps == [2, 3, 4]
    jaxdl.Checkpoints(folder).save(TRAINER, states[5])
    assert sorted(os.listdir(folder)) == ["2", "3", "4", "5"]


def test_a_second_run_is_refused_while_fit_runs(states, tmp_path):
    checkpoints = jaxdl.Checkpoints(tmp_path)

    def others(_):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            attempts = [
                lambda: fit(checkpoint_dir=tmp_path),
                lambda: fit(checkpoint_dir=checkpoints),
                pool.submit(checkpoints.save, TRAINER, states[5]).result,
            ]
            for attempt in attempts:
                with pytest.raises(ValueError, match="Another run is writing"):
                    attempt()

    fit(steps=2, checkpoint_dir=checkpoints, listeners=[At(1, others)])
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


def test_loops_may_follow_each_other_but_not_interleave(states, tmp_path):
    first, second, rival = (jaxdl.Checkpoints(tmp_path) for _ in range(3))
    other = jaxdl.Trainer(LINEAR, optax.sgd(0.1))
    rival.restore(other, states[0])
    for step, checkpoints in enumerate([first, second, first], 1):
        checkpoints.save(TRAINER, states[step])
    with pytest.raises(ValueError, match="already has a checkpoint of step 3.*Restore it"):
        rival.save(other, states[4])
    rival.restore(other, states[0])
    assert rival.save(other, states[4]) == 4


def test_a_new_run_does_not_take_over_an_old_ones_folder(folder, states):
    before, fresh, handed = contents(folder), *(jaxdl.Trainer(LINEAR, optax.sgd(r)) for r in (1, 2))
    fresh.init(KEY, (X, Y))
    with pytest.raises(ValueError, match="already has a checkpoint of step 3.*Restore it"):
        jaxdl.Checkpoints(folder, keep_last=1).save(fresh, states[5])
    assert contents(folder) == before
    assert jaxdl.Checkpoints(folder).save(handed, states[5]) == 5  # as for another rate


def test_a_reader_whose_checkpoint_is_dropped_takes_the_next(folder, states, monkeypatch):
    def overtaken(*args):
        monkeypatch.undo()
        jaxdl.Checkpoints(folder, keep_last=1).save(TRAINER, states[4])
        return checkpoint_arrays.read(*args)

    monkeypatch.setattr(checkpoint_arrays, "read", overtaken)
    assert_identical(jaxdl.Checkpoints(folder).restore(TRAINER, states[0])[0], states[4])


def test_readers_beside_a_writer_get_whole_checkpoints(states, tmp_path):
    writer, reader = jaxdl.Checkpoints(tmp_path, keep_last=1), jaxdl.Checkpoints(tmp_path)
    kernels = [TRAINER.variables(ts)[0]["w"]["kernel"].tolist() for ts in states]
    writer.save(TRAINER, states[1], metric=-1)

    def write():
        for step in range(2, 7):
            writer.save(TRAINER, states[step], metric=-step)

    thread = threading.Thread(target=write)
    thread.start()
    while thread.is_alive():
        assert reader.variables()[0]["w"]["kernel"].tolist() in kernels
        assert reader.steps
        assert reader.best_step
    assert reader.steps == [6]


@pytest.mark.parametrize(
    "name", ["metrics/metrics", "meta/metadata", "arrays/_METADATA", "arrays/manifest.ocdbt"]
)
def test_damage_to_an_older_one_is_a_warning_about_that_one(name, folder, states):
    (folder / "1" / name).write_text("")
    checkpoints = jaxdl.Checkpoints(folder)
    with pytest.warns(UserWarning, match=f"{folder / '1'} is damaged"):
        assert_identical(checkpoints.restore(TRAINER, states[0])[0], states[3])
    assert checkpoints.best_step == 2
    assert checkpoints.save(TRAINER, states[4]) == 4


def test_the_same_holds_for_version_1(tmp_path):
    (samples.copy_of("checkpoint-1-wide", tmp_path) / "3/metrics/metrics").write_text("")
    with pytest.warns(UserWarning, match=f"{tmp_path / '3'} is damaged"):
        jaxdl.Checkpoints(tmp_path).variables()


@pytest.mark.parametrize("name", ["meta", "arrays"])
def test_a_damaged_latest_is_never_passed_over(name, folder, states):
    shutil.rmtree(folder / "3" / name)
    with pytest.raises(jaxdl.FormatError, match=f"{folder / '3'} is damaged.*Delete that folder"):
        jaxdl.Checkpoints(folder).restore(TRAINER, states[0])
    shutil.rmtree(folder / "3")
    assert_identical(jaxdl.Checkpoints(folder).restore(TRAINER, states[0])[0], states[2])


def test_mutated_files_are_refused_or_change_nothing(folder, states, tmp_path):
    def open_it(copy):
        checkpoints = jaxdl.Checkpoints(copy)
        found = checkpoints.restore(TRAINER, states[0])
        return [leaf.tolist() for leaf in jax.tree.leaves(found)], checkpoints.best_step

    def in_record(copy, rng):
        return mutations.mutate_a_file(copy / "3" / "meta", rng)

    for step in "12":
        shutil.rmtree(folder / step)
    assert mutations.check(folder, tmp_path / "copy", open_it, trials=40) > 10
    assert mutations.check(folder, tmp_path / "copy", open_it, trials=60, mutate=in_record) > 55


def test_a_mutated_record_of_version_1_raises_nothing_else(tmp_path):
    """It has no checksum, so a changed number in the history, say, cannot show."""

    def open_it(copy):
        return jax.tree.map(np.ndarray.tolist, jaxdl.Checkpoints(copy).variables())

    def in_record(copy, rng):
        return mutations.mutate_a_file(copy / "4" / "meta", rng)

    sample = samples.STORED / "checkpoint-1"
    assert mutations.check(sample, tmp_path / "copy", open_it, trials=60, mutate=in_record) > 20


@pytest.mark.parametrize("key", ["network", "optimizer_probe", "per_device", "position", "fit"])
def test_a_renamed_key_of_version_1_is_damage(key, tmp_path):
    record = samples.copy_of("checkpoint-1", tmp_path) / "4/meta/metadata"
    record.write_text(record.read_text().replace(f'"{key}"', f'"{key}x"', 1))
    with pytest.raises(jaxdl.FormatError, match="damaged"):
        fit(optimizer=optax.adam(0.1), checkpoint_dir=tmp_path)


def test_arrays_of_another_checkpoint_are_damage(folder):
    """Every file is sound in itself, so only the checksums can tell."""
    record = json.loads((folder / "3/meta/metadata").read_text())
    entries = [checkpoint_arrays.Entry.parse(0, record["arrays"][0])]
    with pytest.raises(ValueError, match="w/kernel' does not have the checksum"):
        checkpoint_arrays.read(folder / "2", entries, {}, 2)


def test_an_unwritable_folder_is_found_before_the_first_step(tmp_path, monkeypatch):
    def unwritable(*args, **options):
        raise PermissionError(errno.EACCES, "Permission denied")

    never = [At(step, lambda _: pytest.fail("it took a step")) for step in (1, 2)]
    put(tmp_path, "file")
    with pytest.raises(OSError, match="No checkpoint can be written"):
        fit(checkpoint_dir=tmp_path / "file" / "run", listeners=never)
    finished = fit(steps=1, checkpoint_dir=tmp_path)
    monkeypatch.setattr(files, "locked", unwritable)  # since root may write anywhere
    assert_identical(fit(steps=1, checkpoint_dir=tmp_path).params, finished.params)
    with pytest.raises(PermissionError):
        fit(steps=2, checkpoint_dir=tmp_path, listeners=never)


def test_a_full_disk_is_an_os_error_that_harms_nothing(folder, states):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoints = jaxdl.Checkpoints(folder, keep_last=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        for extra in (normal(1 << 19), "text" * (1 << 19)):
            with pytest.raises(OSError, match="File too large") as caught:
                checkpoints.save(TRAINER, states[4], extra=extra)
            assert caught.value.errno == errno.EFBIG
            assert contents(folder) == before
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with warnings.catch_warnings(action="error"):
        checkpoints.save(TRAINER, states[4])
        assert_identical(checkpoints.variables(), TRAINER.variables(states[4]))
