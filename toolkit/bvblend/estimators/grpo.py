"""GRPO: rewards standardised inside their group."""

import numpy as np

from bvblend.estimators.base import Estimate, Estimator, Groups
from bvblend.records import Floats, Integers


class GRPO(Estimator):
    def estimate(self, rewards: Floats, clusters: Integers) -> Estimate:
        groups = Groups.of(rewards)
        scale = np.sqrt(groups.variance + self.settings.delta)
        advantages = np.where(groups.present, (rewards - groups.mean[:, None]) / scale[:, None], 0)
        return Estimate(advantages, weights=np.zeros(len(rewards)), bounded=np.zeros(len(rewards), dtype=bool))
