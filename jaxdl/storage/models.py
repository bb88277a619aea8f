"""save and load: a folder with the architecture as JSON and the weights as safetensors."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

import jax
import numpy as np

from jaxdl import data
from jaxdl._util import formats, trees
from jaxdl._util.arrays import to_host
from jaxdl._util.files import Place, pathlike, place
from jaxdl._util.types import ArrayLike, Json, JsonObject
from jaxdl.data.matching import GroupLike
from jaxdl.data.tables import TableLike, as_table, is_spark
from jaxdl.data.types import Data
from jaxdl.data.vectorizing.schema import Arrays
from jaxdl.inference.evaluation import evaluate
from jaxdl.inference.label_units import in_label_units
from jaxdl.inference.prediction import predict
from jaxdl.layers.base import Params, State
from jaxdl.metrics import Evaluation
from jaxdl.metrics.choice import Metrics
from jaxdl.network import config, growing, lora
from jaxdl.network.graph import Graph
from jaxdl.network.objective import LossFn
from jaxdl.parallel.strategy import Strategy
from jaxdl.storage import consistency, model_folder

Custom = Mapping[str, object] | Iterable[object] | None


class _PredictOptions(TypedDict, total=False):
    masks: GroupLike
    batch_size: int
    strategy: Strategy | None


class _EvaluateOptions(TypedDict, total=False):
    batch_size: int
    metrics: Metrics | None
    threshold: float | None
    top_k: int
    loss_fn: LossFn | None
    strategy: Strategy | None


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A network with its variables: what `load` and `from_pretrained` return.

    Attributes:
      net, params, state: as `fit`, `predict` and `save` take them.
      vectorizer: turns tables into the network's inputs, if the model was trained on one.
    """

    net: Graph
    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    vectorizer: data.Vectorizer | None = None

    def predict(
        self, inputs: TableLike | Data | ArrayLike, **options: Unpack[_PredictOptions]
    ) -> Any:
        """As `jaxdl.predict`. A table goes through the vectorizer first, if there is one.

        So does one row as a dict, which gives one row of predictions, a list of such dicts, and a
        dict of columns. If the latter's keys are the names of the inputs as well, it is taken as
        encoded arrays, with a warning; `data.Table` settles that.
        """
        rows: Any = inputs  # unchecked, since only the vectorizer can tell tables from arrays
        if (vectorizer := self.vectorizer) is not None:
            table = vectorizer.requests.table_in(inputs, self.net.inputs)
            if table is not None:
                rows, masks = vectorizer.requests.encode(table) or _encoded(vectorizer, table)
                if set(self.net.inputs) < set(rows):  # a network that was cut
                    rows = {name: rows[name] for name in self.net.inputs}
                    masks = {name: masks[name] for name in masks if name in rows}
                options.setdefault("masks", masks or None)
        return predict(self.net, self.params, self.state, rows, **options)

    def evaluate(self, table: TableLike | Data, **options: Unpack[_EvaluateOptions]) -> Evaluation:
        """As `jaxdl.evaluate`, for a table that has the labels' columns.

        The metrics of quantities, your own too, are in those columns' units. "loss" stays what was
        trained. A MultiDataSet or a stream is taken as encoded already.
        """
        encoded: Any = table
        if (vectorizer := self.vectorizer) is None:
            return evaluate(self.net, self.params, self.state, encoded, **options)
        if not vectorizer.schema.labels:
            raise ValueError("This model's Vectorizer has no labels, so there is nothing to score.")
        if isinstance(table, Mapping):  # always raw, since it holds the labels too
            table = data.Table(table)
        if (rows := vectorizer.requests.table_in(table, self.net.inputs)) is not None:
            rows = as_table(rows)
            whole = vectorizer.schema.windows or is_spark(rows.source)
            encoded = vectorizer.transform(rows) if whole else vectorizer.stream(rows)
        evaluator = in_label_units(self.net, self.params, vectorizer, encoded, **options)
        return evaluator(self.params, self.state)

    def grow(self, vectorizer: data.Vectorizer) -> "Model":
        """This model for what `Vectorizer.extend` made of its vectorizer. Old rows score as before.

        A new id starts from the unknown one's row, a new feature from weights of zero, and new
        classes from a probability of at most one in a million.

        Raises:
          ValueError: with the name of a layer that it cannot follow.
        """
        if self.vectorizer is None:
            raise ValueError("This model has no vectorizer. Make it with Model(..., vectorizer).")
        net, params, state = growing.grow(
            self.net, self.params, self.state, self.vectorizer, vectorizer
        )
        return Model(net, params, state, vectorizer)

    def lora(
        self, *globs: str, rank: int = 8, alpha: float | None = None, seed: int = 0
    ) -> "Model":
        """A model in which only low-rank adapters of the matching kernels train.

        Each such kernel acts as `kernel + alpha / rank * a @ b`, where `b` starts at zero, and
        `alpha` is `rank` by default. All other params and the state are frozen. Dropout stays on.
        """
        net, params = lora.adapt(
            self.net, self.params, self.state, globs, rank=rank, alpha=alpha, seed=seed
        )
        return dataclasses.replace(self, net=net, params=params)

    def merge_lora(self) -> "Model":
        """The same function with no adapters: they are added to the kernels, which train again."""
        net, params = lora.merge(self.net, self.params)
        return dataclasses.replace(self, net=net, params=params)


