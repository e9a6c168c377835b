import json
import subprocess

import numpy as np
import pytest
import torch
from trl import GRPOTrainer, RLOOConfig, RLOOTrainer

import in_trl
from bvblend import BVBlend, Codebook, UserError
from bvblend.estimators.registry import ESTIMATORS
from bvblend.integrations.rewards import compute_score
from bvblend.integrations.trl import BVBlendTrainer, Reward
from bvblend.training.loss import token_weights
from in_trl import arguments, recording
from tiny import TORCHRUN, hash_reward, read_rows

Trainer = recording(BVBlendTrainer)


def replayed(parts, out):
    """Check every rank's advantages against an estimator fed the logged rewards, and return its state."""
    codebook, estimator = Codebook.load(parts["codebook"]), BVBlend(3, ema_rate=0.5)
    for ranks in zip(*map(read_rows, sorted(out.glob("rank-*.jsonl"))), strict=True):
        rewards, clusters = np.reshape(ranks[0]["rewards"], (-1, 4)), codebook.assign(ranks[0]["prompts"][::4])
        expected = estimator.advantages(rewards, clusters).ravel()
        np.testing.assert_allclose([x for rank in ranks for x in rank["used"]], expected, atol=1e-5)
        np.testing.assert_allclose(ranks[0]["logged"], expected, atol=1e-5)
        estimator.update(rewards, clusters)
    assert abs(expected - ESTIMATORS["grpo"](3).advantages(rewards, clusters).ravel()).max() > 0.05
    return estimator.state_dict()


def saved_history(out, step):
    return json.loads((out / f"checkpoint-{step}" / "bvblend.json").read_text())["history"]


def test_advantages_are_the_estimators_across_evaluations_and_a_resume(parts, tmp_path):
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "num_generations_eval": 2}
    Trainer(**arguments(parts, tmp_path, max_steps=2, **evaluating), codebook=parts["codebook"], ema_rate=0.5).train()
    trainer = Trainer(**arguments(parts, tmp_path), codebook=parts["codebook"])  # the checkpoint's ema_rate holds
    trainer.train(resume_from_checkpoint=True)
    assert len(read_rows(tmp_path / "rank-0.jsonl")) == 4
    assert replayed(parts, tmp_path) == saved_history(tmp_path, 4) == trainer.bvblend.estimator.state_dict()
    assert max(line.get("bvblend/weight_mean", 0) for line in trainer.state.log_history) > 0

    with pytest.raises(UserError, match="another ema_rate"):
        other = Trainer(**arguments(parts, tmp_path), codebook=parts["codebook"], ema_rate=0.1)
        other.train(resume_from_checkpoint=True)
    (tmp_path / "checkpoint-4" / "bvblend.json").unlink()
    with pytest.raises(UserError, match="no BV-Blend history"):
        Trainer(**arguments(parts, tmp_path), codebook=parts["codebook"]).train(resume_from_checkpoint=True)


def test_two_processes_share_one_history(parts, tmp_path):
    subprocess.run([*TORCHRUN, in_trl.__file__, json.dumps(parts), tmp_path], check=True)
    assert len(list(tmp_path.glob("rank-*.jsonl"))) == 2
    assert replayed(parts, tmp_path) == saved_history(tmp_path, 4)


def test_a_checkpoint_inside_a_batch_holds_the_history_from_before_it(parts, tmp_path):
    Trainer(**arguments(parts, tmp_path, num_iterations=2), codebook=parts["codebook"]).train()
    assert saved_history(tmp_path, 1)["N"] == [0, 0, 0]
    assert saved_history(tmp_path, 1) != saved_history(tmp_path, 2) == saved_history(tmp_path, 3)


@pytest.mark.parametrize("changes", [{"scale_rewards": "batch"}, {"multi_objective_aggregation": "normalize_then_sum"}])
def test_a_mode_that_cannot_host_the_method_is_refused(parts, tmp_path, changes):
    with pytest.raises(UserError, match=f"Leave {next(iter(changes))}"):
        BVBlendTrainer(**arguments(parts, tmp_path, **changes), codebook=parts["codebook"])


def test_a_missing_hook_or_an_untested_release_is_refused(parts, monkeypatch):
    monkeypatch.setattr("bvblend.integrations.hosted.version", lambda package: "1.210.0")
    with pytest.raises(UserError, match=r"not been tested inside trl 1\.210"):
        BVBlendTrainer(codebook=parts["codebook"])
    monkeypatch.delattr(GRPOTrainer, "_calculate_rewards")
    with pytest.raises(UserError, match="has no _calculate_rewards"):
        BVBlendTrainer(codebook=parts["codebook"])


