"""From the prompts' rewards under several clusterings to the flags to train with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bvblend.codebook.audit.prediction import FEWEST_PROMPTS, Prediction
from bvblend.codebook.audit.replay import Replay
from bvblend.records import Floats, Integers

_GROUP_SIZES = (2, 4, 8)
_USEFUL_GAIN = 0.1
_WORTH_REBUILDING = 0.02  # in the share explained, or in the replay's gain
_GRPO = "use GRPO: --estimator grpo"


@dataclass(frozen=True)
class Clustering:
    build_flags: str  # what `build-codebook` needs to make it; nothing for the codebook as it is
    clusters: int
    prediction: Prediction
    replays: list[Replay]

    @classmethod
    def of(cls, build_flags: str, rewards: Sequence[Floats], clusters: Integers, sampled: bool) -> "Clustering":
        """Both have an item for each distinct prompt. `sampled`: the rewards are those of a model's completions."""
        replays = []
        for size in _GROUP_SIZES if sampled else ():
            rows = [row for row, x in enumerate(rewards) if len(x) >= size]
            if len(rows) >= max(FEWEST_PROMPTS, len(rewards) / 2) and any(np.ptp(rewards[row]) for row in rows):
                replays.append(Replay.of([rewards[row] for row in rows], clusters[rows], size))
        prediction = Prediction.of(np.array([x.mean() for x in rewards]), clusters)
        return cls(build_flags, len(np.unique(clusters)), prediction, replays)

    @property
    def merit(self) -> float:
        """The replay knows, as the share explained does not, that many clusters are each visited seldom."""
        share = self.prediction.explained or 0.0
        return max((x.gain for x in self.replays), default=share) - _WORTH_REBUILDING * bool(self.build_flags)


def decide(clusterings: Sequence[Clustering], codebook: str) -> tuple[Clustering, str]:
    """The best clustering, and what to do. The first is the codebook's own."""
    best = max(clusterings, key=lambda x: x.merit)

    def train_with(*flags: str) -> str:
        if best.build_flags:
            return " ".join([f"build a codebook with {best.build_flags}, and train with --codebook NEW", *flags])
        return " ".join([f"train with --codebook {codebook}", *flags])

    if not best.replays:
        outcomes = {True: train_with(), False: _GRPO, None: "too few to tell; get rewards for more prompts"}
        return best, (
            "There is nothing to replay. That takes several completions of each prompt whose rewards differ, as from "
            f"`evaluate --samples 8 --temperature 1 --save-completions`.\nDecision: {outcomes[best.prediction.useful]}"
        )
    if useful := [x for x in best.replays if x.gain >= _USEFUL_GAIN and x.gain_interval[0] > 0]:
        replay = max(useful, key=lambda x: x.group_size)
        flags = f"--group-size {replay.group_size}", f"--prompts-per-step {replay.prompts_per_step}"
        return best, (
            f"With groups of {replay.group_size}, the history saves {replay.gain:.0%} of the squared error of GRPO's "
            f"baseline. Only `compare` can show that it also learns faster.\nDecision: {train_with(*flags)}"
        )
    if any(x.gain_interval[1] >= _USEFUL_GAIN for x in best.replays):
        return best, "Decision: too few to tell; sample completions of more prompts"
    return best, f"At no group size does the history save a tenth of the baseline's squared error.\nDecision: {_GRPO}"