def _encoded(vectorizer: data.Vectorizer, table: TableLike) -> tuple[Arrays, Arrays]:
    rows = vectorizer.transform(table, labels=False)
    return rows.features, rows.feature_masks or {}


def save(
    path: str | os.PathLike[str],
    net: Graph,
    params: Params,
    state: State,
    *,
    vectorizer: data.Vectorizer | None = None,
) -> None:
    """Writes a model to the folder or the `etils.epath` URL `path`, replacing one that is there.

    At every moment the folder holds the whole old model or the whole new one, however many threads
    and processes save to it. Files that jaxdl did not write are left alone. Where params
    are sharded over several processes, all must call it, and each fetches the whole model.

    Raises:
      ValueError: the params, the state or the vectorizer do not fit the network.
      FormatError: the folder has a model.json that something else wrote.

    Example:
      >>> import jax, numpy as np
      >>> import jaxdl, jaxdl.layers as L
      >>> x = np.eye(2, dtype="float32")
      >>> net = jaxdl.Sequential([L.Output(2, loss="cross_entropy")])
      >>> params, state = net.init(jax.random.key(0), x)
      >>> jaxdl.save("model", net, params, state)
      >>> jaxdl.load("model").predict(x).shape
      (2, 2)
    """
    folder = place(path)
    consistency.check(net, params, state, vectorizer)
    variables, arrays = _packed(params, state)
    contents = {
        "network": config.describe(net),
        **variables,
        "checksums": {name: _checksum(array) for name, array in arrays.items()},
    }
    model_folder.write(folder, contents, arrays, vectorizer)


def load(path: str | os.PathLike[str], *, custom: Custom = None) -> Model:
    """Reads a model that `save` wrote. Nothing is imported or unpickled.

    Args:
      custom: your own layer classes and functions, as a list or by name. A lambda or a wrapped
        module is given under the key that the error asks for.

    Raises:
      FormatError: the folder is foreign, damaged or of a newer format, as its `reason` says.
    """
    folder = place(path)
    if custom is not None and not isinstance(custom, Mapping):
        custom = list(custom)  # it may be needed twice
    # Without the lock, which a read-only folder could not hold: if a save has replaced the model
    # meanwhile, and deleted the parts that were being read, the new model is read instead.
    text = model_folder.read_manifest(folder)
    while True:
        try:
            return _read(folder, model_folder.parse_manifest(folder, text), custom)
        except (formats.FormatError, OSError):
            tried, text = text, model_folder.read_manifest(folder)
            if text == tried:
                raise


def _read(folder: Place, manifest: JsonObject, custom: Custom) -> Model:
    with formats.decoding("model", folder):
        arrays, vectorizer = _read_parts(folder, manifest)
        if arrays.keys() != manifest["checksums"].keys():
            raise ValueError("its weights are not the arrays that it lists")
        for name, checksum in manifest["checksums"].items():
            if _checksum(arrays[name]) != checksum:
                raise ValueError(f"{name!r} does not have the checksum that was stored")
        trees_stored = {name: manifest[name] for name in ("params", "state")}
        params, state = (trees.unpack(tree, arrays) for tree in trees_stored.values())
        if _packed(params, state)[0] != trees_stored:  # for a manifest that has no checksum
            raise ValueError("its params or its state are not laid out as their arrays are named")
        unsupplied = config.unsupplied(manifest["network"], custom)
    if unsupplied:
        formats.verify_checksum(manifest, "model", folder)
        raise ValueError(
            "This network uses layers or functions of your own, and loading imports nothing. "
            f"Pass custom={{{', '.join(f'{name!r}: ...' for name in unsupplied)}}}."
        )
    doubt = "; or custom= does not match what was saved" if custom else ""
    with formats.decoding("model", folder, doubt):
        net = config.build(manifest["network"], custom)
    formats.verify_checksum(manifest, "model", folder)  # last, since it cannot say what is wrong
    params, state = jax.tree.map(_on_device, (params, state))
    return Model(net, params, state, vectorizer)


def _read_parts(
    folder: Place, manifest: JsonObject
) -> tuple[dict[str, np.ndarray], data.Vectorizer | None]:
    try:
        arrays = model_folder.read_weights(model_folder.part(folder, manifest["weights"]))
        if manifest["vectorizer"] is None:
            return arrays, None
        vectorizer_folder = model_folder.part(folder, manifest["vectorizer"])
        return arrays, data.Vectorizer.load(pathlike(vectorizer_folder))
    except FileNotFoundError as error:
        raise formats.damaged("model", folder, error) from error


def _packed(params: Params, state: State) -> tuple[dict[str, Json], dict[str, np.ndarray]]:
    """The trees as JSON, and their arrays, which are fetched from their devices one by one."""
    arrays: dict[str, np.ndarray] = {}
    variables = {"params": params, "state": state}
    return {
        name: trees.pack(tree, arrays, name, to_host) for name, tree in variables.items()
    }, arrays


def _on_device(leaf: object) -> object:
    """Left on the host if JAX would narrow it, so that float64 weights come back whole."""
    fits = isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
    return jax.device_put(leaf) if fits else leaf


def _checksum(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)} {trees.checksum(array):08x}"
