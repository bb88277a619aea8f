"""A layer's name, options, params and meaning are part of the stored format of models."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdl
from tests.helpers import assert_close

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("sample", [STORED / "layers-1", STORED / "lora-1"], ids=lambda s: s.name)
def test_the_stored_layers_of_version_1_compute_what_they_did(sample):
    """Never write these samples again: add one for new layers."""
    model = jaxdl.load(sample / "model")
    with np.load(sample / "inputs.npz") as inputs, np.load(sample / "outputs.npz") as outputs:
        found, _ = jax.jit(model.net.apply)(model.params, model.state, dict(inputs))
        assert_close(found, dict(outputs))
