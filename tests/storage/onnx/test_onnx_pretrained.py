"""Each pretrained family, from tiny random checkpoints that transformers wrote."""

import numpy as np
import pytest

import jaxdl
from tests.helpers import normal
from tests.pretrained.test_against_transformers import torch, transformers, write  # noqa: F401
from tests.storage.onnx.running import assert_predicts, ragged_mask, session

pytestmark = pytest.mark.slow

CASES = {
    "GPT2LMHeadModel": {},
    "GPT2ForSequenceClassification": {"num_labels": 3, "pad_token_id": 5},
    "LlamaForCausalLM": {"num_key_value_heads": 2},
    "BertForMaskedLM": {},
    "BertForSequenceClassification": {"num_labels": 3},
    "ViTForImageClassification": {"num_labels": 3},
    "ResNetForImageClassification": {"num_labels": 5},
}


def data(net, rows, steps):
    if "pixel_values" in net.inputs:
        return normal(rows, 8, 8, 3), None
    sizes, rng = {"input_ids": 40, "token_type_ids": 2}, np.random.default_rng(0)
    inputs = {name: rng.integers(0, sizes[name], (rows, steps)) for name in net.inputs}
    return inputs, {"input_ids": ragged_mask(rows, steps)}


@pytest.mark.parametrize("architecture", CASES)
def test_at_other_sizes(write, tmp_path, architecture):  # noqa: F811
    write(architecture, CASES[architecture])
    model, file = jaxdl.from_pretrained(tmp_path), tmp_path / "model.onnx"
    inputs, masks = data(model.net, 1, 4)
    jaxdl.export_onnx(file, model.net, model.params, model.state, inputs, masks=masks)
    assert_predicts(session(file), model.net, (model.params, model.state), *data(model.net, 5, 9))
