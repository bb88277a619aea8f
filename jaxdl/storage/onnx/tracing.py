"""Traces what `predict` computes, for any number of rows and as many lengths as it allows."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import cast

import jax
import numpy as np
from jax.extend import core

from jaxdl.data.dataset import MultiDataSet
from jaxdl.inference.prediction import predictions
from jaxdl.layers.base import Params, State
from jaxdl.network import shapes
from jaxdl.network.plan import Plan
from jaxdl.storage.onnx.builder import Body, Shape
from jaxdl.storage.onnx.stock_layers import with_stock_layers

# For each input, its array and its mask.
Samples = Mapping[str, tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]]


@dataclasses.dataclass(frozen=True)
class Tracing:
    """Its jaxprs take the leaves of `variables`, and then each input followed by its mask."""

    plan: Plan
    variables: tuple[Params, State]
    samples: Samples

    def most_general(
        self, translate: Callable[[core.ClosedJaxpr], Body]
    ) -> tuple[Body, dict[str, str]]:
        """The graph with the most free lengths; and by input, why any other length is fixed.

        It frees the sequences of each sample length in turn: each by itself, or else all as one.
        """
        body = translate(self._with_fixed_lengths())
        groups: dict[int, list[str]] = {}
        for name, (x, mask) in self.samples.items():
            holds_ids = x.ndim == 2 and np.dtype(x.dtype).kind in "iu"
            if x.ndim == 3 or holds_ids or (mask is not None and mask.ndim == 2):
                groups.setdefault(x.shape[1], []).append(name)

        fixed: dict[str, str] = {}
        symbols: dict[str, str] = {}
        alone = sum(map(len, groups.values())) == 1
        for names in groups.values():
            own = {n: "time" if alone else f"time_{self.plan.inputs.index(n)}" for n in names}
            for attempt in [own, dict.fromkeys(names, own[names[0]])][: len(names)]:
                try:
                    body = translate(self._with_symbols(symbols | attempt))
                except Exception as error:  # code may need a number in any of many ways
                    reason = _summary(error)
                else:
                    symbols |= attempt
                    break
            else:
                fixed |= dict.fromkeys(names, reason)
        return body, fixed

    @functools.cached_property
    def _stock_plan(self) -> Plan:
        return with_stock_layers(self.plan)

    def _with_fixed_lengths(self) -> core.ClosedJaxpr:
        try:
            return self._with_symbols({})
        except Exception as error:
            failure = error
        # If predict fails too, its error is the one to give.
        features, masks = zip(*self.samples.values(), strict=True)
        batch = shapes.abstract(MultiDataSet(features, feature_masks=masks), rows=2)
        jax.eval_shape(functools.partial(predictions, self.plan), *self.variables, batch)
        raise ValueError(
            "export_onnx traces the network on one row, under jax.vmap over any number of them, "
            f"and that fails. {_summary(failure)}"
        ) from failure

    def _with_symbols(self, symbols: Mapping[str, str]) -> core.ClosedJaxpr:
        def trace(*constraints: str) -> core.ClosedJaxpr:
            spec = ", ".join(["rows", *symbols.values()])
            rows, *lengths = cast(Shape, jax.export.symbolic_shape(spec, constraints=constraints))
            return self._trace(rows, dict(zip(symbols, lengths, strict=True)))

        try:
            return trace()
        except jax.errors.InconclusiveDimensionOperation:  # as whether a window fits
            named = {s: [name for name in symbols if symbols[name] == s] for s in symbols.values()}
            return trace(*(f"{s} >= {self._shortest(names)}" for s, names in named.items()))

    def _shortest(self, names: list[str]) -> int:
        """The least length of those inputs that the network takes."""

        def is_taken(length: int) -> bool:
            try:
                self._trace(1, dict.fromkeys(names, length))
            except (ValueError, TypeError, IndexError):
                return False
            return True

        shorter = range(1, self.samples[names[0]][0].shape[1])
        return 1 + bisect.bisect_left(shorter, True, key=is_taken)

    def _trace(self, rows: int, lengths: Mapping[str, int]) -> core.ClosedJaxpr:
        def resized(name: str, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (rows, *(lengths.get(name, n) for n in x.shape[1:2]), *x.shape[2:])
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))

        def of_one_row(variables: tuple[Params, State], row: object) -> list[jax.Array]:
            pairs = jax.tree.map(lambda a: jax.lax.expand_dims(a, [0]), row)
            features, masks = zip(*pairs, strict=True)
            batch = MultiDataSet(features, feature_masks=masks)
            outputs = predictions(self._stock_plan, *variables, batch, forward_mode=True)
            return [jax.lax.squeeze(y, [0]) for y in outputs.values()]

        inputs = [jax.tree.map(functools.partial(resized, n), x) for n, x in self.samples.items()]
        # Through vmap, so that no layer has to cope with a symbolic number of rows.
        return jax.make_jaxpr(jax.vmap(of_one_row, (None, 0)))(self.variables, inputs)


def _summary(error: Exception) -> str:
    """Its first line, after the note in which the executor may have named the layer."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("In Layer")]
    return " ".join([*notes, str(error).partition("\n")[0]])
