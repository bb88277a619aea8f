"""Puts PyTorch on the same device as JAX, with the same arithmetic."""

import numpy as np
import torch

from experiments.benchmarks.isolation import Unavailable

NCHW, OIHW = (0, 3, 1, 2), (3, 2, 0, 1)  # from NHWC and from HWIO


def prepare(platform: str) -> torch.device:
    if platform != "cpu" and not (platform == "gpu" and torch.cuda.is_available()):
        raise Unavailable(f"this PyTorch cannot use the {platform.upper()}")
    torch.set_flush_denormal(True)  # as XLA does
    if platform == "cpu":
        return torch.device("cpu")
    torch.set_float32_matmul_precision("high")  # TensorFloat-32, which is JAX's default
    torch.backends.cudnn.benchmark = True  # XLA also tries out the algorithms
    return torch.device("cuda")


def tensor(array: np.ndarray, device: torch.device, axes: tuple[int, ...] = NCHW) -> torch.Tensor:
    """A copy. Images and filters are permuted by `axes`, and stored channels-last."""
    value = torch.tensor(array, device=device)
    if value.ndim != 4:
        return value
    return value.permute(axes).clone(memory_format=torch.channels_last)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
