"""The methods that BV-Blend is compared with. docs/method.md has their formulas."""

from collections.abc import Sequence

import numpy as np

from bvblend.estimators.base import Estimate, Estimator, Groups
from bvblend.estimators.grpo import GRPO
from bvblend.records import Floats, Integers


class DrGRPO(Estimator):
    normalisation = "limit"

    def estimate(self, rewards: Floats, clusters: Integers) -> Estimate:
        return Estimate(rewards - Groups.of(rewards).mean[:, None])


class RLOO(Estimator):
    def estimate(self, rewards: Floats, clusters: Integers) -> Estimate:
        groups = Groups.of(rewards)
        factor = groups.count / np.maximum(groups.count - 1, 1)
        return Estimate((rewards - groups.mean[:, None]) * factor[:, None])


class DAPO(GRPO):
    normalisation = "token"
    upper_eps = 0.28

    def keeps(self, rewards: Floats) -> np.ndarray:
        groups = Groups.of(rewards)
        return groups.lowest < groups.highest


class KRPO(Estimator):
    """A Kalman filter over a group's rewards in their order. As in its authors' code, each group starts it anew."""

    smallest_group = 1

    def estimate(self, rewards: Floats, clusters: Integers) -> Estimate:
        mean, variance, advantages = np.zeros(len(rewards)), np.ones(len(rewards)), np.zeros_like(rewards)
        for column, values in enumerate(rewards.T):
            known = ~np.isnan(values)
            predicted = variance[known] + 1e-5
            gain = predicted / (predicted + 1e-2)
            mean[known] += gain * (values[known] - mean[known])
            variance[known] = predicted * (1 - gain)
            advantages[known, column] = (values - mean)[known] / (np.sqrt(variance[known]) + 1e-8)
        return Estimate(advantages)


class RLZVP(GRPO):
    """In a group of equal rewards, each token's advantage comes from its entropy. A reward above 0 is right."""

    def per_token(self, advantages: Floats, rewards: Floats, entropies: Sequence[Floats]) -> list[Floats]:
        lowest, highest = np.fmin.reduce(rewards), np.fmax.reduce(rewards)
        if lowest != highest:
            return super().per_token(advantages, rewards, entropies)
        return [0.1 * (entropy if highest > 0 else entropy - entropy.max()) for entropy in entropies]
