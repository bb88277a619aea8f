import jax
import pytest

from jaxdl.kernels import (
    conv_cpu,
    conv_direct,
    conv_patches,
    conv_unrolled,
    conv_vendor,
    conv_winograd,
    max_routing,
)


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes every convolution that works in blocks take two images at a time."""
    for module in (conv_direct, conv_patches, conv_unrolled, conv_winograd):
        monkeypatch.setattr(module, "block_size", lambda *sizes: 2)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(params=["unrolled", "indexed"])
def routing(request, monkeypatch):
    monkeypatch.setattr(max_routing, "choose", lambda window: request.param)


@pytest.fixture
def force_conv(monkeypatch):
    """Makes the convolution's passes take one path, or the general one where they lack it."""

    def force(path):
        def choose(op, conv, images):
            general = "blocked" if op == "conv2d_backward_filter" else "direct"
            return path if path in conv_cpu.ALGORITHMS[op] else general

        vendor = (conv_vendor.forward, conv_vendor.backward_data, conv_vendor.backward_filter)
        for algorithms, algorithm in zip(conv_cpu.ALGORITHMS.values(), vendor, strict=True):
            monkeypatch.setitem(algorithms, "vendor", algorithm)
        monkeypatch.setattr(conv_cpu, "choose", choose)

    return force
