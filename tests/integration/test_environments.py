"""Settings of a machine that would make a job fail late are named at its start."""

import signal
import socket

import jax
import numpy as np
import pytest

from jaxdl import gradcheck, parallel, stats
from jaxdl.parallel import processes


@pytest.fixture
def only_a_tpu(monkeypatch):
    def local_devices(backend=None):
        raise RuntimeError(f"Unknown backend {backend}. Available backends are ['tpu']")

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


def test_statistics_and_the_checker_name_the_missing_cpu_backend(only_a_tpu, tmp_path):
    with pytest.raises(RuntimeError, match=r"Statistics .* JAX_PLATFORMS=\w+,cpu"):
        stats.Recorder(tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(RuntimeError, match=r"no float64.* JAX_PLATFORMS=\w+,cpu"):
        gradcheck.check_vjp(jax.numpy.sin, np.ones(2))


@pytest.mark.parametrize(
    ("coordinator", "own_address", "warns"),
    [
        ("head:7700", "127.0.1.1", True),
        (None, "127.0.1.1", True),
        ("head:7700", "192.0.2.5", False),
        ("127.0.0.1:7700", "127.0.1.1", False),
    ],
)
def test_a_host_that_its_peers_cannot_reach_says_so(
    monkeypatch, recwarn, coordinator, own_address, warns
):
    calls, handler = [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(socket, "gethostbyname", lambda name: own_address)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(processes, "exit_at_once_on_error", lambda: None)
    parallel.initialize(coordinator, 2, 0)
    assert ["resolves to 127.0.1.1" in str(each.message) for each in recwarn] == [True] * warns
    assert "heartbeat_timeout_seconds" not in calls[0]
    assert signal.getsignal(signal.SIGTERM) is handler
