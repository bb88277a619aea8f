"""What is computed on both sides. A case gives a pytree of arrays, or raises."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdl
from jaxdl import gradcheck, parallel, stats
from jaxdl import kernels as K
from jaxdl import layers as L
from jaxdl.parallel.strategy import Strategy
from tests.helpers import normal, out_and_gradients
from tests.layers.catalog import CATALOG, Entry

MOST_DEVICES = 4
# Of the largest value in an array. float32 products are taken at full precision.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], Any]
    dtype: str = "float32"


def device_count() -> int:
    return min(jax.device_count(), MOST_DEVICES)


def kernels() -> Iterator[Case]:
    def case(name: str, f: Callable[..., Any], *arrays: Any, dtype: str = "float32") -> Case:
        cast = [array.astype(jnp.dtype(dtype)) for array in arrays]
        return Case(f"{name} in {dtype}", lambda: out_and_gradients(f, *cast), dtype)

    def forward(f: Callable[..., Any], *arrays: Any, **options: Any) -> Case:
        return Case(f.__name__, lambda: jax.jit(lambda *a: f(*a, **options))(*arrays))

    p = functools.partial
    x, dout, w = normal(4, 20, 20, 8), normal(4, 20, 20, 8, seed=1), normal(3, 3, 8, 8)
    scale, bias = normal(2, 8)
    statistics = bias, 1 + scale**2
    hard = x.round()  # full of ties
    hard[0, 3, 3], hard[1, :4, :4] = np.nan, -np.inf
    training = {"train": True, "mask": np.array([True, True, False, True])}
    q, k, v = normal(3, 2, 128, 4, 64)
    padding = np.arange(128) < np.array([[128], [70]])

    for dtype in TOLERANCES:
        both = p(case, dtype=dtype)
        yield both("conv2d", K.conv2d, x, w)
        yield both("depthwise conv2d", p(K.conv2d, groups=8, stride=2), x, w[:, :, :1])
        yield both("max_pool", p(K.max_pool, window=3, stride=2, padding=1), hard)
        yield both("batch_norm", p(K.batch_norm, **training), x, scale, bias, *statistics)
        yield both("causal attention", p(K.attention, causal=True), q, k, v)
        yield both("padded attention", p(K.attention, mask=padding), q, k[:, :, :2], v[:, :, :2])
        yield both("attention in a window", p(K.attention, causal=True, window=9), q, k, v)
    yield case("attention with gaps", p(K.attention, mask=padding[:, ::-1]), q, k, v, dtype=dtype)
    yield case("long attention", p(K.attention, causal=True), *normal(3, 1, 1100, 1, 8))
    yield case("dilated conv2d", p(K.conv2d, dilation=2, groups=2), x, w[:, :, :4])
    yield case("large max_pool", p(K.max_pool, window=7, stride=3), hard)
    yield case("avg_pool", p(K.avg_pool, window=3, padding="SAME", count_padding=False), x)
    pooled = p(K.batch_norm_max_pool, window=2, **training)
    yield case("batch_norm_max_pool", pooled, x, scale, bias, *statistics)
    yield case("bias_add", K.bias_add, x, bias)
    yield case("bias_multiply", K.bias_multiply, x, bias)
    yield case("channel_sums", K.channel_sums, x)
    yield forward(K.batch_norm, 1e3 + x, scale, bias, *statistics, train=True)
    yield forward(K.batch_norm_backward, x, dout, scale, *statistics, train=True)
    yield forward(K.conv2d_backward_data, w, dout, input_shape=x.shape)
    yield forward(K.conv2d_backward_filter, x, dout, filter_shape=w.shape)
    yield forward(K.max_pool_backward, hard, dout[:, :10, :10], window=2, relu=True)
    yield forward(K.avg_pool_backward, x, dout[:, :10, :10], window=2)
    yield forward(K.relu_backward, hard, dout)


def layers() -> Iterator[Case]:
    for entry in CATALOG:
        yield Case(f"{type(entry.layer).__name__} of {entry.kinds[0]}", _layer(entry))
    yield Case("Output in chunks", _large_output)


def _layer(entry: Entry) -> Callable[[], Any]:
    def run() -> Any:
        net, batch = entry.net(), entry.batch()
        params, state = _variables(net, batch)

        def outputs(params: Any, floats: list[Any]) -> Any:
            inputs = [x if f is None else f for f, x in zip(floats, batch.features, strict=True)]
            options = {"train": True, "key": jax.random.key(1), "masks": batch.feature_masks}
            return net.apply(params, state, inputs, **options)

        floats = [x if x.dtype.kind == "f" else None for x in batch.features]
        return out_and_gradients(outputs, params, floats)

    return run


def _variables(net: jaxdl.Graph, batch: Any) -> Any:
    """From NumPy, which spares compiling the initialisers. Variances must be positive."""
    params, state = jax.eval_shape(lambda key: net.init(key, batch), jax.random.key(0))
    return (
        jax.tree.map(lambda a: normal(*a.shape) / 2, params),
        jax.tree.map(lambda a: np.ones(a.shape, a.dtype), state),
    )


def _large_output() -> Any:
    net = jaxdl.Sequential([L.Output(4096)])
    batch = jaxdl.MultiDataSet(normal(2, 600, 8), np.arange(1200).reshape(2, 600))
    params, state = _variables(net, batch)
    return out_and_gradients(lambda params: 100 * net.loss(params, state, batch)[0], params)


# It has no ReLU and no max pool, at whose kinks a rounding error would grow into a large one.
NET = jaxdl.Graph(
    ["image", "id"],
    {
        "conv": (L.Conv2D(4, 3), "image"),
        "norm": (L.BatchNorm(), "conv"),
        "flat": (L.Flatten(), "norm"),
        "table": (L.Embedding(12, 4, sparse=True), "id"),
        "merge": (L.Merge(), "flat", "table"),
        "hidden": (L.Dense(64, activation="tanh"), "merge"),
        "drop": (L.Dropout(0.1), "hidden"),
        "out": (L.Output(3), "drop"),
    },
    ["out"],
)
DATA = jaxdl.MultiDataSet([normal(44, 4, 4, 2), np.arange(44) % 11], np.arange(44) % 3)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def _fit(steps: int = 6, **options: Any) -> jaxdl.FitResult:
    return jaxdl.fit(NET, OPTIMIZER, DATA, steps=steps, batch_size=16, progress=False, **options)


def strategies() -> Iterator[Case]:
    def trained(strategy: Callable[..., Strategy]) -> Any:
        result = _fit(strategy=strategy(devices=device_count()))
        return result.params, result.state, jaxdl.predict(NET, result.params, result.state, DATA)

    for strategy in (parallel.AllReduce, parallel.ThresholdSharing, parallel.Sharded):
        yield Case(strategy.__name__, functools.partial(trained, strategy))
    averaging = functools.partial(parallel.ParameterAveraging, frequency=2)
    yield Case("ParameterAveraging", functools.partial(trained, averaging))
    yield Case("replicas keep the same bits", _replicas_agree)


def _replicas_agree() -> list[bool]:
    strategy = parallel.ThresholdSharing(devices=device_count())
    trainer = jaxdl.Trainer(NET, OPTIMIZER, strategy=strategy)
    ts = trainer.init(jax.random.key(0), DATA)
    for _ in range(20):
        ts, info = trainer.step(ts, DATA)
        jax.block_until_ready(info.loss)
    stacks = jax.device_get(jax.tree.leaves(ts.variables))
    return [bool((stack == stack[:1]).all()) for stack in stacks]


def statistics() -> Iterator[Case]:
    def recorded() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            _fit(listeners=[stats.StatsListener(folder, stats.StatsConfig(reporting_frequency=3))])
            return [figures(report) for report in stats.read(folder)]

    def figures(report: stats.Report) -> Any:
        kinds = report.parameters, report.gradients, report.updates, report.activations
        return report.step, report.loss, [{p: of(s) for p, s in kind.items()} for kind in kinds]

    def of(s: stats.Summary) -> Any:
        return sum(s.histogram), np.array([s.mean, s.std, s.mean_magnitude, s.min, s.max])

    yield Case("a run's reports", recorded)


def resume() -> Iterator[Case]:
    def resumed_and_unbroken() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            _fit(2, checkpoint_dir=folder)
            resumed, unbroken = _fit(checkpoint_dir=folder).params, _fit().params
        return resumed, jax.tree.map(np.subtract, resumed, unbroken)

    yield Case("a resumed run", resumed_and_unbroken)


def checker() -> Iterator[Case]:
    def passes_a_network() -> bool:
        batch = jax.tree.map(lambda a: a[:4], DATA)
        gradcheck.assert_gradients(NET, *_variables(NET, batch), batch, key=jax.random.key(0))
        return True

    def finds_a_fault() -> bool:
        square = jax.custom_jvp(jnp.square)
        square.defjvps(lambda tangent, _, x: 2.01 * x * tangent)
        return not gradcheck.check_vjp(square, normal(5))

    yield Case("a right gradient", passes_a_network)
    yield Case("a wrong gradient", finds_a_fault)


GROUPS = {f.__name__: f for f in (kernels, layers, strategies, statistics, resume, checker)}
