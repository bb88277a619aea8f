"""Reads Fashion-MNIST (Zalando Research, MIT licence).

Debian and Ubuntu have it as the package `dataset-fashion-mnist`. It is published at
https://github.com/zalandoresearch/fashion-mnist; `--data` takes a folder with its four .gz files.
"""

import argparse
import gzip
import sys
from pathlib import Path

import numpy as np

import jaxdl

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the four .gz files")


def load(folder: Path) -> tuple[jaxdl.MultiDataSet, jaxdl.MultiDataSet]:
    """The training and test sets: standardised (28, 28, 1) images, and class ids."""

    def read(name: str, header: int) -> np.ndarray:
        path = folder / name
        if not path.exists():
            sys.exit(f"{path} is missing. Install dataset-fashion-mnist, or give --data FOLDER.")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images, labels = (
        [read(f"{part}-{kind}-ubyte.gz", header) for part in ("train", "t10k")]
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    mean, std = np.float32(images[0].mean()), np.float32(images[0].std())
    train, test = (
        jaxdl.MultiDataSet((x.reshape(-1, 28, 28, 1) - mean) / std, y.astype(np.int32))
        for x, y in zip(images, labels, strict=True)
    )
    return train, test
