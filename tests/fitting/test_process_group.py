"""How long the processes' rounds are, on a clock that only steps move."""

import types

import numpy as np
import pytest

import jaxdl
from jaxdl.fitting import process_group

BATCH = jaxdl.MultiDataSet(np.zeros((4, 2), np.float32)).pad(4)  # 36 bytes


def round_lengths(monkeypatch, seconds, steps, period=1, start=0):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(process_group, "time", clock)
    group = process_group.ProcessGroup(period, lambda: (0, 0, 0))
    group.sample(BATCH)
    lengths = []
    for batches in group.rounds(iter([BATCH] * steps), start):
        lengths.append(len(list(batches)))
        clock.now += lengths[-1] * seconds
    return lengths


@pytest.mark.parametrize(
    ("seconds", "steps", "expected"),
    [(1 / 64, 300, [10, 128, 128, 34]), (30, 13, [10, 1, 1, 1]), (1e-6, 1500, [10, 1000, 490])],
)
def test_a_round_takes_two_seconds(seconds, steps, expected, monkeypatch):
    assert round_lengths(monkeypatch, seconds, steps) == expected


def test_rounds_end_where_the_strategy_communicates(monkeypatch):
    assert round_lengths(monkeypatch, 30, 19, period=4, start=1) == [11, 4, 4]


def test_a_round_of_large_batches_is_shorter(monkeypatch):
    monkeypatch.setattr(process_group, "_MOST_BYTES", 20 * 36)
    assert round_lengths(monkeypatch, 1e-6, 50) == [10, 20, 20]
