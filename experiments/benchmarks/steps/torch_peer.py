"""The suite in eager PyTorch: channels-last, in place, fused Adam and a sparse embedding."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from experiments.benchmarks import torch_setup
from experiments.benchmarks.isolation import Unavailable
from experiments.benchmarks.steps.models import LEARNING_RATE, Problem
from experiments.benchmarks.steps.rival import Rival
from jaxdl import layers as L


class Torch(Rival):
    device: torch.device

    @classmethod
    def prepare(cls, platform: str) -> None:
        cls.device = torch_setup.prepare(platform)
        torch.optim.Adam([torch.ones(2, device=cls.device)])  # the first one imports a great deal

    def build(self, problem: Problem) -> None:
        self.dense, self.sparse = [], []
        self.nodes = [
            (name, self.translate(layer, problem.params.get(name, {})), sources)
            for name, layer, sources in problem.nodes()
        ]
        self.optimizers = [torch.optim.Adam(self.dense, LEARNING_RATE, fused=True)]
        if self.sparse:
            # It adds epsilon before the bias correction; at the first step this equals 1e-8.
            epsilon = 1e-8 * (1 - 0.999) ** 0.5
            self.optimizers.append(torch.optim.SparseAdam(self.sparse, LEARNING_RATE, eps=epsilon))
        self.binary = problem.binary
        self.precision = contextlib.nullcontext()
        if problem.bfloat16:
            self.precision = torch.autocast(self.device.type, torch.bfloat16)
            if any(isinstance(layer, L.LSTM) for _, layer, _ in problem.nodes()):
                self.require_bfloat16_lstm()
        self.batches = [
            (
                [torch_setup.tensor(x, self.device) for x in inputs],
                torch.tensor(labels, device=self.device).to(torch.float32 if self.binary else int),
            )
            for inputs, labels in problem.batches
        ]

    def require_bfloat16_lstm(self) -> None:
        """oneDNN has none for a processor with only AVX2."""
        try:
            with self.precision:
                nn.LSTM(1, 1, device=self.device)(torch.zeros(1, 1, 1, device=self.device))
        except RuntimeError as error:
            raise Unavailable(f"it has no bfloat16 LSTM on this device ({error})") from None

    def parameter(self, array: np.ndarray, *, sparse: bool = False) -> nn.Parameter:
        parameter = nn.Parameter(torch_setup.tensor(array, self.device, torch_setup.OIHW))
        (self.sparse if sparse else self.dense).append(parameter)
        return parameter

    def translate(self, layer: L.Layer, arrays: dict[str, np.ndarray]) -> Callable[..., Any]:
        bias = self.parameter(arrays["bias"]) if "bias" in arrays else None
        match layer:
            case L.Conv2D() | L.DepthwiseConv2D():
                kernel, padding = self.parameter(arrays["kernel"]), layer.kernel_size // 2
                groups = len(kernel) if isinstance(layer, L.DepthwiseConv2D) else 1
                return lambda x: F.conv2d(x, kernel, bias, layer.stride, padding, groups=groups)
            case L.BatchNorm(momentum=momentum, epsilon=epsilon):
                norm = nn.BatchNorm2d(len(bias), epsilon, 1 - momentum, device=self.device)
                norm.weight, norm.bias = self.parameter(arrays["scale"]), bias
                return norm
            case L.Activation("relu"):
                return F.relu_
            case L.MaxPool2D(window):
                return nn.MaxPool2d(window)
            case L.GlobalAvgPool():
                return lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1)
            case L.Flatten():
                return lambda x: x.permute(0, 2, 3, 1).flatten(1)
            case L.Dense() | L.Output():
                kernel = self.parameter(arrays["kernel"].T.copy())
                if isinstance(layer, L.Output):
                    return lambda x: F.linear(x, kernel, bias)
                activate = getattr(F, f"{layer.activation}_")
                return lambda x: activate(F.linear(x, kernel, bias))
            case L.LSTM(units):
                lstm = nn.LSTM(len(arrays["kernel"]), units, batch_first=True, device=self.device)
                lstm.weight_ih_l0 = self.parameter(arrays["kernel"].T.copy())
                lstm.weight_hh_l0 = self.parameter(arrays["recurrent_kernel"].T.copy())
                lstm.bias_ih_l0 = bias
                lstm.bias_hh_l0.requires_grad_(False).zero_()  # the others have one bias
                lstm.flatten_parameters()
                return lambda x: lstm(x)[1][0][0]
            case L.Embedding():
                table = self.parameter(arrays["embedding"], sparse=True)
                return lambda ids: F.embedding(ids, table, sparse=True)
            case L.ElementWise("add"):
                return torch.Tensor.add_
            case L.Merge():
                return lambda *xs: torch.cat(xs, -1)
        raise TypeError(f"{layer} has no translation to PyTorch.")

    def logits(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        values = dict(zip(self.problem.net.inputs, inputs, strict=True))
        with self.precision:
            for name, layer, sources in self.nodes:
                values[name] = layer(*[values[source] for source in sources])
        return values[name].float()

    def step(self, batch: Any) -> Any:
        inputs, labels = batch
        if self.binary:
            loss = F.binary_cross_entropy_with_logits(self.logits(inputs)[:, 0], labels)
        else:
            loss = F.cross_entropy(self.logits(inputs), labels)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def wait(self) -> None:
        torch_setup.wait(self.device)

    def peak_bytes(self) -> int | None:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return self.resident_growth()

    def planned_bytes(self) -> None:
        return None
