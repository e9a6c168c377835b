import errno
import json
import math
import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

import kills
from bvblend import Codebook, UserError, storage, train
from bvblend.engine.shared import SharedEngine
from bvblend.runs.checkpoint import list_checkpoints, load_newest_checkpoint
from bvblend.runs.folder import Run
from kills import contents
from tiny import hash_reward, read_rows, save_tiny, tiny_model, write_rows


def checkpoints(config):
    return list(list_checkpoints(Path(config.out) / "checkpoints"))


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("variant", kills.VARIANTS)
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(parts, tmp_path, variant):
    equal, _ = kills.killed_run_equals_unbroken(parts, tmp_path, variant, kills=4)
    assert equal


@pytest.mark.parametrize("stop", [2, 3], ids=["inside an epoch", "at the end of an epoch"])
def test_a_higher_steps_extends_a_run_and_the_data_goes_on(config, stop):
    train(config(steps=stop, warmup_steps=4))
    run = train(config(steps=6, warmup_steps=4)).run
    assert contents(run) == contents(train(config("unbroken", steps=6, warmup_steps=4)).run)
    rows = [line["row"] for line in read_rows(run / "completions.jsonl")[::4]]
    assert sorted(rows[:12]) == sorted(rows[12:]) == list(range(1, 13))
    assert rows[:12] != rows[12:]


def test_a_finished_run_stays_as_it_is_and_cannot_be_shortened(config):
    before = snapshot(train(config()).run)
    with pytest.raises(UserError, match="already at step 2"):
        train(config(steps=1))
    assert snapshot(config().out) == before
    assert snapshot(train(config()).run) == before


def test_a_change_that_makes_another_run_is_refused_by_name(config, parts, tmp_path):
    model = save_tiny(tmp_path / "model")
    before = snapshot(train(config(model=model)).run)
    other = Codebook.load(parts["codebook"])
    other.centroids[0] += 1
    other.save(tmp_path / "codebook")
    changes = {
        "ema_rate was 0.1 and is now 0.5": {"ema_rate": 0.5},
        "estimator was 'bvblend' and is now 'grpo'": {"estimator": "grpo"},
        "model was": {"model": parts["model"]},
        "its data is not": {"data": write_rows(tmp_path / "other.jsonl", read_rows(parts["data"])[:-1])},
        "its codebook is not": {"codebook": tmp_path / "codebook"},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=message):
            train(config(**{"model": model} | change, steps=3))
    save_tiny(model, tiny_model(seed=1))
    with pytest.raises(UserError, match="its model is not"):
        train(config(model=model, steps=3))
    assert snapshot(config().out) == before


def test_a_run_resumes_after_it_and_its_data_have_moved_and_its_codebook_is_gone(config, parts, tmp_path):
    train(config("before")).run.rename(tmp_path / "run")
    moved = train(config(steps=3, data=shutil.copy(parts["data"], tmp_path), codebook=tmp_path / "gone"))
    assert [step["step"] for step in moved.metrics] == [1, 2, 3]


def test_a_second_process_on_a_run_is_refused(config):
    with Run(config()), pytest.raises(UserError, match="Another process"):
        train(config())
    assert len(train(config()).metrics) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_saves_the_last_finished_step_and_leaves_no_worker(config, tmp_path, number):
    stuck = tmp_path / "stuck"
    (tmp_path / "reward.py").write_text(
        "import pathlib, time\n"
        "def reward(completions, trainer_state):\n"
        "    if trainer_state.global_step == 3:\n"
        f"        pathlib.Path({str(stuck)!r}).touch()\n"
        "        time.sleep(600)\n"
        "    return list(range(len(completions)))"
    )
    config = config(steps=5, reward=f"{tmp_path}/reward.py:reward", reward_timeout=600)
    process = kills.start(config, kills.train_as_a_command)
    kills.wait_for(stuck.exists, process)
    workers = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, number)
    process.join(60)
    assert (process.exitcode, checkpoints(config)) == ((-9, []) if number == signal.SIGKILL else (128 + number, [2]))
    assert workers
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=5)[1])


def test_a_signal_between_two_updates_of_a_step_waits_for_the_step(config, monkeypatch):
    expected, step, calls = contents(train(config("unbroken", epochs=2, steps=3)).run), torch.optim.AdamW.step, []

    def interrupted(optimizer):
        step(optimizer)
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch.optim.AdamW, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(config(epochs=2, steps=3))
    assert checkpoints(config()) == [2]
    assert contents(train(config(epochs=2, steps=3)).run) == expected


