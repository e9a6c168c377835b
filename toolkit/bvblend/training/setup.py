"""From settings to a running loop. All that can be checked is checked before the weights are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bvblend import storage
from bvblend.codebook import Codebook
from bvblend.config import ClusterSettings, EstimatorSettings, TrainConfig
from bvblend.errors import UserError, suggestion
from bvblend.estimators import ESTIMATORS
from bvblend.evaluation import limited
from bvblend.policy import ModelFiles, load_trainable, model_fingerprint
from bvblend.problems import read_problems
from bvblend.records import Problem
from bvblend.rollouts import Sampler, start_engine
from bvblend.run import Run
from bvblend.terminal import say, warn
from bvblend.tokenization import Tokenization
from bvblend.training.learner import Learner
from bvblend.training.loop import Loop
from bvblend.training.step import Trainer
from bvblend.verifiers.golds import prepare
from bvblend.verifiers.scorer import Scorer


@dataclass(frozen=True)
class TrainResult:
    run: Path
    model: Path  # peft or transformers loads it as it is
    metrics: list[dict[str, Any]]  # one for each step
    evaluations: list[dict[str, Any]]


def train(config: TrainConfig, problems: Any = None, eval_problems: Any = None) -> TrainResult:
    """Train, or resume the run in `config.out`.

    `problems` and `eval_problems` stand in for `config.data` and `config.eval_data`. Each is what `load_problems`
    takes or gives.
    """
    if config.estimator not in ESTIMATORS:
        raise UserError(f"There is no estimator {config.estimator!r}. {suggestion(config.estimator, ESTIMATORS)}")
    with Run(config) as run, Scorer(config) as scorer:
        config = run.continued(config)
        codebook = _stored_codebook(config, run)
        posed = prepare(scorer, read_problems(config, problems))
        run.require_same("data", storage.fingerprint([p.messages, p.answer, p.tests] for p in posed))
        held_out = _held_out(config, eval_problems, scorer, posed)

        files = ModelFiles.find(config.model)
        tokenization = Tokenization(files, config)
        posed, longest = tokenization.fitting(posed)
        held_out = tokenization.fitting(held_out)[0] if held_out else []
        codebook = codebook or _new_codebook(config, posed)
        run.require_same("codebook", storage.fingerprint(codebook.centroids.tolist()))
        clusters = codebook.assign([problem.text for problem in posed])

        alpha = config.lora_alpha or 2.0 * config.lora_rank
        model = load_trainable(files, config, config.lora_rank, alpha, config.seed)
        run.require_same("model", model_fingerprint(model))
        engine = start_engine(model, config, longest)
        config = config.but(
            lr=config.lr or (1e-5 if config.lora_rank else 1e-6),
            lora_alpha=alpha or None,
            max_new_tokens=tokenization.max_new_tokens,
            precision="bf16" if engine.dtype == torch.bfloat16 else "fp32",
            **vars(engine.budget),
        )

        run.begin(config, codebook)
        estimator = ESTIMATORS[config.estimator](codebook.num_clusters, **config.part(EstimatorSettings))
        sampler = Sampler(engine, tokenization, scorer)
        Loop(
            Trainer(config, posed, clusters, sampler, estimator, Learner(engine, config)), run, model, held_out
        ).train()
        return TrainResult(run.folder, run.folder / "model", run.read("metrics.jsonl"), run.read("evaluations.jsonl"))


def _stored_codebook(config: TrainConfig, run: Run) -> Codebook | None:
    # A resumed run needs only its own copy, so the original may be gone.
    if run.resumed and not (config.codebook and Path(config.codebook).expanduser().exists()):
        return Codebook.load(run.folder)
    return Codebook.load(config.codebook) if config.codebook else None


def _new_codebook(config: TrainConfig, problems: Sequence[Problem]) -> Codebook:
    say(f"No --codebook was given, so one is built from the training data into {Path(config.out) / 'codebook'}.")
    names = list(dict.fromkeys(problem.source for problem in problems))
    return Codebook.build([problem.text for problem in problems], names=names, **config.part(ClusterSettings))


def _held_out(config: TrainConfig, given: Any, scorer: Scorer, training: Sequence[Problem]) -> list[Problem]:
    if given is None and not config.eval_data:
        return []
    read = read_problems(config.but(data=config.eval_data, split=None), given, evaluating=True)
    held_out = prepare(scorer, limited(read, config.eval_limit))
    trained_on = {" ".join(problem.text.casefold().split()) for problem in training}
    if seen := [problem for problem in held_out if " ".join(problem.text.casefold().split()) in trained_on]:
        warn(
            f"{len(seen):,} of {len(held_out):,} evaluation problems are also in the training data, "
            f"such as {seen[0].place}."
        )
    return held_out
