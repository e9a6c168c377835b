"""verl's own trainer class, config, padding and TransferQueue, on a local Ray. `make test-verl` runs this.

The workers that hold a model need a GPU, so their checkpoints alone are stood in for.
"""

import os
import random
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import ray
import torch
import transfer_queue
from hydra import compose, initialize_config_dir
from verl.trainer import main_ppo
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from bvblend import BVBlend, Codebook, UserError
from bvblend.integrations.verl import BVBlendTrainer
from tiny import read_rows, write_rows

LOCAL_RAY = {"num_cpus": 16, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


def overrides(parts):
    ours = [f"+bvblend.codebook={parts['codebook']}", "+bvblend.ema_rate=0.5", "algorithm.adv_estimator=grpo"]
    return [
        *ours,
        f"actor_rollout_ref.model.path={parts['model']}",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]


def verl_config(*given):
    with initialize_config_dir(str(Path(main_ppo.__file__).with_name("config")), version_base=None):
        return compose("ppo_trainer", list(given))


@pytest.fixture(scope="module")
def queue(parts):
    ray.init(**LOCAL_RAY)
    transfer_queue.init(verl_config(*overrides(parts)).transfer_queue)
    yield
    transfer_queue.close()
    ray.shutdown()


def put_batch(name, questions, rewards):
    """Rows as verl's agent loop stores them, padded by verl and then shuffled. The first session has two turns."""
    rows, generator = {}, random.Random(name)
    for (group, session), reward in np.ndenumerate(rewards):
        for turn in range(0 if np.isnan(reward) else 1 + (group == session == 0)):
            length = generator.randrange(2, 6)
            scores = torch.zeros(length)
            scores[-1] = 9 if (group, session, turn) == (0, 0, 0) else reward
            prompt = [{"role": "system", "content": "be brief"}, {"role": "user", "content": questions[group]}]
            row = {"uid": f"{name}-{group}", "raw_prompt": prompt, "rm_scores": scores}
            row |= {"response_mask": torch.ones(length, dtype=torch.long), "position_ids": torch.arange(length)}
            tokens = ("prompts", "responses", "input_ids", "attention_mask", "loss_mask")
            row |= dict.fromkeys(tokens, torch.ones(length, dtype=torch.long)) | {"num_turns": 1}
            rows[f"{name}-{group}_{session}_{turn}"] = row
    fields = list_of_dict_to_tensordict([*rows.values()])
    batch = transfer_queue.kv_batch_put(
        keys=[*rows], partition_id="train", fields=fields, tags=[{"status": "success"} for _ in rows]
    )
    batch = upsample_batch_to_divisible_size(batch, 8, eos_token_id=1)
    assert len(batch) > len(rows)
    batch.reorder(generator.sample(range(len(batch)), len(batch)))
    return batch


def test_advantages_are_the_estimators_on_shuffled_and_padded_rows(parts, queue):
    trainer, estimator = BVBlendTrainer(verl_config(*overrides(parts))), BVBlend(3, ema_rate=0.5)
    questions = [row["question"] for row in read_rows(parts["data"])][:5]
    clusters = Codebook.load(parts["codebook"]).assign(questions)
    for step in range(3):
        rewards = np.random.default_rng(step).integers(2, size=(5, 4)).astype(float)
        rewards[1], rewards[2, 3] = 0, np.nan
        expected, metrics = estimator.advantages(rewards, clusters), {}
        estimator.update(rewards, clusters)

        batch = trainer._compute_advantage(put_batch(f"step{step}", questions, rewards), metrics)
        found = transfer_queue.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=["advantages"])
        for key, advantages in zip(batch.keys, found["advantages"].unbind(), strict=True):
            uid, session, _ = key.rsplit("_", 2)
            value = 0 if uid.startswith("pad") else expected[int(uid[-1]), int(session)]
            np.testing.assert_allclose(advantages, np.full(len(advantages), value), atol=1e-5)
    assert metrics["bvblend/rescued_share"] > 0
    assert trainer.bvblend.estimator.state_dict() == estimator.state_dict()


@pytest.mark.parametrize("by_path", [False, True])
def test_the_history_is_in_verls_checkpoints(parts, tmp_path, by_path):
    def trainer(*given):
        made = BVBlendTrainer(verl_config(*overrides(parts), f"trainer.default_local_dir={tmp_path}", *given))
        made.actor_rollout_wg, made.train_dataloader = Mock(), Mock(state_dict=dict)
        made._load_checkpoint()
        return made

    first = trainer()
    first.bvblend.estimator.update([[0, 1]], [2])
    first.global_steps = 7
    first._save_checkpoint()
    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/global_step_7"]
    resumed = trainer(*named if by_path else ())
    assert (resumed.global_steps, resumed.bvblend.estimator.state_dict()["N"]) == (7, [0, 0, 8])
    (tmp_path / "global_step_7" / "bvblend.json").unlink()
    with pytest.raises(UserError, match="no BV-Blend history"):
        trainer()


@pytest.mark.parametrize(
    "setting",
    [
        "algorithm.adv_estimator=gae",
        "trainer.v1.trainer_mode=colocate_async",
        "algorithm.norm_adv_by_std_in_grpo=False",
        "++algorithm.filter_groups.enable=True",
    ],
)
def test_a_mode_that_cannot_host_the_method_is_refused(parts, setting):
    with pytest.raises(UserError, match=setting.lstrip("+").partition("=")[0]):
        BVBlendTrainer(verl_config(*overrides(parts), setting))


def test_a_missing_hook_is_refused(parts, monkeypatch):
    monkeypatch.delattr(PPOTrainerSync.__base__, "_compute_advantage")
    with pytest.raises(UserError, match="has no _compute_advantage"):
        BVBlendTrainer(verl_config(*overrides(parts)))


def test_verl_loads_our_verifiers():
    score = get_custom_reward_fn(verl_config("reward.custom_reward_function.path=pkg://bvblend.integrations.rewards"))
    assert [
        score(data_source="x", solution_str=x, ground_truth="18", extra_info={}) for x in ("#### 18", "#### 8")
    ] == [1, 0]


def test_the_launcher_reaches_our_trainer_inside_ray_and_goes_on_until_it_needs_a_gpu(parts, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": [{"role": "user", "content": "1"}]}] * 4)
    sizes = ["data.train_batch_size=2", "actor_rollout_ref.actor.ppo_mini_batch_size=2", "trainer.n_gpus_per_node=1"]
    sizes += ["actor_rollout_ref.actor.use_dynamic_bsz=True", "actor_rollout_ref.rollout.name=vllm"]
    local = [f"++ray_kwargs.ray_init.{name}={value}" for name, value in LOCAL_RAY.items()]
    files = [f"data.train_files={data}", f"data.val_files={data}"]
    command = [sys.executable, "-m", "bvblend.integrations.verl", *overrides(parts), *sizes, *local, *files]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(
        command, cwd=tmp_path, env=hidden, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert "Advantages come from BV-Blend, with 3 clusters." in ended.stdout, ended.stdout[-3000:]
    assert "available GPU 0" in ended.stdout, ended.stdout[-3000:]
