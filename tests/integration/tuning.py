"""A pretrained model's fine-tuning, as a function and as a program that waits to be killed."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdl
from jaxdl import parallel, stats
from tests.integration.killing import WaitToBeKilled
from tests.pretrained.checkpoints import VOCABULARY

SAVE_EVERY, REPORT_EVERY, STEPS = 17, 3, 30
COUNTING = (np.arange(27)[:, None] + np.arange(7)) % VOCABULARY  # the last batch is padded
REAL = np.arange(6) < 2 + np.arange(27)[:, None] % 5
DATA = jaxdl.MultiDataSet(COUNTING[:, :-1], COUNTING[:, 1:], feature_masks=REAL)


def tune(checkpoint, folder, listeners=()):
    model = jaxdl.from_pretrained(checkpoint).lora("*/value/kernel", "*/dense_1/kernel", rank=2)
    strategy = parallel.Sharded(
        mesh=jax.make_mesh((2, 2), ("data", "model")),
        rules={"*/mlp/dense_0/kernel": jax.P(None, "model"), "*/kernel_a": jax.P("model", None)},
    )
    config = stats.StatsConfig(reporting_frequency=REPORT_EVERY)
    return model, jaxdl.fit(
        model.net,
        optax.adamw(0.03),
        DATA,
        params=model.params,
        state=model.state,
        steps=STEPS,
        batch_size=8,
        microbatches=2,
        ema=0.8,
        strategy=strategy,
        listeners=[stats.StatsListener(folder / "stats", config), *listeners],
        checkpoint_dir=jaxdl.Checkpoints(folder / "checkpoints", every_steps=SAVE_EVERY),
        progress=False,
    )


if __name__ == "__main__":
    tune(*map(Path, sys.argv[1:]), [WaitToBeKilled()])
