"""Turns a graph into ONNX's protobuf, and writes it. Only this module needs the extra."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from jax.export import is_symbolic_dim
from onnx import helper

from jaxdl._util import files
from jaxdl.storage.onnx.builder import FLOAT, Attribute, Body, Value

_OPSET, _IR_VERSION = 18, 8
_MOST_INLINE_BYTES = 1900 << 20  # a protobuf holds 2 GiB, nodes included
_SMALLEST_EXTERNAL = 1024  # runtimes want shapes and axes within the model
_ALIGNMENT = 4096  # lets a runtime map the weights into memory


def write(file: Path, body: Body, notes: Mapping[str, str]) -> None:
    """`notes` become the doc strings of the inputs that they name."""
    constants: dict[str, np.ndarray] = {}
    graph = _graph(body, constants, set())
    for value in graph.input:
        value.doc_string = notes.get(value.name, "")
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(
        graph, producer_name="jaxdl", opset_imports=opsets, ir_version=_IR_VERSION
    )
    arrays = dict(_as_stored(model.graph, constants))

    file.parent.mkdir(parents=True, exist_ok=True)
    replaced = _data_files_of(file)
    # Under a new name, so that the model that is there stays whole until it is replaced.
    data = file.with_name(f"{file.name}.{secrets.token_hex(6)}.data")
    try:
        if sum(array.nbytes for array in arrays.values()) > _MOST_INLINE_BYTES:
            large = [name for name, array in arrays.items() if array.nbytes >= _SMALLEST_EXTERNAL]
            _write_data(data, model.graph, {name: arrays.pop(name) for name in large})
        for name, array in arrays.items():
            _add_tensor(model.graph, name, array).raw_data = array.tobytes()
        files.write_atomically(file, model.SerializeToString())
    except BaseException:
        with contextlib.suppress(OSError):
            data.unlink()
        raise
    for old in replaced:
        old.unlink(missing_ok=True)


def _graph(body: Body, constants: dict[str, np.ndarray], needed: set[str]) -> onnx.GraphProto:
    """With only the nodes that the outputs need. It adds what they read to the two collections."""

    def converted(option: Attribute) -> object:
        if isinstance(option, Body):
            return _graph(option, constants, needed)
        if isinstance(option, np.dtype):
            return helper.np_dtype_to_tensor_dtype(option)
        return option if isinstance(option, str) else np.asarray(option).tolist()

    needed.update(_names(body.outputs))
    nodes = []
    for node in reversed(body.nodes):
        if needed.intersection(outputs := _names(node.outputs)):
            needed.update(inputs := _names(node.inputs))
            constants |= {x.name: x.constant for x in node.inputs if x.constant is not None}
            made = helper.make_node(node.op, inputs, outputs, outputs[0])
            options = node.attributes.items()
            made.attribute.extend(helper.make_attribute(k, converted(v)) for k, v in options)
            nodes.append(made)
    takes, gives = ([_described(x) for x in part] for part in (body.inputs, body.outputs))
    return helper.make_graph(nodes[::-1], "jaxdl", takes, gives)


def _names(values: Sequence[Value]) -> list[str]:
    return [value.name for value in values]


def _described(x: Value) -> onnx.ValueInfoProto:
    shape = [str(n) if is_symbolic_dim(n) else int(n) for n in x.shape]
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _as_stored(
    graph: onnx.GraphProto, constants: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Weights in half precision are stored so, and a node is added that widens them."""
    for name, array in reversed(list(constants.items())):
        if array.dtype.kind in "iub" or array.dtype == FLOAT:
            yield name, array
        elif array.dtype.itemsize == 2 and array.size > 1:
            stored = f"{name}:{array.dtype}"
            graph.node.insert(
                0, helper.make_node("Cast", [stored], [name], to=onnx.TensorProto.FLOAT)
            )
            yield stored, array
        else:  # the lowest float64, with which code masks scores, must stay finite
            wide, most = array.astype(np.float64), np.finfo(FLOAT).max
            yield name, np.where(np.isinf(wide), wide, wide.clip(-most, most)).astype(FLOAT)


def _add_tensor(graph: onnx.GraphProto, name: str, array: np.ndarray) -> onnx.TensorProto:
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return graph.initializer.add(name=name, dims=array.shape, data_type=dtype)


def _write_data(data: Path, graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> None:
    with data.open("wb") as stream:
        for name, array in arrays.items():
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            tensor = _add_tensor(graph, name, array)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": data.name, "offset": stream.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            stream.write(array.tobytes())
    files.sync(data)


def _data_files_of(file: Path) -> list[Path]:
    """Those that an earlier export wrote for the model that is at `file` now."""
    names = files.names_in(file.parent)
    beside = {name for name in names if name.startswith(f"{file.name}.") and name.endswith(".data")}
    if not beside or not file.is_file():
        return []
    try:
        model = onnx.ModelProto.FromString(file.read_bytes())
    except DecodeError:
        return []
    named = {entry.value for tensor in model.graph.initializer for entry in tensor.external_data}
    return [file.with_name(name) for name in beside & named if model.producer_name == "jaxdl"]
