"""Tells, when a run ends, of the steps that updated nothing."""

import numpy as np

from jaxdl._util.text import listing
from jaxdl._util.warning import warn
from jaxdl.fitting.history import History
from jaxdl.fitting.reports import NonFiniteError
from jaxdl.fitting.run import Run
from jaxdl.training.loss_scaling import uses_float16


def skipped_steps(history: History) -> np.ndarray:
    """Their numbers. One counts if any of its pieces or devices skipped."""
    return np.flatnonzero(history.steps.get("skipped", np.zeros(0)) > 0) + 1


class SkipCheck:
    """A listener, which every run has."""

    def on_fit_end(self, run: Run) -> None:
        if not len(skipped := skipped_steps(run.history)):
            return
        steps = run.history.steps
        is_every_one = (steps["skipped"] == 1).all()
        if uses_float16(run.net.plan):  # where some overflow belongs to finding the loss scale
            skipped = skipped[~np.isfinite(steps["loss"][skipped - 1])]
        if is_every_one and len(skipped) == run.step:
            raise NonFiniteError(
                f"Nothing was learnt: all {run.step} steps were skipped, since their losses or "
                "gradients were not finite. Run it with on_non_finite='raise' to see the cause.",
                1,
            )
        if is_every_one:
            warn(
                f"Nothing was learnt: all {run.step} steps were skipped, since their gradients "
                "overflowed float16 while the loss scale was still falling. Train for more steps, "
                "standardise the inputs and labels, or use compute_dtype=jnp.bfloat16."
            )
        elif len(skipped) and run.is_chief:
            warn(
                f"{len(skipped)} of {run.step} steps were skipped, since their losses or gradients "
                f"were not finite: {listing(skipped)}."
            )
