"""Decides, line by line, whether the analytic slope is right.

One central difference settles nearly every line. The rest get a second look, which tells a wrong
gradient from round-off, curvature and kinks.
"""

import dataclasses
import enum
import functools

import numpy as np

from jaxdl.gradcheck.lines import Lines
from jaxdl.gradcheck.neighbours import slope_range_nearby
from jaxdl.gradcheck.noise import least_noise, measure_noise
from jaxdl.gradcheck.objective import Objective
from jaxdl.gradcheck.options import Options
from jaxdl.gradcheck.slopes import Ladder

# Agreement is luck, as in 0 == 0, if round-off could be this many times the tolerance.
_BLIND = 100
# A second derivative above this suggests a kink.
_SHARP = 1e3
# Once this many lines of a block have failed a second look, the plain rule judges the rest.
_ENOUGH_FAILURES = 128


class Verdict(enum.IntEnum):
    AGREED = 0
    KINK = 1
    UNRESOLVED = 2
    FAILED = 3


# One record per line. `uncertainty` bounds the error of `numeric` where a second look measured it.
FINDING = np.dtype(
    [("verdict", np.int8), ("analytic", float), ("numeric", float), ("uncertainty", float)]
)


@dataclasses.dataclass
class Judge:
    objective: Objective
    options: Options

    @functools.cached_property
    def noise(self) -> float:
        return measure_noise(self.objective, np.random.default_rng(self.options.seed))

    def __call__(self, lines: Lines, rows: np.ndarray) -> np.ndarray:
        """A `FINDING` for each row."""
        objective, options = self.objective, self.options
        step = lines.step(rows, options.epsilon)
        ahead, behind = lines.values(objective.point, rows, np.stack([step, -step], 1)).T
        found = np.zeros(len(rows), FINDING)
        found["analytic"] = analytic = lines.analytic[rows]
        found["numeric"] = numeric = (ahead - behind) / (2 * step)
        finite = np.isfinite(analytic) & np.isfinite(objective.value)
        agreed = options.agree(analytic, numeric) & finite
        found["verdict"] = np.where(agreed, Verdict.AGREED, Verdict.FAILED)
        if not options.refine:
            return found

        noise = self.noise if objective.drops else least_noise(objective.value, objective.dtype)
        certain = agreed & (noise / step <= _BLIND * options.tolerance(analytic))
        bend = (ahead + behind - 2 * objective.value) / step
        sharp = abs(bend) > np.maximum(_SHARP * step, abs(numeric) / 100)
        doubtful = np.flatnonzero(finite & (~certain | sharp))
        failures = 0
        for first in range(0, len(doubtful), _ENOUGH_FAILURES):
            some = doubtful[first : first + _ENOUGH_FAILURES]
            second = self._second_look(lines, rows[some], step[some], bend[some])
            news = ~certain[some] | (second["verdict"] == Verdict.KINK)
            found[some[news]] = second[news]
            failures += np.count_nonzero(found["verdict"][some] == Verdict.FAILED)
            if failures >= _ENOUGH_FAILURES:
                break
        return found

    def _second_look(
        self, lines: Lines, rows: np.ndarray, step: np.ndarray, bend: np.ndarray
    ) -> np.ndarray:
        analytic = lines.analytic[rows]
        tolerance = self.options.tolerance(analytic)
        ladder = self._climb(lines, rows)
        left, central, right = slopes = ladder.left(), ladder.central(), ladder.right()
        # fmin and fmax pass over a side that diverges, as it does across a jump.
        low = np.fmin.reduce([slope.value - slope.error for slope in slopes])
        high = np.fmax.reduce([slope.value + slope.error for slope in slopes])
        defined = np.isfinite(ladder.ahead[:, 0] + ladder.behind[:, 0])
        gap = abs(right.value - left.value)
        on_kink = defined & ~(gap <= left.error + right.error + tolerance)
        near_kink = (abs(bend) > 8 * self.noise / step + tolerance) & ladder.kinked_within(
            step, bend
        )

        def allows(low: np.ndarray, high: np.ndarray, slope: np.ndarray) -> np.ndarray:
            return self.options.agree(slope, np.clip(slope, low, high))

        possible = defined & allows(low, high, analytic)
        if (tangled := on_kink & ~possible).any():
            nearby = slope_range_nearby(
                self.objective, self.options, lines, rows[tangled], self.noise, gap[tangled]
            )
            possible[tangled] = allows(*nearby, analytic[tangled])
        agreed = self.options.agree(analytic, central.value) & (central.error <= _BLIND * tolerance)

        found = np.zeros(len(rows), FINDING)
        found["verdict"] = np.select(
            [~possible, on_kink | near_kink, agreed],
            [Verdict.FAILED, Verdict.KINK, Verdict.AGREED],
            Verdict.UNRESOLVED,
        )
        # At a kink, the slope to quote is that of the side nearer to the analytic one.
        sides = np.fmin(left.value, right.value), np.fmax(left.value, right.value)
        side = np.where(abs(analytic - sides[0]) < abs(analytic - sides[1]), *sides)
        found["analytic"] = analytic
        found["numeric"] = np.where(on_kink, side, central.value)
        found["uncertainty"] = central.error
        return found

    def _climb(self, lines: Lines, rows: np.ndarray) -> Ladder:
        objective = self.objective
        steps = lines.ladder(rows)
        values = lines.values(objective.point, rows, np.hstack([steps, -steps]))
        ahead, behind = np.hsplit(values - objective.value, 2)
        # Round-off grows with the value, and is all there is where the point's own value is 0.
        rise = np.nan_to_num(np.fmax(abs(ahead), abs(behind)), posinf=0)
        return Ladder(steps, ahead, behind, self.noise + 8 * least_noise(rise, objective.dtype))
