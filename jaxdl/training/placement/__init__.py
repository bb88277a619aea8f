"""Where a run's state lives, and how its step is compiled."""

from jaxdl._util.types import AxisName, PyTree
from jaxdl.data.dataset import MultiDataSet
from jaxdl.parallel.strategy import Strategy
from jaxdl.training.placement.base import Placement, S
from jaxdl.training.placement.packing import through
from jaxdl.training.placement.replicated import Replicated
from jaxdl.training.placement.sharded import OnMesh
from jaxdl.training.placement.single import Single
from jaxdl.training.step import PureStep, StepInfo


def step_uncompiled(
    pure: PureStep, ts: S, batch: MultiDataSet, axis_name: AxisName, extra: PyTree = None
) -> tuple[S, StepInfo]:
    """The pure step, on a state from `pure_init` or from one device's compiled step."""
    return through(lambda ts: pure.step(ts, batch, axis_name, (), extra), ts)


def placement_for(pure: PureStep, strategy: Strategy | None) -> Placement:
    if strategy is None:
        return Single(pure)
    return Replicated(pure) if strategy.replicated else OnMesh(pure)
