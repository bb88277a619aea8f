"""Which devices a strategy runs on, and this process's place among them."""

from collections.abc import Sequence

import jax
import numpy as np

# On the CPU, JAX 0.10 deadlocks when some dozens of steps with collectives are queued.
STEPS_IN_FLIGHT = 2

Devices = int | Sequence[jax.Device] | None


class DeviceGroup:
    """Devices of one process, or the same number from every process, in the processes' order."""

    def __init__(self, devices: Devices = None) -> None:
        available = jax.devices()
        if isinstance(devices, np.integer):
            devices = int(devices)
        if isinstance(devices, int) and not 1 <= devices <= len(available):
            raise ValueError(
                f"devices={devices}, but JAX sees {len(available)}. For virtual CPU devices set "
                f"JAX_NUM_CPU_DEVICES={devices} before JAX starts."
            )
        chosen = available[:devices] if devices is None or isinstance(devices, int) else devices
        self.devices = sorted(chosen, key=lambda device: (device.process_index, device.id))
        self.local = [d for d in self.devices if d.process_index == jax.process_index()]
        self.processes = len({device.process_index for device in self.devices})
        if self.processes not in (1, jax.process_count()) or (
            len(self.local) * self.processes != len(self.devices)
        ):
            raise ValueError(
                f"Every process must give the same number of devices, but {len(self.local)} of "
                f"the {len(self.devices)} are this one's, of {jax.process_count()} processes."
            )
        self.process = jax.process_index() if self.processes > 1 else 0
        if self.processes > 1 and self.local[0].platform == "cpu":
            # JAX 0.12 matches gloo's collectives by a hash of the program, source lines included.
            # So processes that reach a step from different lines would wait for ever.
            jax.config.update("jax_traceback_in_locations_limit", 0)
