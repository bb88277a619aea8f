"""A run of `fit` as plain data: its graph and its settings."""

from jaxdl._util.types import JsonObject
from jaxdl.stats.hooks import FitRun
from jaxdl.stats.settings import Settings, as_settings, as_text, options_of


def model_of(run: FitRun) -> JsonObject:
    """As in `RunInfo.model`."""
    trainer, plan = run.trainer, run.trainer.net.plan
    inputs = [{"path": name, "layer": "input", "inputs": [], "options": {}} for name in plan.inputs]
    layers = [
        {
            "path": step.path,
            "layer": type(step.layer).__name__,
            "inputs": list(step.inputs),
            "options": {name: as_text(value) for name, value in options_of(step.layer).items()},
            "frozen": step.owner in step.frozen_paths,  # not if its adapters train
            "shares": None if step.owner == step.path else step.owner,
        }
        for step in plan.steps
    ]
    return {
        "name": trainer.net.name or type(trainer.net).__name__,
        "strategy": trainer.strategy and type(trainer.strategy).__name__,
        "nodes": inputs + layers,
        "outputs": list(plan.outputs.values()),
        "accumulates": bool(trainer.placement.accumulates(run.train_state)),
    }


def settings_of(run: FitRun) -> Settings:
    placement, strategy = run.trainer.placement, run.trainer.strategy
    pure = placement.pure
    options = {f"strategy.{name}": value for name, value in options_of(strategy).items()}
    return as_settings(
        {
            **run.options,
            "strategy": strategy and type(strategy).__name__,
            **options,
            "processes": placement.processes,
            "compute_dtype": run.trainer.net.compute_dtype,
            "microbatches": pure.microbatches,
            "ema": pure.ema,
            "on_non_finite": "skip" if pure.skips_non_finite else "raise",
            "loss_fn": pure.loss_fn,
            "augment": pure.augment,
        }
    )
