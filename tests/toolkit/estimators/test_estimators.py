import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from bvblend import GRPO, BVBlend, UserError

VECTORS = json.loads(Path(__file__).with_name("method_vectors.json").read_text())
SEEDS = range(20)
PUBLISHED_HISTORY = {"ema_rate": 0.9, "confidence_temperature": 0.1}


def random_batch(generator, clusters=5):
    shape = generator.integers(1, 9), generator.integers(1, 9)
    binary = generator.random() < 0.5
    rewards = (generator.random(shape) < 0.2).astype(float) if binary else generator.normal(3, 10, shape)
    rewards[generator.random(shape) < 0.1] = np.nan
    return rewards, generator.integers(clusters, size=shape[0])


def with_history(generator, **settings):
    estimator = BVBlend(num_clusters=5, **settings)
    for _ in range(6):
        estimator.update(*random_batch(generator))
    return estimator


@pytest.mark.parametrize("sequence", VECTORS, ids=lambda sequence: sequence["name"])
def test_reproduces_the_method_vectors(sequence):
    settings = PUBLISHED_HISTORY | sequence["settings"]
    estimator = BVBlend(sequence["num_clusters"], **{name: float(x) for name, x in settings.items()})
    for step in sequence["steps"]:
        np.testing.assert_allclose(estimator.summary(step["clusters"])["weight"], step["weights"], rtol=1e-12)
        np.testing.assert_allclose(
            estimator.advantages(step["rewards"], step["clusters"]), step["advantages"], rtol=1e-9
        )
        estimator.update(step["rewards"], step["clusters"])
        state = estimator.state_dict()
        seen = {str(k): {name: state[name][k] for name in ("m1", "m2", "N")} for k in np.flatnonzero(state["N"])}
        assert seen == {k: pytest.approx(moments, rel=1e-12, abs=0) for k, moments in step["state_after"].items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_equals_grpo_on_unseen_clusters(seed):
    generator = np.random.default_rng(seed)
    estimator = BVBlend(num_clusters=10)
    estimator.update(*random_batch(generator))
    rewards, clusters = random_batch(generator)
    expected = GRPO(num_clusters=5).advantages(rewards, clusters)
    np.testing.assert_allclose(estimator.advantages(rewards, clusters + 5), expected, rtol=1e-6)


def test_grpo_divides_by_the_population_deviation():
    np.testing.assert_allclose(GRPO().advantages([[1, 0, 0, 0]], [0]), [[3**0.5, *[-(3**-0.5)] * 3]], rtol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_groups_and_rows_does_not_matter(seed):
    first, second = (with_history(np.random.default_rng(seed)) for _ in range(2))
    generator = np.random.default_rng(seed + 100)
    rewards, clusters = random_batch(generator)
    groups, rows = generator.permutation(rewards.shape[0]), generator.permutation(rewards.shape[1])
    shuffled = rewards[groups][:, rows], clusters[groups]
    np.testing.assert_allclose(
        second.advantages(*shuffled), first.advantages(rewards, clusters)[groups][:, rows], atol=1e-9
    )
    first.update(rewards, clusters)
    second.update(*shuffled)
    np.testing.assert_allclose(first.history, second.history, atol=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_advantages_change_no_state_and_no_input(seed):
    generator = np.random.default_rng(seed)
    estimator, (rewards, clusters) = with_history(generator), random_batch(generator)
    state, given = estimator.state_dict(), rewards.copy()
    estimator.advantages(rewards, clusters)
    assert estimator.state_dict() == state
    np.testing.assert_array_equal(rewards, given)


@pytest.mark.parametrize("usual", [0, 1])
@pytest.mark.parametrize("bound", [0.5, 5, 50])
def test_the_bound_holds_in_both_directions_and_keeps_ratios(usual, bound):
    bounded, free = (BVBlend(1, max_advantage=x, **PUBLISHED_HISTORY) for x in (bound, math.inf))
    for _ in range(40):
        bounded.update([[usual] * 8], [0])
        free.update([[usual] * 8], [0])
    surprise = [[1 - usual] + [usual] * 7]
    held, unheld = bounded.advantages(surprise, [0]), free.advantages(surprise, [0])
    assert np.abs(unheld).max() > 1e6
    np.testing.assert_allclose(held, unheld * bound / np.abs(unheld).max())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_bound_holds_on_random_histories(seed):
    generator = np.random.default_rng(seed)
    advantages = with_history(generator, max_advantage=1.2).advantages(*random_batch(generator))
    assert np.abs(advantages).max() <= 1.2 + 1e-12


@pytest.mark.parametrize("kind", [GRPO, BVBlend])
@pytest.mark.parametrize("size", [3, 7, 10])
def test_equal_rewards_leave_no_rounding_residue(kind, size):
    assert not kind(1).advantages([[0.35] * size, [0.1] * size], [0, 0]).any()


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: [[bool(x) for x in row] for row in rows],
        lambda rows: [[np.int8(x) for x in row] for row in rows],
        lambda rows: [[torch.tensor(x) for x in row] for row in rows],
        lambda rows: np.array(rows, dtype=bool),
        lambda rows: torch.tensor(rows, dtype=torch.bool),
        lambda rows: torch.tensor(rows, dtype=torch.float32, requires_grad=True),
    ],
)
def test_rewards_of_any_numeric_kind_give_the_same_result(convert):
    rewards = [[1, 0, 0, 0], [1, 1, 1, 1]]
    given, floats = BVBlend(2), BVBlend(2)
    given.update(convert(rewards), torch.tensor([0, 1]))
    floats.update(np.array(rewards, dtype=float), [0, 1])
    assert given.state_dict() == floats.state_dict()
    np.testing.assert_allclose(
        given.advantages(convert(rewards), [1, 0]), floats.advantages(rewards, [1, 0]), rtol=1e-6
    )


def test_the_state_survives_json():
    generator = np.random.default_rng(0)
    estimator, restored, batch = with_history(generator), BVBlend(5), random_batch(generator)
    restored.load_state_dict(json.loads(json.dumps(estimator.state_dict())))
    np.testing.assert_array_equal(restored.advantages(*batch), estimator.advantages(*batch))
    with pytest.raises(UserError, match="5 clusters"):
        BVBlend(4).load_state_dict(estimator.state_dict())


@pytest.mark.parametrize(
    ("rewards", "clusters", "message"),
    [
        ([1, 0], [0], "prompts, group"),
        ([[1, 0]], [0, 1], "prompts, group"),
        ([[1, 0], [1]], [0, 1], "one size"),
        ([[1, math.inf]], [0], "infinite"),
        ([[1, 0]], [-1], "from 0 to 1"),
        ([[1, 0]], [2], "from 0 to 1"),
        ([[1, 0]], [0.5], "whole"),
    ],
)
def test_bad_input_is_refused(rewards, clusters, message):
    with pytest.raises(UserError, match=message):
        BVBlend(2).advantages(rewards, clusters)
