import sys

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxdl import stats

W = np.random.default_rng(0).normal(size=(10, 4)).astype("float32")


def record(run, steps, sinks=(), factor=1):
    config = stats.StatsConfig(reporting_frequency=2)
    with stats.Recorder(run, config, sinks=sinks) as recorder:
        measure = jax.jit(recorder.record)
        for step in steps:
            grads = {"hidden": {"kernel": W * step}, "bad": np.float32([np.nan])}
            measure(step, factor / step, grads=grads, scalars={"loss": 9.0})
        recorder.add_evaluation(step, {"val_loss": 0.5})


def test_the_dataframe_has_a_row_for_each_report_and_evaluation(tmp_path):
    record(tmp_path, range(1, 6))
    frame = stats.to_dataframe(tmp_path)
    assert list(frame["step"]) == [2, 4, 5]
    np.testing.assert_allclose(frame["loss"], [1 / 2, 1 / 4, np.nan])
    np.testing.assert_allclose(frame["scalars/loss"], [9, 9, np.nan])
    np.testing.assert_allclose(frame["evaluation/val_loss"], [np.nan, np.nan, 0.5])
    spread = frame["gradients/hidden/kernel/std"][:2]
    np.testing.assert_allclose(spread, [2 * W.std(), 4 * W.std()], rtol=1e-5)
    assert list(stats.to_dataframe(stats.MemoryStorage())) == ["step", "time", "loss"]


def test_tensorboard_reads_back_scalars_and_histograms_once_after_a_resume(tmp_path):
    sinks = [stats.TensorBoard(tmp_path / "board")]
    record(tmp_path, range(1, 9), sinks)
    record(tmp_path, range(5, 7), sinks, factor=3)
    events = EventAccumulator(str(tmp_path / "board"), {"histograms": 0}).Reload()
    found = [(event.step, event.value) for event in events.Scalars("loss")]
    assert found == [(2, 1 / 2), (4, 1 / 4), (6, 3 / 6)]
    assert [(e.step, e.value) for e in events.Scalars("evaluation/val_loss")] == [(6, 0.5)]
    assert events.Tags()["histograms"] == ["gradients/hidden/kernel"]
    histogram = events.Histograms("gradients/hidden/kernel")[0].histogram_value
    counts, edges = np.histogram(2 * W, 20)
    assert histogram.bucket == counts.tolist()
    np.testing.assert_allclose(histogram.bucket_limit, edges[1:], atol=1e-6)
    np.testing.assert_allclose(
        [histogram.num, histogram.min, histogram.sum, histogram.sum_squares],
        [W.size, 2 * W.min(), 2 * W.sum(), 4 * np.square(W).sum()],
        rtol=1e-5,
    )


def test_a_missing_extra_is_named_before_training_begins(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboardX"):
        stats.TensorBoard("board")
