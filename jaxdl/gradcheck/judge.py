"""Decides, line by line, whether the analytic slope is right.

One central difference settles nearly every line. The rest get a second look, which tells a wrong
gradient from round-off, curvature and kinks.
"""

import dataclasses
import enum
import functools

import numpy as np

from jaxdl.gradcheck.lines import Lines
from jaxdl.gradcheck.neighbours import neighbour, slope_range_nearby
from jaxdl.gradcheck.noise import least_noise, measure_noise, noise_along
from jaxdl.gradcheck.objective import Objective
from jaxdl.gradcheck.options import Options
from jaxdl.gradcheck.slopes import Ladder

# If round-off could be this many times the tolerance, agreement (such as 0 == 0) proves nothing.
_BLIND = 100
# A second derivative above this suggests a kink.
_SHARP = 1e3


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
    looks_beside: bool = True

    @functools.cached_property
    def noise(self) -> float:
        return measure_noise(self.objective, np.random.default_rng(self.options.seed))

    @functools.cached_property
    def _beside(self) -> "Judge":
        """The judge of a point that is close by, but clear of this one's kinks."""
        distances = np.full(len(self.objective.point), min(300 * self.options.epsilon, 0.03))
        point = neighbour(self.objective, distances, np.random.default_rng(self.options.seed))
        return Judge(self.objective.at(point), self.options, looks_beside=False)

    def __call__(self, lines: Lines, rows: np.ndarray, *, hurry: bool = False) -> np.ndarray:
        """A `FINDING` for each row. In a `hurry`, glaring mistakes get no second look."""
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
        doubtful = finite & (~certain | sharp)
        if hurry:
            doubtful &= agreed | ~(abs(analytic - numeric) > 4 * (abs(bend) + self.noise / step))
        if doubtful.any():
            second = self._second_look(lines, rows[doubtful], step[doubtful], bend[doubtful])
            overrules = ~certain[doubtful] | (second["verdict"] == Verdict.KINK)
            found[doubtful] = np.where(overrules, second, found[doubtful])
        return found

    def _second_look(
        self, lines: Lines, rows: np.ndarray, step: np.ndarray, bend: np.ndarray
    ) -> np.ndarray:
        options, analytic = self.options, lines.analytic[rows]
        tolerance = options.tolerance(analytic)
        ladder = self._climb(lines, rows)
        left, central, right = slopes = ladder.left(), ladder.central(), ladder.right()
        defined = np.isfinite(ladder.ahead[:, 0] + ladder.behind[:, 0])
        agreed = options.agree(analytic, central.value) & (central.error <= _BLIND * tolerance)

        gap = abs(right.value - left.value)
        on_kink = defined & ~(gap <= left.error + right.error + tolerance)
        bent = abs(bend) > 8 * self.noise / step + tolerance
        # A kink beyond the step still blurs the slope, by cutting one side's ladder short.
        lopsided = np.fmax(left.error, right.error) > 8 * np.fmin(left.error, right.error)
        near_kink = (bent & ladder.kinked_within(step, bend)) | (lopsided & ~agreed)

        # fmin and fmax pass over a side that diverges, as it does across a jump.
        low = np.fmin.reduce([slope.value - slope.error for slope in slopes])
        high = np.fmax.reduce([slope.value + slope.error for slope in slopes])
        possible = defined & options.agree(analytic, np.clip(analytic, low, high))
        if (tangled := on_kink & ~possible).any():
            nearby = slope_range_nearby(
                self.objective, options, lines, rows[tangled], self.noise, gap[tangled]
            )
            slope = analytic[tangled]
            possible[tangled] = options.agree(slope, np.clip(slope, *nearby))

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
        found["numeric"] = np.where(on_kink | np.isnan(central.value), side, central.value)
        found["uncertainty"] = np.where(np.isnan(central.error), high - low, central.error)

        # A kink allows a range of slopes, which could hide a mistake, and one within the finest
        # step leaves no slope to measure. Such lines are checked again at a point close by.
        excused = possible & (on_kink | (near_kink & ~agreed))
        hemmed_in = defined & np.isnan(gap)
        if self.looks_beside and (unsure := excused | hemmed_in).any():
            found[unsure] = self._look_beside(lines, rows[unsure], found[unsure])
        return found

    def _look_beside(self, lines: Lines, rows: np.ndarray, found: np.ndarray) -> np.ndarray:
        beside = self._beside(lines.through(self._beside.objective), rows)
        found["verdict"][beside["verdict"] == Verdict.AGREED] = Verdict.KINK
        wrong = (beside["verdict"] == Verdict.FAILED) & np.isfinite(beside["numeric"])
        return np.where(wrong, beside, found)

    def _climb(self, lines: Lines, rows: np.ndarray) -> Ladder:
        objective = self.objective
        steps = lines.ladder(rows)
        values = lines.values(objective.point, rows, np.hstack([steps, -steps]))
        ahead, behind = np.hsplit(values - objective.value, 2)
        # Round-off grows with the value, and is all there is where the point's own value is 0.
        rise = np.nan_to_num(np.fmax(abs(ahead), abs(behind)), posinf=0)
        noise = np.full(len(rows), self.noise)
        if objective.coarsest != np.float64:
            noise = noise_along(objective, lines, rows, self.noise)
        return Ladder(steps, ahead, behind, noise[:, None] + 4 * least_noise(rise, objective.dtype))
