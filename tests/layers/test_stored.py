"""A layer's name, options, params and meaning are part of the stored format of models."""

from pathlib import Path

import jax
import numpy as np

import jaxdl
from tests.helpers import assert_close

SAMPLE = Path(__file__).parents[1] / "stored" / "layers-1"


def test_the_stored_layers_of_version_1_compute_what_they_did():
    """Never write this sample again: add one for new layers."""
    model = jaxdl.load(SAMPLE / "model")
    with np.load(SAMPLE / "inputs.npz") as inputs, np.load(SAMPLE / "outputs.npz") as outputs:
        found, _ = jax.jit(model.net.apply)(model.params, model.state, dict(inputs))
        assert_close(found, dict(outputs))
