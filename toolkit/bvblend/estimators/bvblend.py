"""BV-Blend (Chang, Wu and Chang, arXiv 2606.28707): a group's statistics, blended with its cluster's history.

We depart from the published form in four ways, which docs/method.md explains: the history is longer, advantages are
bounded, the weight is relative to the rewards' span, and a reward may be missing.
"""

from typing import Any

import numpy as np

from bvblend.config import BVBlendSettings
from bvblend.errors import UserError
from bvblend.estimators.base import Estimate, Estimator, Groups
from bvblend.records import Floats, Integers


class BVBlend(Estimator):
    smallest_group = 1
    settings_class = BVBlendSettings

    def __init__(self, num_clusters: int, **settings: Any) -> None:
        super().__init__(num_clusters, **settings)
        self.history = np.zeros((3, num_clusters))  # m1, m2 and N; N is 0 until a cluster is seen
        self.extremes: list[float] = []  # the smallest and the largest reward so far

    @property
    def span(self) -> float:
        measured = self.extremes[1] - self.extremes[0] if self.extremes else 0.0
        return self.settings.reward_range or measured or 1.0

    def summary(self, clusters: Integers) -> dict[str, Floats]:
        m1, m2, count = self.history[:, clusters]
        seen, variance = count > 0, np.maximum(m2 - m1**2, 0)
        standard_error = np.sqrt(variance / np.where(seen, count + self.settings.count_offset, 1))
        confidence = np.exp(-standard_error / (self.settings.confidence_temperature * self.span))
        weight = np.where(seen, confidence if self.settings.fixed_weight is None else self.settings.fixed_weight, 0)
        return {"mean": m1, "variance": variance, "count": count, "weight": weight}

    def estimate(self, rewards: Floats, clusters: Integers) -> Estimate:
        settings, groups = self.settings, Groups.of(rewards)
        group_variance = np.where(groups.count < 2, 0, groups.variance + settings.delta)
        mean, variance, _, weight = self.summary(clusters).values()

        baseline = weight * mean + (1 - weight) * groups.mean
        scale = np.sqrt(weight * variance + (1 - weight) * group_variance) + settings.delta
        # Ours: a floor on the scale bounds the whole group, and keeps the signs and ratios inside it.
        floor = np.maximum(groups.highest - baseline, baseline - groups.lowest) / settings.max_advantage
        advantages = (rewards - baseline[:, None]) / np.fmax(scale, floor)[:, None]
        metrics = {"weight_mean": float(weight.mean()), "bounded_share": float((floor > scale).mean())}
        return Estimate(advantages, metrics)

    def update(self, rewards: Any, clusters: Any) -> None:
        rewards, clusters = self._checked(rewards, clusters)
        settings, present = self.settings, ~np.isnan(rewards)
        if not present.any():
            return
        extremes = [*self.extremes, float(np.nanmin(rewards)), float(np.nanmax(rewards))]
        self.extremes = [min(extremes), max(extremes)]

        known = np.where(present, rewards, 0)
        sums = np.stack([np.bincount(clusters, x.sum(1), self.num_clusters) for x in (known, known**2, present)])
        visited = sums[2] > 0
        count = sums[2, visited]
        x1, x2 = sums[:2, visited] / count

        before = self.history[:, visited]
        moved = (1 - settings.ema_rate) * before + settings.ema_rate * np.stack([x1, x2, count])
        first = np.stack([x1, x1**2 + settings.prior_variance * self.span**2, np.full_like(x1, settings.prior_count)])
        self.history[:, visited] = np.where(before[2] > 0, moved, first)

    def state_dict(self) -> dict[str, Any]:
        m1, m2, count = self.history.tolist()
        return {"m1": m1, "m2": m2, "N": count, "reward_extremes": list(self.extremes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["N"]) != self.num_clusters:
            raise UserError(f"The state has {len(state['N'])} clusters, and this estimator has {self.num_clusters}.")
        self.history = np.array([state["m1"], state["m2"], state["N"]], dtype=np.float64)
        self.extremes = list(state["reward_extremes"])
