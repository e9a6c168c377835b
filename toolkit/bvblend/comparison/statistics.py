"""Summaries of a learning curve, and whether two estimators differ over paired seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import sem, t

from bvblend.records import Floats

_TO_TARGET = {
    "completions": ("completions", ",.0f"),
    "tokens": ("sampled tokens", ",.0f"),
    "seconds_to_target": ("seconds", ",.1f"),
}
_LESS_IS_BETTER = {*_TO_TARGET, "seconds"}
MEASURES = ("final", "area", *_TO_TARGET, "seconds")
_POWER, _MOST_SEEDS = 0.8, 1000


@dataclass(frozen=True)
class LearningCurve:
    """One run's held-out accuracy at each evaluation, and what its steps had cost until then."""

    completions: list[int]
    accuracies: list[float]
    tokens: list[int]
    elapsed: list[float]
    seconds: float  # of all its steps

    def measures(self, target: float) -> dict[str, float]:
        """A run that never reaches the target is charged all that it spent."""
        area = float(np.trapezoid(self.accuracies, self.completions) / self.completions[-1])
        needed = self.completions_to(target)
        spent = self.completions[-1] if needed is None else needed
        return {
            "final": self.accuracies[-1],
            "area": area,
            "completions": spent,
            "tokens": float(np.interp(spent, self.completions, self.tokens)),
            "seconds_to_target": float(np.interp(spent, self.completions, self.elapsed)),
            "seconds": self.seconds,
        }

    def completions_to(self, target: float) -> float | None:
        """Where the curve, drawn straight between evaluations, first reaches the target."""
        at = next((at for at, accuracy in enumerate(self.accuracies) if accuracy >= target - 1e-12), None)
        if not at:
            return at
        return float(np.interp(target, self.accuracies[at - 1 : at + 1], self.completions[at - 1 : at + 1]))


@dataclass(frozen=True)
class Measure:
    mean: float
    difference: float  # from the baseline
    interval: tuple[float, float] | None  # of the difference, 95%; one seed gives none
    verdict: str
    seeds_needed: int | None = None  # if the difference is unclear, and a practical number of seeds would show it

    @classmethod
    def of(cls, name: str, values: Floats, baseline: Floats) -> "Measure":
        """Student's interval for the differences between runs of the same seed."""
        differences, interval, verdict, needed = values - baseline, None, "no clear difference", None
        mean = float(differences.mean())
        if len(values) > 1:
            half = float(t.interval(0.95, len(values) - 1)[1] * sem(differences))
            interval = mean - half, mean + half
            # Two seeds that differ alike by chance, as accuracies on few problems do, would give no width at all.
            if abs(mean) > half and (len(values) > 2 or half > 1e-9):
                verdict = "better" if (mean < 0) == (name in _LESS_IS_BETTER) else "worse"
            else:
                needed = _seeds_needed(differences)
        return cls(float(values.mean()), mean, interval, verdict, needed)


def _seeds_needed(differences: Floats) -> int | None:
    """The fewest seeds that give a clear verdict four times in five, if this mean and spread are the true ones."""
    seeds = np.arange(len(differences) + 1, _MOST_SEEDS + 1)
    smallest_clear = (t.ppf(0.975, seeds - 1) + t.ppf(_POWER, seeds - 1)) * differences.std(ddof=1) / np.sqrt(seeds)
    return next(map(int, seeds[smallest_clear < abs(differences.mean())]), None)


@dataclass(frozen=True)
class Outcome:
    measures: dict[str, Measure]
    reached: int  # seeds that reached the baseline's final accuracy; the others count as their whole budget
    runs: list[LearningCurve]
    gain: Measure  # the final accuracy against that at the start


@dataclass(frozen=True)
class Comparison:
    baseline: str
    target: float  # the baseline's mean final accuracy
    seeds: int
    estimators: dict[str, Outcome]
    measured: str = "accuracy"  # or "reward", which then stands wherever accuracy does

    @classmethod
    def of(cls, runs: dict[str, list[LearningCurve]], measured: str = "accuracy") -> "Comparison":
        baseline = next((name for name in runs if name.partition(":")[0] == "grpo"), next(iter(runs)))
        target = float(np.mean([run.accuracies[-1] for run in runs[baseline]]))

        def values(seeds: Sequence[LearningCurve], measure: str) -> Floats:
            return np.array([run.measures(target)[measure] for run in seeds], dtype=np.float64)

        outcomes = {
            name: Outcome(
                {x: Measure.of(x, values(seeds, x), values(runs[baseline], x)) for x in MEASURES},
                sum(run.completions_to(target) is not None for run in seeds),
                seeds,
                Measure.of("final", values(seeds, "final"), np.array([run.accuracies[0] for run in seeds])),
            )
            for name, seeds in runs.items()
        }
        return cls(baseline, target, len(runs[baseline]), outcomes, measured)

    def table(self) -> list[list[str]]:
        """A header, and a row for each measure of each estimator."""
        shown = {"final": (f"final {self.measured}", ".3f"), "area": ("area under the curve", ".3f")}
        shown |= {key: (f"{cost} to reach {self.target:.3f}", form) for key, (cost, form) in _TO_TARGET.items()}
        shown |= {"seconds": ("seconds in all", ",.1f")}
        rows = [["measure", "estimator", "mean", f"less {self.baseline}", "95% interval", ""]]
        for key, (title, form) in shown.items():
            for number, (name, outcome) in enumerate(self.estimators.items()):
                measure, missed = outcome.measures[key], self.seeds - outcome.reached
                note = f" or more ({missed} of {self.seeds} never did)" if key in _TO_TARGET and missed else ""
                interval = " to ".join(f"{x:+{form}}" for x in measure.interval or ())
                more = f"; about {measure.seeds_needed} seeds would tell" if measure.seeds_needed else ""
                against = [f"{measure.difference:+{form}}", interval, measure.verdict + more]
                cells = ["", "", ""] if name == self.baseline else against
                rows.append(["" if number else title, name, f"{measure.mean:{form}}{note}", *cells])
        return rows

    def warnings(self) -> list[str]:
        """What makes the table say little."""
        found = ["One seed gives no interval. Take five or more."] if self.seeds == 1 else []
        for name, outcome in self.estimators.items():
            gain = outcome.gain
            if gain.difference <= 0 or (gain.interval and gain.verdict != "better"):
                what = "learned nothing" if gain.difference <= 0 else "did not clearly learn"
                change = f"its {self.measured} went from {gain.mean - gain.difference:.3f} to {gain.mean:.3f}"
                sequel = " The cost of reaching that says little." if name == self.baseline else ""
                found.append(f"{name} {what}: {change}.{sequel}")
        return found
