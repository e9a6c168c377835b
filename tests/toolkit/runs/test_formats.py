"""What a release has stored must open in every later one. Never rewrite these fixtures: add a folder beside them."""

import shutil
from pathlib import Path

import pytest

from bvblend import Codebook, InspectConfig, TrainConfig, inspect_clusters, train
from bvblend.report.runs import report
from tiny import hash_reward, read_rows

FIXTURES = sorted((Path(__file__).parents[2] / "fixtures").glob("format-*"))


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_a_stored_codebook_opens_and_assigns_as_it_did(stored):
    codebook, expected = Codebook.load("codebook"), read_rows("assigned.jsonl")
    assert codebook.assign([row["prompt"] for row in expected]).tolist() == [row["cluster"] for row in expected]
    assert inspect_clusters(InspectConfig(codebook="codebook", run="run")).history


@pytest.mark.parametrize("left_out", [(), ("ema_rate", "confidence_temperature")], ids=["its config", "the defaults"])
def test_a_stored_run_is_reported_and_resumes_as_it_would_have_gone_on(stored, left_out):
    report(["run"], "run.html")
    given = TrainConfig.load("run/config.toml", reward=hash_reward, steps=3).given()
    found = train(TrainConfig(**{name: value for name, value in given.items() if name not in left_out})).metrics
    (expected,) = read_rows("step-3.jsonl")
    assert [line["step"] for line in found] == [1, 2, 3]
    for name in ("reward_mean", "weight_mean", "grad_norm", "entropy"):
        assert found[-1][name] == pytest.approx(expected[name], rel=1e-3)
