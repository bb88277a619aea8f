"""Each model's Adam step in jaxdl and in Flax, as a jitted function and its arguments' shapes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxdl
from experiments.benchmarks.h100.large import LARGE, Large
from experiments.benchmarks.steps.flax_peer import Flax
from experiments.benchmarks.steps.models import LEARNING_RATE, MODELS
from jaxdl.training.placement.packing import pack

NAMES = {key: model.name for key, model in (MODELS | LARGE).items()}

Program = tuple[Callable[..., Any], Any, Any]  # step(state, batch) gives the new state and the loss


def programs(key: str, dtype: str) -> dict[str, Program]:
    if key in LARGE:
        model = LARGE[key]
        ours = jaxdl_program(model.module(dtype).network(), (model.inputs, model.labels))
        return {"jaxdl": ours, "flax": flax_program(model, dtype)}
    problem = MODELS[key].problem(dtype, batch_count=1)
    peer = Flax(problem)
    return {
        "jaxdl": jaxdl_program(problem.net, problem.batches[0]),
        "flax": (peer.train_step, peer.state, peer.batches[0]),
    }


def jaxdl_program(net: jaxdl.Graph, batch: Any) -> Program:
    """What `Trainer.step` runs on one device."""
    trainer = jaxdl.Trainer(net, optax.adam(LEARNING_RATE))

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: Any, batch: Any) -> Any:
        state, info = trainer.pure_step(state, batch)
        return state, info.loss

    state = jax.eval_shape(lambda batch: pack(trainer.pure_init(jax.random.key(0), batch)), batch)
    return train_step, state, batch


def flax_program(model: Large, dtype: str) -> Program:
    module, optimizer = model.module(dtype), optax.adam(LEARNING_RATE)

    def loss_of(params: Any, stats: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        logits, stats = module.apply({"params": params, **stats}, inputs, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
        return losses.mean(), stats

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: Any, batch: Any) -> Any:
        params, stats, moments = state
        (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params, stats, *batch)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), stats, moments), loss

    def start(inputs: jax.Array) -> Any:
        stats = module.init(jax.random.key(0), inputs)
        params = stats.pop("params")
        return params, stats, optimizer.init(params)

    return train_step, jax.eval_shape(start, model.inputs), (model.inputs, model.labels)