def test_an_exception_in_a_reward_function_saves_the_last_finished_step(config):
    broken = True

    def reward(completions, trainer_state):
        return [1 / 0] if broken and trainer_state.global_step == 3 else hash_reward(completions)

    with pytest.raises(UserError, match=r"row \d+: ZeroDivisionError"):
        train(config(steps=4, reward=reward))
    assert checkpoints(config()) == [2]
    broken = False
    assert contents(train(config(steps=4, reward=reward)).run) == contents(train(config("unbroken", steps=4)).run)


def test_checkpoints_come_by_the_clock_and_old_ones_are_pruned(config, monkeypatch):
    monkeypatch.setattr("bvblend.training.loop.SECONDS_BETWEEN_CHECKPOINTS", 0)
    train(config(steps=5, keep_checkpoints=3))
    assert checkpoints(config()) == [3, 4, 5]


@pytest.mark.parametrize("limit", [None, 10_000, 60_000], ids=["on sync", "in a log", "in a checkpoint"])
def test_a_full_disk_is_named_and_the_last_checkpoint_stays_good(config, monkeypatch, limit):
    def full(path):
        if "step-" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(config(keep_checkpoints=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Cannot write.*free space"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1])) if limit else patch.setattr(
                storage, "sync", full
            )
            train(config(steps=4, keep_checkpoints=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(config()) == [2]
    assert not any(Path(config().out).rglob(f"{storage.PARTIAL}*"))
    assert contents(train(config(steps=4)).run) == contents(train(config("unbroken", steps=4)).run)


@pytest.mark.parametrize("name", ["tensors.safetensors", "state.json", "checkpoint.json"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(config, capsys, name):
    run = train(config(steps=4, save_every=2)).run
    expected, file = contents(run), run / "checkpoints" / "step-00000004" / name
    damaged = bytearray(file.read_bytes())
    damaged[-12] ^= 1
    file.write_bytes(damaged)
    assert contents(train(config(steps=4)).run) == expected
    assert "Going back to step-00000002" in capsys.readouterr().err
    assert [kept.read_bytes() for kept in run.glob(f"checkpoints/damaged-*/{name}")] == [damaged]


def test_a_run_with_no_sound_checkpoint_or_of_a_newer_format_is_left_alone(config):
    run = train(config()).run
    (run / "checkpoints" / "step-00000002" / "state.json").unlink()
    with pytest.raises(UserError, match="Every checkpoint"):
        train(config(steps=3))
    (run / "run.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade bvblend"):
        train(config(steps=3))
    assert len(read_rows(run / "metrics.jsonl")) == 2


@pytest.mark.parametrize("bad_steps", [{2}, {2, 3, 4}])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(config, monkeypatch, bad_steps):
    logprobs, steps = SharedEngine.logprobs, []

    def poisoned(engine, rows, temperature, loss=None, *rest):
        steps.extend([1] if loss else [])
        bad = loss and len(steps) in bad_steps
        return logprobs(engine, rows, temperature, (lambda *x: loss(*x) * math.inf) if bad else loss, *rest)

    monkeypatch.setattr(SharedEngine, "logprobs", poisoned)
    if len(bad_steps) == 1:
        assert [step["skipped_share"] for step in train(config(steps=3)).metrics] == [0, 1, 0]
    else:
        with pytest.raises(UserError, match="not finite in 3 steps in a row"):
            train(config(steps=9))
    tensors = load_newest_checkpoint(Path(config().out) / "checkpoints").tensors
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_running_out_of_memory_retries_in_smaller_pieces_with_the_same_gradient(config, monkeypatch):
    settings = {"steps": 1, "micro_batch_tokens": 600, "prompts_per_step": 12, "max_new_tokens": 20}
    expected, states, calls = train(config("roomy", **settings)), SharedEngine._run, []

    def cramped(engine, rows):
        calls.append(torch.is_grad_enabled())
        if sum(calls) == 3 and calls[-1]:  # after part of the gradient has been added up
            raise torch.OutOfMemoryError
        return states(engine, rows)

    monkeypatch.setattr(SharedEngine, "_run", cramped)
    found = train(config(**settings))
    assert sum(calls) > 3
    assert found.metrics[0]["grad_norm"] == pytest.approx(expected.metrics[0]["grad_norm"], rel=1e-5)
    first, second = (load_newest_checkpoint(result.run / "checkpoints").tensors for result in (found, expected))
    torch.testing.assert_close(
        *({k: x for k, x in tensors.items() if k.startswith("exp_avg/")} for tensors in (first, second))
    )
