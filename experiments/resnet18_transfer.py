"""ResNet-18 from jaxdl's layers with published ImageNet weights, then a new head for Fashion-MNIST.

The weights are timm/resnet18.a1_in1k on huggingface.co (Ross Wightman, Apache 2.0). It needs
`pip install huggingface_hub torch`; PyTorch only checks the logits. fashion_data.py says where the
images are published.
"""

import argparse

import jax
import numpy as np
import optax
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import jaxdl
from experiments import fashion_data
from jaxdl import layers as L
from jaxdl._util import paths

WIDTHS = (64, 128, 256, 512)


def conv(filters: int, size: int, stride: int = 1, name: str | None = None) -> L.Conv2D:
    return L.Conv2D(filters, size, stride=stride, padding=size // 2, use_bias=False, name=name)


def block(filters: int, stride: int, name: str) -> jaxdl.Graph:
    nodes = {
        "conv1": (conv(filters, 3, stride), "x"),
        "bn1": (L.BatchNorm(), "conv1"),
        "act1": (L.Activation("relu"), "bn1"),
        "conv2": (conv(filters, 3), "act1"),
        "bn2": (L.BatchNorm(), "conv2"),
        "sum": (L.ElementWise("add"), "bn2", "x" if stride == 1 else "downsample"),
        "act2": (L.Activation("relu"), "sum"),
    }
    if stride > 1:
        nodes["downsample"] = (
            jaxdl.Sequential([conv(filters, 1, stride, "0"), L.BatchNorm(name="1")]),
            "x",
        )
    return jaxdl.Graph(["x"], nodes, ["act2"], name=name)


def resnet18() -> jaxdl.Sequential:
    """Named as in PyTorch, so that the weights need no renaming."""
    stages = [
        jaxdl.Sequential(
            [block(width, 1 if n == 1 else 2, "0"), block(width, 1, "1")], name=f"layer{n}"
        )
        for n, width in enumerate(WIDTHS, start=1)
    ]
    stem = [
        conv(64, 7, 2, "conv1"),
        L.BatchNorm(name="bn1"),
        L.Activation("relu"),
        L.MaxPool2D(3, stride=2, padding=1),
    ]
    return jaxdl.Sequential(
        [*stem, *stages, L.GlobalAvgPool(name="pool"), L.Output(1000, name="fc")]
    )


def torch_logits(weights: dict[str, torch.Tensor], images: np.ndarray) -> np.ndarray:
    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        vectors = (
            weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias")
        )
        return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *vectors)

    x = torch.tensor(images).permute(0, 3, 1, 2)
    x = F.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, index in np.ndindex(4, 2):
        at, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
        y = conv_norm(
            conv_norm(x, f"{at}.conv1", f"{at}.bn1", stride).relu(), f"{at}.conv2", f"{at}.bn2"
        )
        x = (
            y + (x if stride == 1 else conv_norm(x, f"{at}.downsample.0", f"{at}.downsample.1", 2))
        ).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def as_photos(data: jaxdl.MultiDataSet, size: int) -> jaxdl.MultiDataSet:
    images = jax.image.resize(data.features, (len(data), size, size, 1), "bilinear")
    return data.replace(features=np.repeat(np.asarray(images), 3, axis=3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--rows", type=int, default=2000, help="to train the new head on")
    args = parser.parse_args()
    train, test = fashion_data.load(args.data)
    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")

    net, key, photos = resnet18(), jax.random.key(0), as_photos(test[:8], 224).features
    pretrained = jaxdl.load_weights(net, *net.init(key, photos), file, from_torch=True)
    gap = abs(
        jax.jit(net.apply)(*pretrained, photos)[0] - torch_logits(load_file(file), photos)
    ).max()
    print(f"The logits of 8 images of 224x224 are within {gap:.1e} of PyTorch's.")
    if not gap < 1e-3:
        raise SystemExit("That is too far.")

    train, test = as_photos(train[: args.rows], 64), as_photos(test[:1000], 64)
    new = net.cut("pool").freeze("*").extend(L.Output(10, name="head"))
    params, state = jaxdl.load_weights(
        new, *new.init(key, train), pretrained, allow_missing="head", allow_extra="fc"
    )
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(1e-2, 2 * args.rows // 50), weight_decay=0.05
    )
    result = jaxdl.fit(new, optimizer, train, params=params, state=state, epochs=2, batch_size=50)
    trunk = paths.drop(result.params, "head"), result.state
    jax.tree.map(
        np.testing.assert_array_equal, trunk, (paths.drop(pretrained[0], "fc"), pretrained[1])
    )
    accuracy = jaxdl.evaluate(new, result.params, result.state, test)["accuracy"]
    print(f"The trunk is unchanged bit for bit. Accuracy on 1,000 test images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
