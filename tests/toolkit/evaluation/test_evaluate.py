from itertools import combinations

import numpy as np
import pytest
from scipy.stats import binomtest

from bvblend import EvaluateConfig, ScoreConfig, evaluate, score, train
from bvblend.evaluation.accuracy import pass_at_k, wilson_interval
from tiny import hash_reward, read_rows, write_rows


@pytest.mark.parametrize(("samples", "right", "k"), [(6, 0, 2), (6, 2, 1), (6, 2, 3), (6, 2, 5), (8, 1, 8)])
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(samples, right, k):
    subsets = combinations([True] * right + [False] * (samples - right), k)
    assert pass_at_k(samples, right, k) == pytest.approx(np.mean([any(subset) for subset in subsets]))


@pytest.mark.parametrize(("right", "count"), [(0, 32), (7, 30), (500, 500)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx((expected.low, expected.high), abs=1e-6)


def test_each_data_set_and_the_whole_are_measured_and_the_completions_score_the_same(parts, tmp_path):
    def reward(completions):
        return [text[:1].isalpha() for text in completions]

    other = write_rows(tmp_path / "other.jsonl", [{"question": "one?", "answer": 1}, {"question": "two?", "answer": 2}])
    saved = tmp_path / "saved.jsonl"
    settings = {"samples": 4, "limit": 5, "max_new_tokens": 3, "reward": reward, "save_completions": saved}
    result = evaluate(EvaluateConfig(model=parts["model"], data=[parts["data"], other], **settings))

    right = np.array([row["reward"] for row in read_rows(saved)]).reshape(7, 4)
    assert 0 < right.mean() < 1
    assert [part.accuracy for part in result.datasets.values()] == [right[:5].mean(), right[5:].mean()]
    assert result.overall.pass_at[1] == pytest.approx(right.mean())
    assert result.overall.pass_at[4] == pytest.approx(right.max(1).mean())
    assert score(ScoreConfig(data=saved, reward=reward)) == right.ravel().tolist()


def test_a_run_is_evaluated_greedily_with_its_trained_weights_and_its_own_token_limit(config, parts, tmp_path):
    def completions(model, name, **settings):
        settings |= {"reward": hash_reward, "save_completions": tmp_path / name}
        evaluate(EvaluateConfig(model=model, data=parts["data"], **settings))
        return [row["completion"] for row in read_rows(tmp_path / name)]

    run = train(config()).run
    trained = completions(run, "a")
    assert max(map(len, trained)) <= 6
    assert trained == completions(run, "b", seed=1) != completions(parts["model"], "c", max_new_tokens=6)


def test_only_the_settings_that_come_from_the_run_are_named(config, parts, capsys):
    settings = {"model": train(config()).run, "data": parts["data"], "reward": hash_reward, "precision": "fp32"}
    evaluate(EvaluateConfig(**settings))
    assert "From the run: max_new_tokens 6." in capsys.readouterr().err
    evaluate(EvaluateConfig(**settings, max_new_tokens=4))
    assert "From the run" not in capsys.readouterr().err
