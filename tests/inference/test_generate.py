import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdl
from jaxdl import layers as L
from jaxdl.inference import programs
from jaxdl.inference.sampling import sample
from tests.helpers import normal

KEY = jax.random.key(0)
PROMPTS = [[3], [1, 4, 1, 5, 9, 2, 6], [2, 7, 1]]


def network(**options):
    nodes = {
        "table": (L.Embedding(12, 8), "ids"),
        "places": (L.PositionEmbedding(20), "table"),
        "attention": (L.SelfAttention(2, causal=True, kv_heads=1, rope=10), "places"),
        "gru": (L.GRU(8), "attention"),
        "sum": (L.ElementWise("add"), "attention", "gru"),
        "head": (L.Output(12, tied_to="table"), "sum"),
    }
    return jaxdl.Graph(["ids"], nodes, ["head"], **options)


NET = network()
SHAPES = jax.eval_shape(NET.init, KEY, np.zeros((1, 1), int))[0]
PARAMS = jax.tree.map(lambda a: 0.7 * normal(*a.shape, seed=a.size), SHAPES)
generate = functools.partial(jaxdl.generate, NET, PARAMS, {})


@functools.cache
def greedy():
    """With no cache: the whole text again for each id."""
    apply, texts = jax.jit(NET.apply), [list(prompt) for prompt in PROMPTS]
    for text in texts:
        for _ in range(14):
            logits = apply(PARAMS, {}, np.pad(text, (0, 20 - len(text)))[None])[0]
            text.append(int(np.asarray(logits)[0, len(text) - 1].argmax()))
    return [text[-14:] for text in texts]


def test_greedy_ids_are_those_without_a_cache_up_to_the_last_position():
    assert len({id for row in greedy() for id in row}) > 3
    assert generate(PROMPTS, max_new_tokens=14) == greedy()
    with pytest.raises(ValueError, match=r"'places' has max_length=20.*may be 21"):
        generate(PROMPTS, max_new_tokens=15)


def test_each_row_ends_with_its_first_stop():
    stops = {greedy()[0][3], greedy()[1][6]}
    ends = [next((n + 1 for n, id in enumerate(row) if id in stops), 14) for row in greedy()]
    assert len(set(ends)) > 1
    expected = [row[:end] for row, end in zip(greedy(), ends, strict=True)]
    assert generate(PROMPTS, max_new_tokens=14, stop=stops) == expected


def test_samples_follow_the_seed_and_not_the_other_rows():
    draw = functools.partial(generate, max_new_tokens=4, temperature=5.0, top_k=9, top_p=0.95)
    found = draw([[3], [3], [2, 7]])
    assert found[0] != found[1]
    assert draw([[3], [3], [2, 7]], seed=1) != found
    assert draw([[3], [3], [5] * 17, [1]])[:2] == found[:2]
    assert draw(PROMPTS, top_p=1e-6) == [row[:4] for row in greedy()]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0.5, None, None, [1, 16, 0, 4, 9]),
        (1, 2, None, [0, 4, 0, 0, 3]),
        (1, None, 0.75, [0, 4, 0, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 0, 3]),
        (1e-30, 99, 1.0, [0, 1, 0, 0, 0]),
    ],
)
def test_the_distribution_of_samples(temperature, top_k, top_p, weights):
    def draws():
        logits = jnp.log(jnp.array([1.0, 4, 0, 2, 3]))
        draw = jax.vmap(lambda key: sample(key, logits, temperature, top_k, top_p))
        return draw(jax.random.split(KEY, 10_000))

    counts = np.bincount(jax.jit(draws)(), minlength=5)
    np.testing.assert_allclose(counts / 10_000, np.divide(weights, sum(weights)), rtol=0.15)


