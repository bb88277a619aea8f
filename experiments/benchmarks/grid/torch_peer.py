"""A case's forward and backward passes in PyTorch, channels-last."""

import numpy as np
import torch

from experiments.benchmarks import torch_setup
from experiments.benchmarks.grid.cases import Case
from experiments.benchmarks.timing import seconds_per_call
from experiments.benchmarks.torch_setup import NCHW, OIHW


class Torch:
    device: torch.device

    def __init__(self, case: Case, dtype: str) -> None:
        arrays = case.arrays(dtype)
        axes = [NCHW, *[OIHW] * (len(arrays) - 2), NCHW]
        *operands, self.dout = (
            torch_setup.tensor(a.astype(np.float32), self.device, order).to(
                getattr(torch, a.dtype.name)
            )
            for a, order in zip(arrays, axes, strict=True)
        )
        self.case, self.operands = case, [operand.requires_grad_() for operand in operands]

    @classmethod
    def prepare(cls, platform: str) -> None:
        cls.device = torch_setup.prepare(platform)

    def run(self) -> tuple[torch.Tensor, ...]:
        out = self.case.torch(torch.nn.functional, *self.operands)
        gradients = torch.autograd.grad(out, self.operands, self.dout)
        torch_setup.wait(self.device)
        return out, *gradients

    def seconds(self, calls: int) -> float:
        return seconds_per_call(self.run, calls)

    def results(self) -> list[np.ndarray]:
        """In JAX's layouts."""
        arrays = [result.detach().float().cpu().numpy() for result in self.run()]
        return [
            a.transpose(np.argsort(NCHW if n < 2 else OIHW)) if a.ndim == 4 else a
            for n, a in enumerate(arrays)
        ]
