"""Attention's forward and backward passes in PyTorch."""

import numpy as np
import torch

from experiments.benchmarks import torch_setup
from experiments.benchmarks.grid.cases import Case
from experiments.benchmarks.grid.torch_peer import Torch


class TorchAttention(Torch):
    """It gets contiguous (batch, heads, time, size), its own layout, and transposes nothing."""

    def __init__(self, case: Case, dtype: str) -> None:
        *operands, self.dout = (
            torch.tensor(a.astype(np.float32).swapaxes(1, 2), device=self.device)
            .to(getattr(torch, dtype))
            .contiguous()
            for a in case.arrays(dtype)
        )
        self.case, self.operands = case, [operand.requires_grad_() for operand in operands]

    def run(self) -> tuple[torch.Tensor, ...]:
        attend = torch.nn.functional.scaled_dot_product_attention
        out = attend(*self.operands, is_causal=self.case.causal)
        gradients = torch.autograd.grad(out, self.operands, self.dout)
        torch_setup.wait(self.device)
        return out, *gradients

    def results(self) -> list[np.ndarray]:
        return [result.detach().float().cpu().numpy().swapaxes(1, 2) for result in self.run()]
