"""The audit's intervals, its replay, and the decision that they lead to."""

import shlex

import numpy as np
import pytest

from bvblend import InspectConfig, TrainConfig, UserError, inspect_clusters
from bvblend.codebook.audit.prediction import Prediction
from bvblend.codebook.audit.replay import Replay
from bvblend.codebook.encoder import Encoder
from bvblend.estimators.bvblend import BVBlend
from tiny import planted

FAMILIES = np.arange(600) % 4
PROMPTS = [f"prompt {number}" for number in range(600)]


@pytest.mark.parametrize(("count", "share"), [(24, 0.2), (96, 0.1), (600, 0.4)])
def test_the_interval_holds_the_true_share_about_19_times_in_20(count, share):
    generator, clusters = np.random.default_rng(0), FAMILIES[:count]
    means = (2.0 * (clusters % 2) - 1) * np.sqrt(share)
    trials = means + np.sqrt(1 - share) * generator.normal(size=(150, count))
    predictions = [Prediction.of(rewards, clusters) for rewards in trials]
    assert np.mean([x.interval[0] <= share <= x.interval[1] for x in predictions]) == pytest.approx(0.95, abs=0.04)
    assert np.mean([x.useful is False for x in predictions]) < 0.02


def test_the_replays_errors_are_those_from_the_true_rates():
    generator = np.random.default_rng(0)
    clusters = np.arange(4000) % 4
    rates = np.array([0.1, 0.3, 0.6, 0.85])[clusters] + generator.uniform(-0.1, 0.1, 4000)
    rewards = (generator.random((4000, 4)) < rates[:, None]).astype(float)
    replay = Replay.of(list(rewards), clusters, 2)

    estimator, ours, grpo = BVBlend(4), [], []
    for rows in np.array_split(generator.permutation(4000), 4000 // 64):
        groups = (generator.random((len(rows), 2)) < rates[rows, None]).astype(float)
        past = estimator.summary(clusters[rows])
        ours += [*(past["weight"] * past["mean"] + (1 - past["weight"]) * groups.mean(1) - rates[rows])]
        grpo += [*(groups.mean(1) - rates[rows])]
        estimator.update(groups, clusters[rows])
    assert replay.error == pytest.approx(np.sqrt(np.mean(np.square(ours))), abs=0.015)
    assert replay.grpo_error == pytest.approx(np.sqrt(np.mean(np.square(grpo))), abs=0.015)
    assert replay.flat_share == pytest.approx(np.mean(rates**2 + (1 - rates) ** 2), abs=0.02)
    assert 0.9 * replay.flat_share < replay.rescued_share <= replay.flat_share


@pytest.fixture
def audit(tmp_path):
    """Audits the saved completions of prompts with these rates. The codebook finds the families."""
    planted(10.0 * FAMILIES[:, None], clusters=4).save(tmp_path / "my codebook")

    def of(rates, **settings):
        generator = np.random.default_rng(0)
        rows = [
            {"prompt": PROMPTS[row], "reward": float(x < rate), "topic": row // 4 % 2, "completion": "", "truncated": 0}
            for row, rate in enumerate(rates)
            for x in generator.random(4)
        ]
        return inspect_clusters(InspectConfig(codebook=tmp_path / "my codebook", **settings), rows)

    return of


def test_clusters_that_know_the_rate_end_in_flags_that_train_takes(audit, tmp_path):
    words = shlex.split(audit(0.1 + 0.25 * FAMILIES).decision.partition("Decision: train with")[2])
    given = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    config = TrainConfig(model="m", out="o", **given)
    assert (config.codebook, config.group_size) == (str(tmp_path / "my codebook"), 4)


def test_prompts_that_are_solved_or_not_whatever_their_cluster_end_in_grpo(audit):
    rates = np.random.default_rng(1).choice([0.01, 0.99], 600)
    assert audit(rates).decision.endswith("use GRPO: --estimator grpo")
    assert "too few to tell" in audit(rates[:12]).decision


def test_a_column_that_predicts_better_than_the_codebook_is_advised(audit, monkeypatch):
    monkeypatch.setattr(Encoder, "embed", lambda *_: (10.0 * FAMILIES[:, None], 0))
    found = audit(np.where(np.arange(600) // 4 % 2, 0.05, 0.95), try_columns="topic", try_clusters="1,2")
    assert [x.clusters for x in found.clusterings] == [4, 2, 1, 2]
    assert "build a codebook with --cluster-column topic" in found.decision
    with pytest.raises(UserError, match="holds the rewards"):
        audit([0.5] * 30, try_columns="Reward")
