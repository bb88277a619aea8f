import jax
import pytest

from jaxdl.kernels import (
    max_routing,
)
from jaxdl.kernels.conv import cpu, direct, patches, unrolled, vendor, winograd


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes every convolution that works in blocks take two images at a time."""
    for module in (direct, patches, unrolled, winograd):
        monkeypatch.setattr(module, "block_size", lambda *sizes: 2)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(params=["unrolled", "indexed", "separable"])
def routing(request, monkeypatch):
    monkeypatch.setattr(max_routing, "choose", lambda window: request.param)


@pytest.fixture
def force_conv(monkeypatch):
    """Makes the convolution's passes take one path, or the general one where they lack it."""

    def force(path):
        def choose(op, conv, images):
            general = "blocked" if op == "conv2d_backward_filter" else "direct"
            return path if path in cpu.ALGORITHMS[op] else general

        passes = (vendor.forward, vendor.backward_data, vendor.backward_filter)
        for algorithms, algorithm in zip(cpu.ALGORITHMS.values(), passes, strict=True):
            monkeypatch.setitem(algorithms, "vendor", algorithm)
        monkeypatch.setattr(cpu, "choose", choose)

    return force
