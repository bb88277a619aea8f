"""Runs an exported model in ONNX Runtime, beside `predict`."""

import jax
import numpy as np
import onnx
import onnxruntime

import jaxdl
from jaxdl.network import feeding
from tests.helpers import assert_close, normal


def session(file):
    onnx.checker.check_model(file, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def operators(file):
    return {node.op_type for node in onnx.load(file).graph.node}


def run(model, net, inputs, masks=None):
    """The outputs in the form that `predict` gives them."""
    feed = {}
    for name, (x, mask) in feeding.features(net.plan, feeding.as_batch(inputs, masks)).items():
        feed |= {name: x} if mask is None else {name: x, f"{name}_mask": mask}
    outputs = model.run(list(net.outputs), feed)
    return outputs[0] if len(outputs) == 1 else dict(zip(net.outputs, outputs, strict=True))


def assert_predicts(model, net, variables, inputs, masks=None, tolerance=1e-5):
    expected = jaxdl.predict(net, *variables, inputs, masks=masks)
    assert_close(run(model, net, inputs, masks), expected, tolerance)


def random_variables(net, inputs):
    """Drawn by NumPy, since compiling the initialisers would take longer than a test."""
    params, state = jax.eval_shape(net.init, jax.random.key(0), inputs)
    seeds = iter(range(10**6))
    params = jax.tree.map(lambda a: 0.5 * normal(*a.shape, seed=next(seeds)), params)
    return params, jax.tree.map(lambda a: 0.5 + abs(normal(*a.shape, seed=next(seeds))), state)


def ragged_mask(rows, steps):
    """With gaps, padding at either end, a row that is all real and one that is all padding."""
    mask = np.random.default_rng(steps).random((rows, steps)) < 0.7
    mask[0], mask[1:2] = True, False
    return mask