@dataclasses.dataclass(frozen=True)
class Counting(L.Layer):
    """Its logits choose how many steps it has seen."""

    calls: list

    def init_carry(self, max_length, x):
        return {"seen": jnp.zeros(x.shape[0], jnp.int32)}

    def apply(self, params, state, ctx, x):
        real = jnp.ones(x.shape, jnp.int32) if ctx.mask is None else ctx.mask.astype(jnp.int32)
        seen = real.cumsum(1) + (ctx.carry["seen"][:, None] if ctx.carry else 0)
        jax.debug.callback(lambda: self.calls.append(x.shape[1]))
        return L.Result(jax.nn.one_hot(seen, 30), carry={"seen": seen[:, -1]})


def test_one_program_serves_many_lengths_and_ends_when_all_rows_have():
    calls, traces = [], []
    net = jaxdl.Sequential([Counting(calls), L.Lambda(lambda x: traces.append(1) or x)])
    assert jaxdl.generate(net, {}, {}, [[0], [0, 0]], max_new_tokens=9, stop=3) == [
        [1, 2, 3],
        [2, 3],
    ]
    assert sorted(calls) == [1, 1, 1, 16]
    traces.clear()
    found = jaxdl.generate(net, {}, {}, [[0] * 16, [0] * 9], max_new_tokens=2, stop=0)
    assert (found, traces) == ([[16, 17], [9, 10]], [])


def test_the_loop_copies_no_cache_and_the_head_sees_one_step(monkeypatch):
    texts = []

    def call(self, batch):
        compiled = self._call(self._program.jitted.lower, batch).compile()
        texts.append(compiled.as_text())
        return self._call(compiled, batch)

    monkeypatch.setattr(programs.BoundProgram, "__call__", call)
    generate(PROMPTS, max_new_tokens=14)
    looped = texts[0].partition("\nENTRY")[0]
    assert re.search(r"f32\[3,(1,)?20,4\]", looped)
    assert not re.search(r"f32\[3,(1,)?20,4\]\S* copy\(", looped)
    assert not re.search(r"f32\[(3,16,12|48,12|12,48)\]", texts[0])


def test_params_on_a_mesh():
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    split = [NamedSharding(mesh, P(*["data", "model"][:n])) for n in range(3)]
    params = jax.tree.map(lambda a: jax.device_put(a, split[a.ndim]), PARAMS)
    assert jaxdl.generate(NET, params, {}, PROMPTS, max_new_tokens=14) == greedy()


def test_bfloat16():
    found = jaxdl.generate(
        network(compute_dtype=jnp.bfloat16), PARAMS, {}, PROMPTS, max_new_tokens=2
    )
    assert found == [row[:2] for row in greedy()]


def test_logits_of_nan_are_reported():
    params = {**PARAMS, "head": {"bias": np.where(np.arange(12) == 5, np.nan, 0).astype("f")}}
    with pytest.raises(FloatingPointError, match="new id 0 of prompt 0"):
        jaxdl.generate(NET, params, {}, PROMPTS, max_new_tokens=14)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "Prompt 1 is empty"),
        ([1, 2], {}, r"one prompt as \[ids\]"),
        (["text"], {}, "Tokenise"),
        ([[1], [12]], {}, "holds 12 in row 1"),
        ([[1]], {"stop": 12}, "stop holds 12"),
        ([[1]], {"top_p": 0}, "top_p must be above 0"),
        ([[1]], {"top_k": 0}, "top_k must be a positive int"),
        ([[1]], {"temperature": -1}, "temperature must be"),
    ],
)
def test_bad_calls(prompts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(prompts, max_new_tokens=1, **options)


def test_nothing_to_do():
    assert generate([], max_new_tokens=3) == []
    assert generate([[1]], max_new_tokens=0) == [[]]


def test_outputs_that_cannot_be_the_next_ids_logits_are_warned_of():
    tagger = jaxdl.Sequential([L.Embedding(30, 4), L.Output(3)])
    variables = tagger.init(jax.random.key(0), np.zeros((1, 2), int))
    with pytest.warns(UserWarning, match="3 outputs .* 'embedding_0' knows 30 ids"):
        jaxdl.generate(tagger, *variables, [[7]], max_new_tokens=1)
