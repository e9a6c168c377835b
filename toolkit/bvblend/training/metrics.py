"""What a step writes to the logs."""

from typing import Any

import numpy as np

from bvblend.estimators import Estimate
from bvblend.estimators.base import Groups
from bvblend.records import Floats, Integers
from bvblend.rollouts import Rollouts, finite

_SIGNAL = 0.05  # a smaller advantage teaches next to nothing


def step_metrics(rollouts: Rollouts, estimate: Estimate) -> dict[str, Any]:
    groups, sizes = Groups.of(rollouts.rewards), np.abs(estimate.advantages)
    entropies = np.concatenate([completion.entropies for group in rollouts.completions for completion in group])
    parts = rollouts.scores.parts if len(rollouts.scores.parts) > 1 else {}
    return {
        "reward_mean": _known_mean(rollouts.rewards),
        **{f"reward_mean/{name}": _known_mean(rewards) for name, rewards in parts.items()},
        "missing_rewards": int((~groups.present).sum()),
        "zero_variance_share": float(np.mean(groups.lowest == groups.highest)),
        "signal_share": float(np.mean(sizes.max(1) >= _SIGNAL)),
        "weight_mean": float(estimate.weights.mean()),
        "advantage_abs_max": float(sizes.max()),
        "bounded_share": float(estimate.bounded.mean()),
        "entropy": finite(entropies.mean()),
        "completion_tokens": int(rollouts.lengths.sum()),
        "truncated_share": float(rollouts.truncated.mean()),
    }


def completion_records(step: int, rollouts: Rollouts, estimate: Estimate, clusters: Integers) -> list[dict[str, Any]]:
    size = estimate.advantages.shape[1]
    return [
        {
            "step": step,
            "group": index // size,
            "cluster": int(clusters[index // size]),
            **record,
            "advantage": advantage,
        }
        for index, (record, advantage) in enumerate(
            zip(rollouts.records(), estimate.advantages.ravel().tolist(), strict=True)
        )
    ]


def _known_mean(rewards: Floats) -> float | None:
    return None if np.isnan(rewards).all() else float(np.nanmean(rewards))
