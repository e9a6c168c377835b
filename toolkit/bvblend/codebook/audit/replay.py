"""Saved rewards, replayed through BV-Blend with no training: what would the history have changed?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bvblend.estimators.bvblend import BVBlend
from bvblend.records import Floats, Integers

_COMPLETIONS_PER_STEP = 128  # as in training by default
_VISITS, _MOST_PASSES = 4096, 16


@dataclass(frozen=True)
class Replay:
    group_size: int
    prompts_per_step: int
    flat_share: float  # of the groups: their rewards are equal
    rescued_share: float  # of the groups: they are flat, and the history gives them a signal
    error: float  # the root mean square distance from the baseline to the prompt's true mean reward
    grpo_error: float
    gain: float  # the share of GRPO's squared error that is saved
    gain_interval: tuple[float, float]  # 95%

    @classmethod
    def of(cls, rewards: Sequence[Floats], clusters: Integers, group_size: int) -> "Replay":
        """Each prompt has two rewards or more, and at least a group of them. Some prompt's rewards differ.

        A pass takes each prompt once, from an empty history, so no prompt is predicted from its own rewards.
        """
        means, variances, counts = np.array([(x.mean(), x.var(ddof=1), len(x)) for x in rewards]).T
        generator, size = np.random.default_rng(0), max(1, _COMPLETIONS_PER_STEP // group_size)
        passes, visited = min(_MOST_PASSES, math.ceil(_VISITS / len(rewards))), min(_VISITS, len(rewards))
        chosen = generator.permutation(len(rewards))[:visited]
        errors, shares = np.zeros(len(rewards)), np.zeros(2)
        for _ in range(passes):
            estimator = BVBlend(int(clusters.max()) + 1)
            for batch in np.split(generator.permutation(chosen), range(size, visited, size)):
                groups = np.array([generator.permutation(rewards[row])[:group_size] for row in batch.tolist()])
                metrics = estimator.estimate(groups, clusters[batch]).metrics(groups)
                shares += len(batch) * np.array([metrics["zero_variance_share"], metrics["rescued_share"]])
                # The true mean is unknown, but the history's and the group's squared errors have unbiased estimates,
                # and the two errors are independent.
                past = estimator.summary(clusters[batch])
                of_history = (past["mean"] - means[batch]) ** 2 - variances[batch] / counts[batch]
                of_group = variances[batch] / group_size
                errors[batch] += past["weight"] ** 2 * of_history + (1 - past["weight"]) ** 2 * of_group
                estimator.update(groups, clusters[batch])

        ours, grpo = errors[chosen] / passes, variances[chosen] / group_size
        ratio = float(ours.mean() / (scale := grpo.mean() or variances.mean() / group_size))
        half = float(1.96 * (ours - ratio * grpo).std(ddof=1) / math.sqrt(visited) / scale)
        flat, rescued = (shares / (passes * visited)).tolist()
        roots = math.sqrt(max(0, ours.mean())), math.sqrt(scale)
        return cls(group_size, size, flat, rescued, *roots, 1 - ratio, (1 - ratio - half, 1 - ratio + half))
