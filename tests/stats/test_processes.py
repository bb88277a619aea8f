"""Two real processes. `train_each_way` runs in both."""

import pytest

from jaxdl import parallel, stats
from tests.parallel import launcher
from tests.stats.test_listener import fit

pytestmark = pytest.mark.slow
STRATEGIES = {
    "all-reduce": parallel.AllReduce(devices=2),
    "averaging": parallel.ParameterAveraging(3, devices=2),
    "sharing": parallel.ThresholdSharing(devices=2),
}


def train_each_way(rank, folder):
    config = stats.StatsConfig(reporting_frequency=4, parameters=False, updates=False)
    for name, strategy in STRATEGIES.items():
        sinks = [lambda report, name=name: print(f"<{name} {report.step}>", flush=True)]
        listener = stats.StatsListener(folder / name, config, sinks=sinks)
        fit([listener], steps=13, strategy=strategy)


def test_the_first_process_writes_what_one_process_with_two_devices_would(tmp_path):
    statuses, logs = launcher.run(train_each_way, tmp_path)
    assert statuses == [0, 0], logs
    train_each_way(0, tmp_path / "one process")
    for name in STRATEGIES:
        delivered = [[line for line in log.splitlines() if f"<{name} " in line] for log in logs]
        assert delivered == [[f"<{name} {step}>" for step in (4, 8, 12)], []]
        run = stats.read_run(tmp_path / name)
        assert run.info.hardware["processes"] == 2
        expected = stats.read(tmp_path / "one process" / name)
        for found, alone in zip(run.reports, expected, strict=True):
            assert found.loss == pytest.approx(alone.loss, rel=1e-5)
            assert found.sharing == pytest.approx(alone.sharing, rel=1e-4)
            assert found.activations["hidden"].count == alone.activations["hidden"].count
            for kind, path in (("activations", "hidden"), ("gradients", "head/kernel")):
                spread = getattr(alone, kind)[path].std
                assert getattr(found, kind)[path].std == pytest.approx(spread, rel=1e-4)
