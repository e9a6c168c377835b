"""A run's folder: locking it, checking that a resumed run is the same run, and appending to its logs."""

import fcntl
import json
import os
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import tomli_w

from bvblend import storage
from bvblend.codebook.codebook import Codebook
from bvblend.config import BVBlendSettings, TrainConfig
from bvblend.errors import UserError
from bvblend.runs import logs
from bvblend.runs.checkpoint import list_checkpoints

# Settings that may differ when a run is resumed. The data, the codebook and the reward are compared by content.
_BUDGET = {"micro_batch_tokens", "wave_tokens", "gradient_checkpointing"}
_FREE = {
    *_BUDGET,
    *("out", "steps", "max_batches", "save_every", "keep_checkpoints", "log_to", "device", "parallel"),
    *("data", "codebook", "split", "choices_column", "first_option", "tests_column", "header", "encoding", "prefill"),
    *("eval_data", "eval_every", "eval_limit", "eval_samples", "accuracy_from", "check_golds", "trust_remote_code"),
    *("reward_timeout", "reward_memory_gb", "reward_workers", "reward_in_process", "reward_python"),
    *("allow_reward_change", "sampler", "importance_cap"),
}


# A fork cannot change these, since they define its weights.
WEIGHT_SETTINGS = ("model", "lora_rank", "lora_alpha", "lora_targets", "load_in_4bit")


def _without_folder(reward: str) -> str:
    """A reward's file is known by its content, wherever it is and however its path is spelt."""
    return reward.rpartition(".py:")[2]


