"""Puts into words how a leaf's wrong gradients differ from the right ones."""

import numpy as np

from jaxdl.gradcheck.judge import Verdict
from jaxdl.gradcheck.options import Options


def describe(
    found: np.ndarray, indices: np.ndarray | None, shape: tuple[int, ...], options: Options
) -> str | None:
    """The pattern in the findings, if any. `indices` are flat; None stands for directions."""
    failed = found["verdict"] == Verdict.FAILED
    if not failed.any():
        return None
    how = _in_values(found, failed, options)
    if indices is None:
        return how
    if np.array_equal(indices, np.arange(np.prod(shape))):
        how = how or _in_order(found.reshape(shape), options)
    where = _in_place(indices, failed, shape)
    return ", ".join(filter(None, (how, where))) or None


def _in_values(found: np.ndarray, failed: np.ndarray, options: Options) -> str | None:
    analytic, numeric = found["analytic"][failed], found["numeric"][failed]
    if not np.isfinite(analytic).all():
        return "the gradient is NaN or infinite"
    if not np.isfinite(numeric).all():
        return "the function is NaN, infinite or without a slope here"
    if not found["analytic"].any():
        return "the gradient is all zero"
    if not analytic.any():
        return "the wrong entries are zero"
    if options.agree(np.zeros_like(numeric), numeric).all():
        return "a gradient where the function is flat"

    def explained_by(expected: np.ndarray) -> bool:
        # Nine in ten: an entry at a kink, or a tiny one, need not follow the pattern.
        return bool(np.mean(options.agree(analytic, expected)) >= 0.9)

    if explained_by(-numeric):
        return "the sign is flipped"
    if len(analytic) == 1 < len(found):
        return None  # any one number is some multiple of another
    factor = np.median(analytic[numeric != 0] / numeric[numeric != 0])
    if explained_by(factor * numeric):
        digits = max(2, round(-np.log10(options.max_rel_error)))
        return f"too {'large' if abs(factor) > 1 else 'small'} by a factor of {factor:.{digits}g}"
    offset = np.median(analytic - numeric)
    return f"off by a constant {offset:.4g}" if explained_by(numeric + offset) else None


def _in_order(found: np.ndarray, options: Options) -> str | None:
    analytic, numeric = found["analytic"], found["numeric"]
    axes = range(found.ndim)
    pairs = [(a, b) for a in axes for b in axes if a < b]
    candidates = {f"reversed along axis {a}": np.flip(numeric, a) for a in axes}
    candidates |= {f"reversed along axes {a} and {b}": np.flip(numeric, (a, b)) for a, b in pairs}
    candidates |= {
        f"axes {a} and {b} are transposed": numeric.swapaxes(a, b).reshape(found.shape)
        for a, b in pairs
    }
    for words, candidate in candidates.items():
        if options.agree(analytic, candidate).all():
            return words
    if options.agree(np.sort(analytic, None), np.sort(numeric, None)).all():
        return "the right values in the wrong places"
    return None


def _in_place(indices: np.ndarray, failed: np.ndarray, shape: tuple[int, ...]) -> str | None:
    if failed.all():
        return None
    if failed.sum() == 1:
        return "a single entry"
    shared = [
        str(along[failed][0]) if np.ptp(along[failed]) == 0 < np.ptp(along) else ":"
        for along in np.unravel_index(indices, shape)
    ]
    return f"only in [{', '.join(shared)}]" if set(shared) != {":"} else None
