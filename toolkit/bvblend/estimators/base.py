"""What every estimator offers, and the statistics of a group."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from bvblend.config import EstimatorSettings
from bvblend.errors import UserError
from bvblend.records import Floats, Integers


@dataclass(frozen=True)
class Estimate:
    advantages: Floats  # [prompts, group]
    weights: Floats  # [prompts], the weight of the cluster's history
    bounded: np.ndarray  # [prompts], whether `max_advantage` scaled the group down


@dataclass(frozen=True)
class Groups:
    """The statistics of each group, with missing rewards left out."""

    present: np.ndarray  # [prompts, group]
    count: Integers  # [prompts], as are the rest
    lowest: Floats
    highest: Floats
    mean: Floats
    variance: Floats

    @classmethod
    def of(cls, rewards: Floats) -> "Groups":
        columns = np.ascontiguousarray(rewards.T)  # NumPy reduces several times faster across long rows
        present = ~np.isnan(columns)
        count = present.sum(0)
        divisor = np.maximum(count, 1)
        lowest, highest = np.fmin.reduce(columns), np.fmax.reduce(columns)
        # The mean of equal rewards is that reward exactly: a rounding residue over a tiny scale would be a gradient.
        mean = np.where(lowest == highest, lowest, np.where(present, columns, 0).sum(0) / divisor)
        variance = np.square(np.where(present, columns - mean, 0)).sum(0) / divisor
        return cls(present.T, count, lowest, highest, mean, variance)


class Estimator(ABC):
    """Turns rewards into advantages. Inputs may be lists, NumPy arrays or tensors; a missing reward is NaN."""

    def __init__(self, num_clusters: int = 1, **settings: Any) -> None:
        if num_clusters < 1:
            raise UserError(f"num_clusters must be at least 1, not {num_clusters}.")
        self.num_clusters = num_clusters
        self.settings = EstimatorSettings(**settings)

    @abstractmethod
    def estimate(self, rewards: Floats, clusters: Integers) -> Estimate:
        """The advantages of checked arrays, with what the log shows of them. Changes nothing."""

    def advantages(self, rewards: Any, clusters: Any) -> Any:
        """`[prompts, group]` advantages in float64, or for a tensor of rewards, a tensor on its device."""
        advantages = self.estimate(*self._checked(rewards, clusters)).advantages
        if hasattr(rewards, "new_tensor"):
            return (rewards if rewards.is_floating_point() else rewards.float()).new_tensor(advantages)
        return advantages

    def update(self, rewards: Any, clusters: Any) -> None:  # noqa: B027
        """Take a batch into the history, if there is one. Call it after the policy update."""

    def state_dict(self) -> dict[str, Any]:
        """The history, as plain lists and numbers that JSON holds exactly."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take up a history that `state_dict` gave."""

    def _checked(self, rewards: Any, clusters: Any) -> tuple[Floats, Integers]:
        try:
            rewards, clusters = _array(rewards), _array(clusters)
        except (TypeError, ValueError) as error:
            raise UserError(f"Rewards and clusters must be numbers, in groups of one size: {error}") from error
        if rewards.ndim != 2 or not rewards.shape[1] or clusters.shape != rewards.shape[:1]:
            raise UserError(
                f"Rewards must be [prompts, group] and clusters [prompts], not {rewards.shape} and {clusters.shape}."
            )
        if np.isinf(rewards).any():
            raise UserError("A reward is infinite. Give a finite number, or NaN for a missing reward.")
        if not ((clusters >= 0) & (clusters < self.num_clusters) & (clusters == np.floor(clusters))).all():
            raise UserError(f"Clusters must be whole numbers from 0 to {self.num_clusters - 1}.")
        return rewards, clusters.astype(np.int64)


def _array(values: Any) -> Floats:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    return np.asarray(values, dtype=np.float64)
