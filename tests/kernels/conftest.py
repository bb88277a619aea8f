import pytest

from jaxdl.kernels import conv_cpu, conv_vendor, max_routing


@pytest.fixture(params=["unrolled", "indexed"])
def routing(request, monkeypatch):
    monkeypatch.setattr(max_routing, "choose", lambda window: request.param)


@pytest.fixture
def force_conv(monkeypatch):
    """Makes the convolution's passes take one path: the general one, or the vendor's."""

    def force(path):
        def choose(op, conv):
            general = "blocked" if op == "conv2d_backward_filter" else "direct"
            return path if path in conv_cpu.ALGORITHMS[op] else general

        vendor = (conv_vendor.forward, conv_vendor.backward_data, conv_vendor.backward_filter)
        for algorithms, algorithm in zip(conv_cpu.ALGORITHMS.values(), vendor, strict=True):
            monkeypatch.setitem(algorithms, "vendor", algorithm)
        monkeypatch.setattr(conv_cpu, "choose", choose)

    return force