class Run:
    """Use it in a `with` block, which holds the folder against other processes."""

    def __init__(self, config: TrainConfig) -> None:
        self.folder = Path(config.out).expanduser()
        self.asked = json.loads(json.dumps(config.stored()))
        self.hashes: dict[str, str] = {}
        self.resumed = False
        self.checkpoints = self.folder / "checkpoints"

    def __enter__(self) -> Self:
        self.made_folder = not self.folder.exists()
        if not storage.is_run(self.folder):
            storage.require_vacant(self.folder)
        with storage.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system drops it when the process ends
        except BlockingIOError:
            os.close(self.lock)
            raise UserError(
                f"Another process is training in {self.folder}. Stop it, or choose another --out."
            ) from None
        # Until its first step is logged, a run holds nothing that starting anew would lose.
        metrics = self.folder / logs.METRICS
        self.resumed = (metrics.is_file() and metrics.stat().st_size > 0) or bool(list_checkpoints(self.checkpoints))
        self.has_saved = any((self.folder / name).exists() for name in ("model", "report.html"))
        self.resumed |= self.has_saved
        return self

    def __exit__(self, *_: object) -> None:
        if self.made_folder and not any(self.folder.iterdir()):
            self.folder.rmdir()
        os.close(self.lock)

    def continued(self, config: TrainConfig) -> dict[str, Any]:
        """Refuse a resume with other settings. Returns the stored values of those that must not change."""
        if not self.resumed:
            return {}
        if self.has_saved and not list_checkpoints(self.checkpoints):
            raise UserError(
                f"{self.folder} has no checkpoint to resume from, and starting anew would replace its logs and its "
                f"model. To train on from that model, give --model {self.folder} and another --out."
            )
        resolved = logs.stored_settings(self.folder)
        with storage.reading(self.folder, logs.REMEDY):
            manifest = logs.manifest(self.folder)
            first, self.hashes = manifest["asked"], manifest["hashes"]
        if (reached := max(list_checkpoints(self.checkpoints), default=0)) > config.steps:
            raise UserError(f"{self.folder} is already at step {reached}. Give --steps of at least that.")
        fixed = TrainConfig.model_fields.keys() - _FREE
        defaults = TrainConfig(out="any").stored()  # for settings that the run's release did not have
        asked, *before = (
            {**defaults, **x, "reward": list(map(_without_folder, x["reward"]))} for x in (self.asked, first, resolved)
        )
        compared = sorted(fixed - config.left_out(BVBlendSettings))  # the run's own values outlast a change of defaults
        if changed := [x for x in compared if asked.get(x) not in [settings.get(x) for settings in before]]:
            differences = (f"{x} was {resolved.get(x)!r} and is now {self.asked.get(x)!r}" for x in changed)
            raise self._another_run("; ".join(differences), changed)
        kept = (fixed - {"reward", "estimator"}) | (_BUDGET - self.asked.keys())
        return {name: resolved[name] for name in kept & resolved.keys()}

    def _fork_command(self, changed: list[str]) -> str:
        words = ["bvblend", "train", *(self.asked["data"] if "data" in changed else ())]
        words += ["--from", str(self.folder), "--out", f"{self.folder}-2"]
        reached = max(list_checkpoints(self.checkpoints), default=0)
        words += ["--steps", str(self.asked["steps"] if self.asked["steps"] > reached else 2 * reached)]
        for name in (name for name in changed if name not in ("data", "from_run")):
            flag, value = name.replace("_", "-"), self.asked.get(name)
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                for item in value if isinstance(value, list) else [value]:
                    words += [f"--{flag}", item if isinstance(item, str) else json.dumps(item)]
        return shlex.join(words)

    def require_same(self, part: str, content_hash: str) -> None:
        if self.hashes.setdefault(part, content_hash) != content_hash:
            raise self._another_run(f"its {part} is not the same", [part])

    def require_same_reward(self, content_hash: str, may_change: bool) -> None:
        if self.hashes.setdefault("reward", content_hash) != content_hash and not may_change:
            raise UserError(
                f"The reward function has been edited since {self.folder} began. To resume with the new one, give "
                f"--allow-reward-change. To keep the run as it is, fork it:\n  {self._fork_command([])}"
            )
        self.hashes["reward"] = content_hash

    def _another_run(self, difference: str, changed: list[str]) -> UserError:
        advice = "For a new run, choose another --out."
        if list_checkpoints(self.checkpoints) and not set(changed) & {*WEIGHT_SETTINGS, "from_run"}:
            advice = f"To go on from it with the change, fork it:\n  {self._fork_command(changed)}"
        return UserError(
            f"{self.folder} holds another run: {difference}. To resume it, give the data and settings that it began "
            f"with, which are in {self.folder / 'config.toml'}. {advice}"
        )

    def begin(self, resolved: TrainConfig, codebook: Codebook | None) -> None:
        for leftover in (*self.folder.glob(f"{storage.PARTIAL}*"), *self.checkpoints.glob(f"{storage.PARTIAL}*")):
            storage.remove(leftover)
        manifest, stored = self.folder / "run.json", logs.manifest(self.folder) if self.resumed else {}
        if self.hashes != stored.get("hashes"):
            with storage.staged(manifest) as stage:
                storage.write_manifest(stage, {"asked": stored.get("asked", self.asked), "hashes": self.hashes})
                if self.resumed:
                    shutil.copystat(manifest, stage)  # its time is part of the run's id in Weights & Biases
        if codebook and "codebook" not in stored.get("hashes", {}):
            codebook.write(self.folder / "codebook")
        with storage.staged(self.folder / "config.toml") as stage:
            stage.write_text(tomli_w.dumps(resolved.stored()), encoding="utf-8")

    def log(self, name: str, records: Iterable[Any]) -> None:
        with storage.writing(self.folder / name), (self.folder / name).open("a", encoding="utf-8") as file:
            file.writelines(storage.json_lines(records))

    def log_sizes(self) -> dict[str, int]:
        """How long each log is, once it is safe on disk."""
        with storage.writing(self.folder):
            for name in logs.LOGS:
                storage.sync(self.folder / name)
        return {name: (self.folder / name).stat().st_size for name in logs.LOGS}

    def rewind_logs(self, sizes: dict[str, int]) -> None:
        """Drop the lines of steps that will be taken again."""
        for name in logs.LOGS:
            with storage.writing(self.folder / name), (self.folder / name).open("ab") as file:
                file.truncate(min(sizes.get(name, 0), file.tell()))
