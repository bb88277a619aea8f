"""Checks one leaf: chooses its lines, has them judged and sums up."""

import math
import zlib
from collections.abc import Callable

import numpy as np

from jaxdl.gradcheck import patterns
from jaxdl.gradcheck.judge import Judge, Verdict
from jaxdl.gradcheck.lines import Directions, Entries, random_signed
from jaxdl.gradcheck.options import relative_error
from jaxdl.gradcheck.problem import Leaf
from jaxdl.gradcheck.report import Failure, LeafReport

# Blocks start small, so that progress and a first error show soon, and then double.
_FIRST_BLOCK, _LARGEST_BLOCK = 256, 2048
# A second look at an entry takes 17 times the evaluations. Once this many entries have failed,
# those that clearly fail get none.
_FAILURES_BEFORE_HURRY = 100
# Unresolved entries are harmless while the leaf as a whole agrees within this many tolerances.
_HARMLESS = 10


class LeafCheck:
    def __init__(self, judge: Judge, leaf: Leaf, slot: int) -> None:
        self._judge, self._leaf, self._slot = judge, leaf, slot
        self._objective, self._options = judge.objective, judge.options
        self._size = math.prod(leaf.shape)
        self._lines = self._choose_lines()

    def run(self, advance: Callable[[int, str], None]) -> tuple[LeafReport, list[Failure]]:
        found = self._judge_in_blocks(advance)
        failed = found["verdict"] == Verdict.FAILED
        errors = relative_error(found["analytic"], found["numeric"])
        index_of = self._locator(found, failed)

        def record(row: int) -> Failure:
            return Failure(
                path=self._leaf.path,
                index=index_of(row),
                analytic=float(found["analytic"][row]),
                numeric=float(found["numeric"][row]),
                error=float(errors[row]),
                direction=row if isinstance(self._lines, Directions) else None,
            )

        if self._options.verbose:
            for row, verdict in enumerate(found["verdict"]):
                print(f"{Verdict(verdict).name.lower():<10} {record(row)}")
        # An entry that passed as being near 0 has a relative error that means nothing.
        ranked = np.flatnonzero(failed if failed.any() else errors <= self._options.max_rel_error)
        worst = record(int(ranked[errors[ranked].argmax()])) if len(ranked) else None
        return self._sum_up(found, worst), list(map(record, np.flatnonzero(failed).tolist()))

    def _choose_lines(self) -> Entries | Directions:
        count = self._options.line_count(self._size)
        if count == self._size:
            return Entries(self._objective, self._slot, np.arange(count))
        # By name, so that a leaf's sample does not depend on the other leaves.
        rng = np.random.default_rng([self._options.seed, zlib.crc32(self._leaf.path.encode())])
        if self._options.directions:
            return Directions(self._objective, self._slot, random_signed(rng, (count, self._size)))
        sample = np.sort(rng.choice(self._size, count, replace=False))
        return Entries(self._objective, self._slot, sample)

    def _judge_in_blocks(self, advance: Callable[[int, str], None]) -> np.ndarray:
        rows, failures = np.arange(len(self._lines.analytic)), 0
        blocks: list[np.ndarray] = []
        size = _FIRST_BLOCK
        while len(rows):
            hurry = failures >= _FAILURES_BEFORE_HURRY
            found = self._judge(self._lines, rows[:size], hurry=hurry)
            rows, size = rows[size:], min(2 * size, _LARGEST_BLOCK)
            advance(len(found), self._leaf.path)
            failed = found["verdict"] == Verdict.FAILED
            if self._options.exit_on_first_error and failed.any():
                return np.concatenate([*blocks, found[: failed.argmax() + 1]])
            blocks.append(found)
            failures += int(failed.sum())
        return np.concatenate(blocks)

    def _locator(self, found: np.ndarray, failed: np.ndarray) -> Callable[[int], tuple[int, ...]]:
        """A function from a row to the index in the leaf that it stands for."""
        lines = self._lines
        if isinstance(lines, Entries):
            return lambda row: self._unravel(lines.indices[row])
        excess = np.where(failed, abs(found["analytic"] - found["numeric"]), -1)
        culprit = self._bisect(lines.vectors[excess.argmax()], excess.max()) if failed.any() else ()
        return lambda row: culprit if failed[row] else ()

    def _bisect(self, vector: np.ndarray, excess: float) -> tuple[int, ...]:
        """Follows a failed direction into the half that disagrees more, down to one entry."""
        gradient = self._objective.gradient[self._slot].ravel()
        start, stop, both = 0, self._size, np.arange(2)
        if not np.isfinite(gradient).all():
            return self._unravel(np.isfinite(gradient).argmin())
        # The least step at which the excess slope stands out from round-off.
        least = np.fmin(10 * self._judge.noise / excess, 10 * self._options.epsilon)
        while stop - start > 1:
            middle = (start + stop) // 2
            vectors = np.zeros((2, self._size))
            vectors[0, start:middle] = vector[start:middle]
            vectors[1, middle:stop] = vector[middle:stop]
            halves = Directions(self._objective, self._slot, vectors)
            step = np.full(2, max(self._options.epsilon / math.sqrt(stop - middle), least))
            ahead, behind = halves.values(self._objective.point, both, np.stack([step, -step], 1)).T
            first, second = abs((ahead - behind) / (2 * step) - halves.analytic)
            start, stop = (start, middle) if first >= second else (middle, stop)
        found = self._judge(Entries(self._objective, self._slot, np.array([start])), both[:1])
        return self._unravel(start) if found["verdict"][0] == Verdict.FAILED else ()

    def _unravel(self, flat: int | np.integer) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(flat, self._leaf.shape)))

    def _sum_up(self, found: np.ndarray, worst: Failure | None) -> LeafReport:
        lines = self._lines
        indices = lines.indices[: len(found)] if isinstance(lines, Entries) else None
        skipped = 0 if indices is None else self._size - len(found)
        stopped = len(found) < len(lines.analytic)
        counts = np.bincount(found["verdict"], minlength=len(Verdict)).tolist()
        return LeafReport(
            path=self._leaf.path,
            shape=self._leaf.shape,
            checked=len(found),
            failed=counts[Verdict.FAILED],
            kinks=counts[Verdict.KINK],
            unresolved=counts[Verdict.UNRESOLVED],
            skipped=skipped,
            skip_reason=("stopped early" if stopped else "not sampled") if skipped else None,
            worst_error=None if worst is None else worst.error,
            worst_index=None if worst is None else worst.index,
            pattern=patterns.describe(found, indices, self._leaf.shape, self._options),
            conclusive=self._conclusive(found),
        )

    def _conclusive(self, found: np.ndarray) -> bool:
        """Whether round-off is too small to hide a mistake in this leaf."""
        unresolved = found[found["verdict"] == Verdict.UNRESOLVED]
        if not len(unresolved):
            return True
        share = min(_HARMLESS * self._options.max_rel_error, 0.1)
        blur = np.median(unresolved["uncertainty"])
        if abs(found["analytic"]).max() > blur:
            distance = np.linalg.norm(unresolved["analytic"] - unresolved["numeric"])
            return bool(distance <= share * np.linalg.norm(found["analytic"]))
        # The whole leaf is lost in round-off, as a bias before batch norm is. That is fine if
        # the round-off is small beside the other leaves' gradients.
        largest = max(abs(gradient).max() for gradient in self._objective.gradient)
        return bool(blur <= min(_HARMLESS * share, 0.5) * largest)
