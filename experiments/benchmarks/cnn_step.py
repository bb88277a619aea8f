"""A whole Adam step of a two-convolution network on 128x28x28x1, against Flax Linen."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxdl
from experiments.benchmarks.timing import machine, print_table, race
from jaxdl import layers as L


def two_conv_net() -> jaxdl.Sequential:
    return jaxdl.Sequential([
        L.Conv2D(32, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Conv2D(64, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Flatten(), L.Dense(128, activation="relu"), L.Output(10, loss="cross_entropy"),
    ])  # fmt: skip


class FlaxNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for n, filters in enumerate((32, 64)):
            x = nn.Conv(filters, (3, 3), name=f"conv2d_{n}")(x)
            x = nn.BatchNorm(use_running_average=False, momentum=0.9, name=f"batch_norm_{n}")(x)
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(128, name="dense_0")(x.reshape(len(x), -1)))
        return nn.Dense(10, name="output_0")(x)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def flax_step(optimizer, carry, x, y):
    params, stats, opt_state = carry

    def loss_of(params):
        variables = {"params": params, "batch_stats": stats}
        logits, changed = FlaxNet().apply(variables, x, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), changed

    (loss, changed), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), changed["batch_stats"], opt_state), loss


class Stepper:
    """Carries the state of `step(state) -> (state, loss)` from call to call."""

    def __init__(self, step, state):
        self.step, self.state, self.losses = step, state, []

    def __call__(self):
        self.state, loss = self.step(self.state)
        self.losses.append(loss)
        return self.state


def main() -> None:
    rng = np.random.default_rng(0)
    x, y = jax.device_put((rng.random((128, 28, 28, 1), np.float32), rng.integers(0, 10, 128)))
    optimizer, batch = optax.adam(1e-3), jaxdl.MultiDataSet(x, y)

    def ours(batch):
        trainer = jaxdl.Trainer(two_conv_net(), optimizer)

        def step(ts):
            ts, info = trainer.step(ts, batch)
            return ts, info.loss

        return Stepper(step, trainer.init(jax.random.key(0), batch, params=params, state=state))

    params, state = two_conv_net().init(jax.random.key(0), x)
    rivals = {"jaxdl": ours(batch), "jaxdl, with a row mask": ours(batch.pad(len(batch)))}
    carry = params, state, optimizer.init(params)
    rivals["Flax Linen"] = Stepper(lambda carry: flax_step(optimizer, carry, x, y), carry)
    times = race(rivals, rounds=15, seconds_per_turn=0.3)
    for rival in rivals.values():
        np.testing.assert_allclose(rival.losses[:3], rivals["Flax Linen"].losses[:3], rtol=2e-2)

    print(f"{machine()}, float32. The same weights and batch; the first losses agree.")
    print_table(
        ("Adam step", "time", "vs Flax", "compile"),
        (
            (name, time, f"{time.speedup_over(times['Flax Linen']):.2f}x", f"{time.compile:.1f} s")
            for name, time in times.items()
        ),
    )


if __name__ == "__main__":
    main()
