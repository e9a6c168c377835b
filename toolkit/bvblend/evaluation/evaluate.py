"""How often a model is right, on each data set and overall."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bvblend import storage
from bvblend.config import DataSettings, EvaluateConfig, ModelSettings, RewardSettings
from bvblend.engine.budget import SETTINGS
from bvblend.engine.memory import MemoryPlan
from bvblend.engine.rollouts import Rollouts, RolloutWorker, start_engine
from bvblend.engine.samplers import require_sampler, takes_vllm
from bvblend.engine.vllm_sampler import VllmSampler, vllm_obstacle
from bvblend.errors import UserError, suggestion
from bvblend.evaluation.accuracy import Accuracy
from bvblend.model.devices import choose_device, explaining_oom
from bvblend.model.loading import ModelFiles, load_model
from bvblend.model.tokenizer import Tokenization
from bvblend.problems.load import read_problems
from bvblend.records import Problem
from bvblend.runs.inheriting import inherited
from bvblend.runs.logs import stored_settings
from bvblend.terminal import log, progress
from bvblend.verifiers.preflight import prepare
from bvblend.verifiers.scorer import Scorer

# A run is asked and graded as it was trained, unless told otherwise.
_FROM_THE_RUN = {*RewardSettings.model_fields, *DataSettings.model_fields, *ModelSettings.model_fields, "seed"}
_FROM_THE_RUN -= {"model", "data", "split", "device", "trust_remote_code", "sampler"}
_AS_IT_EVALUATED = {"data": "eval_data", "limit": "eval_limit", "samples": "eval_samples"}
_OF_ITS_FILES = ("prompt_column", "answer_column", "choices_column", "tests_column", "header", "encoding")


@dataclass(frozen=True)
class Evaluation:
    overall: Accuracy
    datasets: dict[str, Accuracy]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self.overall) | {"datasets": {name: asdict(part) for name, part in self.datasets.items()}}


@explaining_oom()
def evaluate(config: EvaluateConfig, problems: Any = None) -> Evaluation:
    """Evaluate `config.model` on `problems` (as `load_problems` takes or gives them), or else on `config.data`."""
    if config.save_completions:
        storage.require_vacant(Path(config.save_completions))
    config, read = _settings_and_problems(config, problems)
    with Scorer(config) as scorer, ExitStack() as stack:
        held_out = limited(prepare(scorer, read), config.limit)
        files = ModelFiles.find(config.model)
        tokenization = Tokenization(files, config)
        held_out, longest = tokenization.filter_by_length(held_out)
        plan = MemoryPlan.of(tokenization.config, config, longest)
        plan.require_fit(tokenization.max_new_tokens)
        obstacle = vllm_obstacle(config, files, plan)
        require_sampler(config.sampler, obstacle)
        sampler: Any = None
        if config.sampler != "vllm":
            sampler = start_engine(
                load_model(files, config, _weights_dtype(config, plan)).requires_grad_(False), config, plan
            )
        if takes_vllm(config.sampler, sampler, obstacle):
            del sampler  # which frees the model's memory
            sampler = stack.enter_context(VllmSampler(None, files, config, plan, len(held_out) * config.samples))
        worker = RolloutWorker(sampler, tokenization, scorer)
        evaluation, rollouts = measure(worker, held_out, config.samples, config.temperature, config.seed)
    if config.save_completions:
        with storage.staged(Path(config.save_completions)) as stage:
            storage.write_json_lines(stage, rollouts.records("each line"))
    return evaluation


def _settings_and_problems(config: EvaluateConfig, problems: Any) -> tuple[EvaluateConfig, list[Problem]]:
    if not (run := storage.run_of(Path(config.model))):
        path = Path(config.model).expanduser()
        if problems is None and not config.data and not path.exists():
            hint = suggestion(config.model, map(str, path.parent.glob("*/")))
            raise UserError(f"{config.model}: there is no such folder, and a Hub model needs data to be named. {hint}")
        return config, read_problems(config, problems, evaluating=True)
    given, trained = config.given(), stored_settings(run)
    values = inherited(run, _FROM_THE_RUN, given)
    if problems is None and not config.data:
        values |= {ours: trained[its] for ours, its in _AS_IT_EVALUATED.items() if its in trained}
    config = EvaluateConfig(**values | {name: value for name, value in given.items() if name != "data" or value})
    shown = [
        f"{x} {y!r}" for x, y in values.items() if y != EvaluateConfig.model_fields[x].default and x not in SETTINGS
    ]
    if shown:
        log.info(f"From the run: {', '.join(shown)}.")
    try:
        return config, read_problems(config, problems, evaluating=True)
    except UserError:
        if not (unfit := [name for name in _OF_ITS_FILES if values.get(name) not in (None, [])]):
            raise
    log.info(f"This data cannot be read with the run's {' and '.join(unfit)}, so its own are looked for.")
    config = config.replace(**{name: EvaluateConfig.model_fields[name].default for name in unfit})
    return config, read_problems(config, problems, evaluating=True)


def _weights_dtype(config: EvaluateConfig, plan: MemoryPlan) -> torch.dtype:
    """A run of all weights on one device held them in fp32, whatever it computed in. Rounding them changes replies."""
    trained = stored_settings(run) if (run := storage.run_of(Path(config.model))) else {}
    in_fp32 = trained.get("lora_rank") == 0 and trained["parallel"] != "shard" and 8 * plan.weights < plan.available
    return torch.float32 if in_fp32 else choose_device(config)[1]


def measure(
    worker: RolloutWorker,
    problems: Sequence[Problem],
    samples: int,
    temperature: float | None,
    seed: int,
    step: int = 0,
) -> tuple[Evaluation, Rollouts]:
    if temperature is None:
        temperature = 0.0 if samples == 1 else 0.6
    with progress("Evaluating", len(worker.ranks.shard(problems)) * samples) as advance:
        # Training steps count from 1, so this random stream is never one of theirs.
        rollouts = worker.roll_out(problems, samples, temperature, [seed, 0], step, advance=advance)
    correct = rollouts.scores.correct
    if correct is None:
        correct = np.full(rollouts.rewards.size, np.nan)
    tables = correct.reshape(-1, samples), rollouts.rewards, rollouts.truncated
    sources = np.array([problem.source for problem in problems])

    def accuracy(chosen: np.ndarray) -> Accuracy:
        means = rollouts.scores.means(chosen.repeat(samples)) if len(rollouts.scores.parts) > 1 else {}
        return replace(Accuracy.of(*(x[chosen] for x in tables)), reward_means=means)

    datasets = {name: accuracy(sources == name) for name in dict.fromkeys(sources.tolist())}
    return Evaluation(accuracy(np.ones(len(sources), dtype=bool)), datasets), rollouts


def limited(problems: Sequence[Problem], limit: int | None) -> list[Problem]:
    """The first problems of each source."""
    taken: Counter[str] = Counter()
    kept = []
    for problem in problems:
        taken[problem.source] += 1
        if limit is None or taken[problem.source] <= limit:
            kept.append(problem)
    return kept
