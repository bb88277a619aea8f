"""Which GPUs a Spark task may use."""

import functools
import os
from collections.abc import Sequence

from jaxdl._util.extras import require

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def task_environment() -> dict[str, str]:
    """The variables that show JAX the current task's GPUs, and no others."""
    resources = require("pyspark", "spark").TaskContext.get().resources()
    assigned = resources["gpu"].addresses if "gpu" in resources else []
    return {
        _VISIBLE: visible_devices(assigned, _executors_devices()),
        # Tasks may share a GPU, and Spark keeps their idle Python workers alive.
        "XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    }


@functools.cache
def _executors_devices() -> str | None:
    """As it was before an earlier task in this Python worker narrowed it."""
    return os.environ.get(_VISIBLE)


def visible_devices(assigned: Sequence[str], executors: str | None) -> str:
    """Spark's addresses count within the executor's devices, unless they name some of them."""
    if executors is None:
        return ",".join(assigned)
    devices = [device.strip() for device in executors.split(",") if device.strip()]
    if all(address.isdecimal() and int(address) < len(devices) for address in assigned):
        return ",".join(devices[int(address)] for address in assigned)
    if set(assigned) <= set(devices):
        return ",".join(assigned)
    raise ValueError(
        f"Spark gave this task the GPUs {list(assigned)}, but its executor has "
        f"{_VISIBLE}={executors!r}. Have the discovery script count those from 0."
    )
