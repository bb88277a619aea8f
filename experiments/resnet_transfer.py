"""A new head for Fashion-MNIST on the frozen trunk of an ImageNet ResNet-50.

The weights are microsoft/resnet-50 on huggingface.co (Apache 2.0). It needs
`pip install huggingface_hub`. fashion_data.py says where the images are published.
"""

import argparse

import jax
import numpy as np
import optax

import jaxdl
from experiments import fashion_data
from jaxdl import layers as L


def as_photos(data: jaxdl.MultiDataSet) -> jaxdl.MultiDataSet:
    images = jax.image.resize(data.features, (len(data), 64, 64, 1), "bilinear")
    return data.replace(features=np.repeat(np.asarray(images), 3, axis=3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_data.add_argument(parser)
    parser.add_argument("--rows", type=int, default=2000, help="to train the new head on")
    args = parser.parse_args()
    train, test = fashion_data.load(args.data)
    train, test = as_photos(train[: args.rows]), as_photos(test[:1000])

    model = jaxdl.from_pretrained("microsoft/resnet-50")
    trunk = {name: own for name, own in model.params.items() if name != "head"}
    net = model.net.cut("pool").freeze("*").extend(L.Output(10, name="head"))
    params, state = jaxdl.load_weights(
        net, *net.init(jax.random.key(0), train), (trunk, model.state), allow_missing="head"
    )
    schedule = optax.cosine_decay_schedule(1e-2, 2 * args.rows // 50)
    optimizer = optax.adamw(schedule, weight_decay=0.05)
    result = jaxdl.fit(net, optimizer, train, params=params, state=state, epochs=2, batch_size=50)
    after = {name: result.params[name] for name in trunk}, result.state
    jax.tree.map(np.testing.assert_array_equal, after, (trunk, model.state))
    accuracy = jaxdl.evaluate(net, result.params, result.state, test, batch_size=50)["accuracy"]
    print(f"The trunk is unchanged bit for bit. Accuracy on 1,000 test images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
