import json

import numpy as np
import pytest
from scipy.stats import ttest_rel

from bvblend import Codebook, CompareConfig, UserError, compare, train
from bvblend.comparison.statistics import Comparison, LearningCurve, Measure
from tiny import read_rows, reward_of_first_prompts


def curve(accuracies, completions=(0, 100, 200)):
    return LearningCurve([*completions], accuracies, [3 * x for x in completions], [0, 0.5, 1], 1)


def test_a_curve_comes_to_its_end_its_area_and_its_first_crossing():
    run = LearningCurve([0, 100, 300], [0.0, 0.8, 0.4], tokens=[0, 800, 1000], elapsed=[0, 4, 5], seconds=5)
    costs = {"completions": 75, "tokens": 600, "seconds_to_target": 3, "seconds": 5}
    assert run.measures(0.6) == pytest.approx({"final": 0.4, "area": 160 / 300, **costs})
    assert run.measures(0.9)["tokens"] == 1000
    assert (run.completions_to(0), run.completions_to(0.9), run.measures(0.9)["completions"]) == (0, None, 300)


@pytest.mark.parametrize("seed", range(10))
def test_the_interval_and_the_verdict_are_those_of_the_paired_t_test(seed):
    baseline, noise = np.random.default_rng(seed).normal(size=(2, 6))
    values = 10 * baseline + noise + (seed - 5) / 2
    measure, test = Measure.of("final", values, 10 * baseline), ttest_rel(values, 10 * baseline)
    assert measure.interval == pytest.approx(tuple(test.confidence_interval()))
    assert measure.verdict == (
        "no clear difference" if test.pvalue > 0.05 else "better" if test.statistic > 0 else "worse"
    )


def test_fewer_completions_are_better_and_grpo_is_the_baseline_wherever_it_stands():
    curves = {"bvblend": [0, 0.5, 0.5], "grpo": [0, 0.25, 0.5]}
    runs = {name: [curve(x, [0, 100 + n, 200]) for n in range(3)] for name, x in curves.items()}
    verdicts = {name: x.verdict for name, x in Comparison.of(runs).estimators["bvblend"].measures.items()}
    assert verdicts == {
        "final": "no clear difference",
        "area": "better",
        "completions": "better",
        "tokens": "better",
        "seconds_to_target": "better",
        "seconds": "no clear difference",
    }


@pytest.mark.parametrize("difference", [0.4, 0.7, 1.0])
def test_the_seeds_said_to_be_needed_give_a_verdict_about_four_times_in_five(difference):
    needed = Measure.of("final", difference + np.array([-1.0, 0.0, 1.0]), np.zeros(3)).seeds_needed
    trials = np.random.default_rng(0).normal(difference, size=(4000, needed))
    assert (ttest_rel(trials, 0 * trials, axis=1).pvalue < 0.05).mean() == pytest.approx(0.82, abs=0.04)


def test_the_seconds_of_a_short_run_are_not_rounded_away():
    table = Comparison.of({"grpo": [curve([0, 0.2, 0.8])], "bvblend": [curve([0, 0.8, 0.8])]}).table()
    row = next(at for at, cells in enumerate(table) if cells[0] == "seconds to reach 0.800")
    assert table[row + 1][2:4] == ["0.5", "-0.5"]


def test_a_comparison_says_which_estimators_learned_nothing():
    finals = {"grpo": [0.2, 0.1, 0.2], "rloo": [0.5, 0.1, 0.3], "bvblend": [0.6, 0.7, 0.6]}
    comparison = Comparison.of({name: [curve([0.2, 0.2, x]) for x in seeds] for name, seeds in finals.items()})
    assert comparison.warnings() == [
        "grpo learned nothing: its accuracy went from 0.200 to 0.167. The cost of reaching that says little.",
        "rloo did not clearly learn: its accuracy went from 0.200 to 0.300.",
    ]


def test_estimators_may_differ_in_group_size_on_one_budget(config, tmp_path):
    settings = config().given() | {"seeds": 1}
    comparison = compare(CompareConfig(**settings, estimators="grpo,bvblend:group_size=1"))
    for name, groups in {"grpo": 4, "bvblend:group_size=1": 16}.items():
        (run,), folder = comparison.estimators[name].runs, tmp_path / "run" / name / "seed-0"
        assert run.completions == [0, 16, 32]
        assert len({line["group"] for line in read_rows(folder / "completions.jsonl")}) == groups
        assert run.tokens[-1] == sum(line["completion_tokens"] for line in read_rows(folder / "metrics.jsonl"))
    for arm, message in {"grpo:group_size=3": "do not divide", "grpo:group_size=1": "groups of one"}.items():
        with pytest.raises(UserError, match=message):
            compare(CompareConfig(**settings, estimators=["grpo", arm]))


