"""The suite in PyTorch: channels-last, in place, fused Adam and a sparse embedding."""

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

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu_,
    "leaky_relu": F.leaky_relu_,
    "silu": F.silu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
}


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1) if x.ndim == 4 else x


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
        self.binary, self.input_names = problem.binary, problem.net.inputs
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
        if isinstance(layer, L.SelfAttention):
            return self.attention(layer, arrays)
        bias = self.parameter(arrays["bias"]) if "bias" in arrays else None
        match layer:
            case L.Conv2D() | L.DepthwiseConv2D():
                kernel = self.parameter(arrays["kernel"])
                padding = layer.kernel_size // 2 if layer.padding == "SAME" else layer.padding
                groups = len(kernel) if isinstance(layer, L.DepthwiseConv2D) else 1
                return lambda x: F.conv2d(x, kernel, bias, layer.stride, padding, groups=groups)
            case L.Conv1D(kernel_size=size, dilation=dilation, activation="relu"):
                # As an image of one row, since only that has a channels-last form.
                kernel, edge = self.parameter(arrays["kernel"][None]), dilation * (size // 2)
                return lambda x: (
                    F.relu_(F.conv2d(x.mT[:, :, None], kernel, bias, 1, (0, edge), (1, dilation)))[
                        :, :, 0
                    ].mT
                )
            case L.Conv2DTranspose(kernel_size=size, stride=stride):
                kernel = self.parameter(arrays["kernel"].swapaxes(2, 3))
                return lambda x: F.conv_transpose2d(x, kernel, bias, stride, (size - stride) // 2)
            case L.Upsampling2D(size):
                return nn.Upsample(scale_factor=size)
            case L.LayerNorm(epsilon=epsilon):
                scale = self.parameter(arrays["scale"])
                return lambda x: F.layer_norm(x, scale.shape, scale, bias, epsilon)
            case L.GroupNorm(groups, epsilon=epsilon):
                scale = self.parameter(arrays["scale"])
                return lambda x: F.group_norm(x, groups, scale, bias, epsilon)
            case L.PositionEmbedding():
                table = self.parameter(arrays["embedding"])
                return lambda x: x + table[: x.shape[1]]
            case L.Reshape(shape):
                return lambda x: channels_last(x).reshape(len(x), *shape)
            case L.BatchNorm(momentum=momentum, epsilon=epsilon):
                norm = nn.BatchNorm2d(len(bias), epsilon, 1 - momentum, device=self.device)
                norm.weight, norm.bias = self.parameter(arrays["scale"]), bias
                return norm
            case L.Activation(function):
                return ACTIVATIONS[function]
            case L.MaxPool2D(window):
                return nn.MaxPool2d(window)
            case L.GlobalAvgPool():
                return lambda x: (
                    x.mean(1) if x.ndim == 3 else F.adaptive_avg_pool2d(x, 1).flatten(1)
                )
            case L.Flatten():
                return lambda x: channels_last(x).flatten(1)
            case L.Dense() | L.Output():
                kernel = self.parameter(arrays["kernel"].T.copy())
                activate = ACTIVATIONS[getattr(layer, "activation", None)]
                return lambda x: activate(F.linear(channels_last(x), kernel, bias))
            case L.LSTM() | L.GRU():
                return self.recurrent(layer, arrays, bias)
            case L.Embedding(sparse=sparse):
                table = self.parameter(arrays["embedding"], sparse=sparse)
                return lambda ids: F.embedding(ids, table, sparse=sparse)
            case L.ElementWise("add"):
                return torch.Tensor.add_
            case L.Merge():
                return lambda *xs: torch.cat(xs, -1)
        raise TypeError(f"{layer} has no translation to PyTorch.")

    def attention(self, layer: L.SelfAttention, arrays: dict[str, Any]) -> Callable[..., Any]:
        """With one product for the queries, keys and values."""
        into, out = (
            [
                self.parameter(np.concatenate([arrays[n][part].T for n in names]).copy("C"))
                for part in ("kernel", "bias")
            ]
            for names in (("query", "key", "value"), ("out",))
        )

        def attend(x: torch.Tensor) -> torch.Tensor:
            q, k, v = (
                F.linear(x, *into).unflatten(2, (3, layer.heads, -1)).transpose(1, 3).unbind(2)
            )
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=layer.causal)
            return F.linear(mixed.transpose(1, 2).flatten(2), *out)

        return attend

    def recurrent(
        self, layer: L.LSTM | L.GRU, arrays: dict[str, np.ndarray], bias: nn.Parameter
    ) -> Callable[..., Any]:
        kind = getattr(nn, type(layer).__name__)
        cell = kind(len(arrays["kernel"]), layer.units, batch_first=True, device=self.device)
        cell.weight_ih_l0 = self.parameter(arrays["kernel"].T.copy())
        cell.weight_hh_l0 = self.parameter(arrays["recurrent_kernel"].T.copy())
        cell.bias_ih_l0 = bias
        # Of a second bias the others have only the GRU's last third.
        cell.bias_hh_l0.requires_grad_(False).zero_()
        if "recurrent_bias" in arrays:
            second = np.pad(arrays["recurrent_bias"], (2 * layer.units, 0))
            cell.bias_hh_l0, kept = (
                self.parameter(second),
                torch.tensor(second != 0, device=self.device),
            )
            cell.bias_hh_l0.register_hook(lambda grad: grad * kept)
        cell.flatten_parameters()
        if layer.return_sequences:
            return lambda x: cell(x)[0]
        return lambda x: cell(x)[1][0][0] if kind is nn.LSTM else cell(x)[1][0]

    def logits(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        values = dict(zip(self.input_names, inputs, strict=True))
        with self.precision:
            for name, layer, sources in self.nodes:
                values[name] = layer(*[values[source] for source in sources])
        return values[name].float()

    def loss(self, inputs: list[torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        if self.binary:
            return F.binary_cross_entropy_with_logits(self.logits(inputs)[:, 0], labels)
        return F.cross_entropy(self.logits(inputs).flatten(0, -2), labels.flatten())

    def step(self, batch: Any) -> Any:
        loss = self.loss(*batch)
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


class Compiled(Torch):
    """`torch.compile` of the loss, and so of its backward pass. Adam is fused already."""

    def build(self, problem: Problem) -> None:
        super().build(problem)
        if self.sparse:
            raise Unavailable("it cannot compile a sparse embedding")
        self.loss = torch.compile(self.loss)
