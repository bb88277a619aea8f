"""The default network, and the rounding of sizes that lets folds share its programs."""

from collections.abc import Sequence

import numpy as np

from jaxdl import layers as L
from jaxdl._util import paths
from jaxdl.data import MultiDataSet, Vectorizer
from jaxdl.layers.base import Params
from jaxdl.network.graph import Graph

_EMBEDDING, _RECURRENT, _FEWEST = 8, 64, 32
_MOST_DENSE_ROWS = 1 << 15  # a larger table moves only the rows of a batch
_PENALTY = 3e-4  # on the tables, which otherwise learn single rows by heart


def rounded(size: int) -> int:
    """Up, to a power of 2 or one and a half times that."""
    step = 1 << max((max(size, 1) - 1).bit_length() - 2, 0)
    return max(-(-size // step) * step, _FEWEST)


def default(vec: Vectorizer, head: L.Output, hidden: Sequence[int], dropout: float) -> Graph:
    """Each input is made a vector, and these meet in dense layers."""
    nodes: dict[str, tuple[object, ...]] = {}

    def add(layer: object, kind: str, *sources: str) -> str:
        name = next(n for i in range(10**6) if (n := f"{kind}_{i}") not in {*nodes, *groups})
        nodes[name] = (layer, *sources)
        return name

    groups, vectors = vec.schema.inputs, []
    for name in _in_order(vec):
        group, last = groups[name], name
        if group.gives_ids:
            rows = rounded(vec.size(name))
            sparse = rows > _MOST_DENSE_ROWS
            table = L.Embedding(rows, _EMBEDDING, sparse=sparse, l2=None if sparse else _PENALTY)
            last = add(table, "embedding", last)
        if group.window:
            if group.gives_ids:
                last = add(L.Reshape((group.window.length, -1)), "steps", last)
            last = add(L.GRU(_RECURRENT, return_sequences=False), "gru", last)
        elif group.gives_ids:
            last = add(L.GlobalAvgPool() if group.has_tags else L.Flatten(), "vector", last)
        vectors.append(last)
    last = add(L.Merge(), "merge", *vectors)
    for units in hidden:
        last = add(L.Dense(units, activation="relu"), "dense", last)
        last = add(L.Dropout(dropout), "dropout", last) if dropout else last
    output = add(head, "output", last)
    return Graph(list(groups), nodes, [output])


def _in_order(vec: Vectorizer) -> list[str]:
    """Plain features come last, where zeros can be added."""
    return sorted(vec.schema.inputs, key=lambda name: _is_plain(vec, name))


def _is_plain(vec: Vectorizer, name: str) -> bool:
    return not (vec.schema.inputs[name].gives_ids or vec.schema.inputs[name].window)


def _spare(vec: Vectorizer) -> int:
    size = sum(vec.size(name) for name in vec.schema.inputs if _is_plain(vec, name))
    return size and rounded(size) - size


def padded(vec: Vectorizer, rows: MultiDataSet) -> MultiDataSet:
    """With features of zeros up to a round number, and for tags masked places."""
    features, masks = dict(rows.features), dict(rows.feature_masks or {})
    if spare := _spare(vec):
        last = _in_order(vec)[-1]
        features[last] = np.pad(features[last], ((0, 0), (0, spare)))
    for name in (name for name, group in vec.schema.inputs.items() if group.has_tags):
        length = features[name].shape[1]
        more = (0, 0), (0, (1 << (length - 1).bit_length()) - length)
        features[name], masks[name] = np.pad(features[name], more), np.pad(masks[name], more)
    return rows.replace(features=features, feature_masks=masks or None)


def first_kernel(net: Graph) -> str:
    """The path of the weights that read all features."""
    merge = next(step.path for step in net.plan.steps if isinstance(step.layer, L.Merge))
    return next(f"{step.path}/kernel" for step in net.plan.steps if step.inputs == (merge,))


def unpadded(vec: Vectorizer, net: Graph, params: Params) -> Params:
    """Without the weights of the features that `padded` adds."""
    kernel = paths.get(params, path := first_kernel(net))
    return paths.put(params, path, kernel[: len(kernel) - _spare(vec)])
