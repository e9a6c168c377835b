"""One step of training, as in the paper's figure: sample, score, blend, update the policy, update the history."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from time import perf_counter
from typing import Any

import numpy as np

from bvblend.config import TrainConfig
from bvblend.estimators import Estimator
from bvblend.records import Integers, Problem
from bvblend.rollouts import Sampler
from bvblend.training.learner import Learner
from bvblend.training.metrics import completion_records, step_metrics


@dataclass(frozen=True)
class Trainer:
    """The order of the data and every random number follow from the seed and the step, so neither has a state."""

    config: TrainConfig
    problems: Sequence[Problem]
    clusters: Integers  # [problems], assigned before the loop
    sampler: Sampler
    estimator: Estimator
    learner: Learner

    def step(self, step: int, before_change: Callable[[], None]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Take a step, counted from 1. Returns its metrics and completions. No state changes until `before_change`."""
        config, start = self.config, perf_counter()
        chosen = self.batch(step)
        problems, clusters = [self.problems[index] for index in chosen], self.clusters[chosen]  # [prompts]

        rollouts = self.sampler.roll_out(problems, config.group_size, config.temperature, [config.seed, step], step)
        sampled = perf_counter()
        estimate = self.estimator.estimate(rollouts.rewards, clusters)  # from the history before this step
        update = self.learner.update(rollouts, estimate.advantages, step, before_change)
        self.estimator.update(rollouts.rewards, clusters)

        times = {"seconds": perf_counter() - start, "sampling_seconds": sampled - start}
        metrics = {"step": step, **times, **step_metrics(rollouts, estimate), **update}
        return metrics, completion_records(step, rollouts, estimate, clusters)

    def batch(self, step: int) -> list[int]:
        """The problems of a step. A pass through the data may end inside it."""
        size, count = self.config.prompts_per_step, len(self.problems)
        places = (divmod(position, count) for position in range((step - 1) * size, step * size))
        return [int(_order(self.config.seed, lap, count)[at]) if self.config.shuffle else at for lap, at in places]


@lru_cache(maxsize=2)
def _order(seed: int, lap: int, count: int) -> Integers:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[lap])).permutation(count)
