"""`make demo`: a small convolutional network on the 1,797 digits that scikit-learn ships.

The images are the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak, 1998).
"""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxdl
from jaxdl import layers as L

EPOCHS, BATCH_SIZE = 15, 64


def main() -> float:
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train, held_out = jaxdl.MultiDataSet(images, digits.target).split(0.8, seed=0)

    net = jaxdl.Sequential([
        L.Conv2D(32, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Conv2D(64, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool2D(2),
        L.Flatten(), L.Dense(128, activation="relu"), L.Dropout(0.3),
        L.Output(10, loss="cross_entropy"),
    ])  # fmt: skip
    print(net.summary(images[:BATCH_SIZE]))

    schedule = optax.cosine_decay_schedule(3e-3, EPOCHS * -(-len(train) // BATCH_SIZE))
    result = jaxdl.fit(net, optax.adam(schedule), train, epochs=EPOCHS, batch_size=BATCH_SIZE)

    print("\nThe kernels in one training step:")
    batch, key = train[:BATCH_SIZE], jax.random.key(0)
    gradient = jax.grad(lambda params: net.loss(params, result.state, batch, key=key)[0])
    print(jaxdl.kernels.explain(gradient, result.params))

    evaluation = jaxdl.evaluate(net, result.params, result.state, held_out)
    print(
        f"\n{evaluation}\nAccuracy on {len(held_out)} held-out digits: {evaluation['accuracy']:.1%}"
    )
    return evaluation["accuracy"]


if __name__ == "__main__":
    main()