def test_runs_are_paired_on_an_equal_budget_and_a_comparison_resumes(config, tmp_path):
    settings = config(reward=reward_of_first_prompts, steps=3).model_dump(exclude_unset=True)
    settings["estimators"] = "grpo,dapo,bvblend:ema_rate=0.5"
    compare(CompareConfig(**settings, seeds=1))
    early = (tmp_path / "run/grpo/seed-0/metrics.jsonl").read_text()
    comparison = compare(CompareConfig(**settings, seeds=2))
    assert (tmp_path / "run/grpo/seed-0/metrics.jsonl").read_text() == early

    orders = [
        {tuple(x["row"] for x in read_rows(log)) for log in tmp_path.glob(f"run/*/seed-{n}/completions.jsonl")}
        for n in (0, 1)
    ]
    assert [len(order) for order in orders] == [1, 1]
    assert orders[0] != orders[1]
    assert len({row for order in orders for rows in order for row in rows}) == 10  # two problems are held out
    assert {run.completions[-1] for outcome in comparison.estimators.values() for run in outcome.runs} == {48}
    assert "ema_rate = 0.5" in (tmp_path / "run/bvblend:ema_rate=0.5/seed-1/config.toml").read_text()
    assert json.loads((tmp_path / "run/comparison.json").read_text())["baseline"] == "grpo"


def test_added_seeds_take_the_history_settings_of_the_earlier_ones(config, tmp_path):
    settings = config(steps=1).model_dump(exclude_unset=True) | {"estimators": "grpo,bvblend"}
    compare(CompareConfig(**settings, seeds=1, ema_rate=0.9))
    compare(CompareConfig(**settings, seeds=2))
    assert "ema_rate = 0.9" in (tmp_path / "run/bvblend/seed-1/config.toml").read_text()


def test_a_run_is_not_taken_for_a_comparison_to_resume(config):
    train(config())
    with pytest.raises(UserError, match="already exists"):
        compare(CompareConfig(**config().model_dump(exclude_unset=True)))


@pytest.mark.parametrize("inside", ["lr-3/seed-0/loss.csv", "grpo/seed-0/run.json"])
@pytest.mark.parametrize("name", ["report.html", "comparison.json"])
@pytest.mark.parametrize("text", ['{"baseline": 0.3}', "<p>mine</p>", "3", "[1]"])
def test_a_folder_that_looks_like_a_comparison_keeps_its_own_files(config, tmp_path, inside, name, text):
    (tmp_path / "run" / inside).parent.mkdir(parents=True)
    for file in (inside, name):
        (tmp_path / "run" / file).write_text(text)
    with pytest.raises(UserError, match="already exists"):
        compare(CompareConfig(**config().model_dump(exclude_unset=True)))
    assert (tmp_path / "run" / name).read_text() == text


def test_a_comparison_of_a_newer_format_is_refused_and_kept(config, tmp_path):
    text = '{"format_version": 99, "baseline": "grpo", "estimators": {}}'
    (tmp_path / "run").mkdir()
    (tmp_path / "run/comparison.json").write_text(text)
    with pytest.raises(UserError, match="format version 99"):
        compare(CompareConfig(**config().model_dump(exclude_unset=True)))
    assert (tmp_path / "run/comparison.json").read_text() == text


def test_a_comparison_that_failed_in_its_second_run_goes_on(config, tmp_path):
    settings = config(steps=1).model_dump(exclude_unset=True) | {"seeds": 1}
    with pytest.raises(UserError):
        compare(CompareConfig(**settings, estimators="grpo,bvblend:model=./absent"))
    assert (tmp_path / "run/grpo/seed-0/metrics.jsonl").exists()
    assert list(compare(CompareConfig(**settings, estimators="grpo,bvblend")).estimators) == ["grpo", "bvblend"]


def test_an_estimators_own_codebook_settings_are_honoured(config, tmp_path):
    settings = config(steps=1).given() | {"estimators": "bvblend,bvblend:clusters=2", "seeds": 1}
    compare(CompareConfig(**settings))
    runs = [tmp_path / "run" / name / "seed-0" for name in ("bvblend", "bvblend:clusters=2")]
    assert [Codebook.load(run).num_clusters for run in runs] == [3, 2]


@pytest.mark.parametrize(
    "arm", ["bvblend:system_prompt=Hi", "bvblend:eval_limit=1", "rloo:clusters=2", "dapo:ema_rate=1"]
)
def test_a_key_that_an_estimator_would_ignore_is_refused(config, arm):
    with pytest.raises(UserError, match=r"must be the same|no effect"):
        compare(CompareConfig(**config().given(), estimators=["grpo", arm]))
