"""Warns of a run in float16 that ended before its loss scale had fallen far enough."""

from jaxdl._util.warning import warn
from jaxdl.fitting.run import Run


class OverflowCheck:
    """A listener, which every run has."""

    def on_fit_end(self, run: Run) -> None:
        if run.step and "skipped" in run.history and (run.history.steps["skipped"] == 1).all():
            warn(
                f"Nothing was learnt: all {run.step} steps were skipped, since their gradients "
                "overflowed float16 while the loss scale was still falling. Train for more steps, "
                "standardise the inputs and labels, or use compute_dtype=jnp.bfloat16."
            )