def test_our_verifiers_are_reward_functions_of_trl(parts, tmp_path):
    reward = Reward("math")
    trainer = BVBlendTrainer(
        **arguments(parts, tmp_path, max_steps=1) | {"reward_funcs": reward}, codebook=parts["codebook"]
    )
    trainer.train()
    assert "rewards/bvblend_math/mean" in trainer.state.log_history[0]
    completions = [
        [{"role": "assistant", "content": text}] for text in ("it is 18", "it is 18", r"\boxed{18}", "17", "1")
    ]
    batch = {"prompts": ["q"] * 5, "completions": completions, "completion_ids": [[0] * n for n in (5, 6, 6, 1, 1)]}
    batch |= {"answer": ["2 * 9\n#### 18"] * 4 + [None], "trainer_state": trainer.state}
    assert reward(**batch) == [1, 0, 1, 0, None]
    assert Reward()(**batch) == [0, 0, 1, 0, None]


def test_a_rows_reward_never_depends_on_its_batch():
    def rewards(reward, rows):
        golds, options, texts = map(list, zip(*rows, strict=True))
        return reward(["Pick."] * len(rows), texts, [[0]] * len(rows), answer=golds, choices=options)

    letters, digits = list("wxyz"), list("1234")
    rows = [(1, letters, r"\boxed{B}"), (3, letters, r"\boxed{D}"), (2, digits, r"\boxed{C}")]
    rows += [("2", digits, r"\boxed{B}"), ("Paris", None, r"\boxed{paris.}"), ("x+y", None, r"\boxed{y+x}")]
    rows += [("C", None, r"\boxed{c}"), (None, None, r"\boxed{1}")]
    reward = Reward()
    assert rewards(reward, rows) == [rewards(reward, [row])[0] for row in rows] == [1] * 7 + [None]
    from_one = [(1, letters, r"\boxed{A}"), (4, letters, r"\boxed{D}")]
    with pytest.raises(UserError, match="set first_option"):
        rewards(reward, from_one)
    assert rewards(Reward(first_option=1), from_one) == [1, 1]
    with pytest.raises(UserError, match="no gold answers"):
        reward(["Pick."], ["1"], [[0]], result=[1])


def test_our_verifiers_are_reward_functions_of_verl():
    cases = [
        ("#### 1,000", "1000"),
        (r"\boxed{0.5}", r"\frac12"),
        ("Answer: (B)", "B"),
        ("so 7", "7"),
        (r"\boxed{8}", 7),
    ]
    assert [compute_score("any", reply, gold, {"index": 0}) for reply, gold in cases] == [1, 1, 1, 0, 0]
    assert compute_score("any", "It is 7.", "7", marked_only=False) == 1
    assert compute_score("any", r"\boxed{2/4}", "1/2", {"question": "Reduce 2/4."}) == 0


@pytest.mark.parametrize(("name", "loss_type"), [("grpo", "grpo"), ("dr-grpo", "dr_grpo"), ("dapo", "dapo")])
def test_baselines_equal_trls_in_advantage_and_loss(parts, tmp_path, name, loss_type):
    given = arguments(
        parts,
        tmp_path,
        loss_type=loss_type,
        scale_rewards="none" if name == "dr-grpo" else "group",
        max_completion_length=40,
    )
    trainer = GRPOTrainer(**given | {"reward_funcs": hashed})
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([row for row in given["train_dataset"].take(3) for _ in range(4)])
    rewards, estimator = np.reshape(trainer._logs["rewards"]["hashed"], (3, 4)), ESTIMATORS[name]()
    # TRL divides by the sample standard deviation plus 1e-4, and the paper by the population's.
    factor = 1 if name == "dr-grpo" else rewards.std(1, keepdims=True) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    advantages = estimator.advantages(rewards, [0] * 3) * factor
    np.testing.assert_allclose(batch["advantages"], advantages.ravel(), atol=1e-5)

    lengths = batch["completion_mask"].sum(1).view(3, 4).numpy()
    assert len(np.unique(lengths)) > 2
    batch["advantages"] = torch.tensor(rewards.ravel()).float()  # these do not cancel inside a group
    weights = token_weights(lengths, lengths > 0, estimator.normalisation, limit=40)
    assert trainer._compute_loss(trainer.model, batch).item() == pytest.approx(
        -(weights * lengths * rewards).sum(), rel=1e-5
    )


def test_rloo_equals_trls(parts, tmp_path):
    settings = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 6, "beta": 0.0}
    args = RLOOConfig(output_dir=str(tmp_path), use_cpu=True, bf16=False, report_to="none", **settings)
    data = arguments(parts, tmp_path)["train_dataset"]
    trainer = RLOOTrainer(parts["model"], reward_funcs=hashed, args=args, train_dataset=data)
    trainer.model.train()
    batch = trainer._generate_and_score_completions([row for row in data.take(3) for _ in range(4)])
    expected = ESTIMATORS["rloo"]().advantages(np.reshape(trainer._logs["rewards"]["hashed"], (3, 4)), [0] * 3)
    np.testing.assert_allclose(batch["advantages"], expected.ravel(), atol=1e-5)


def hashed(completions, **_):
    return hash_reward([completion[0]["content"] for completion in completions])
