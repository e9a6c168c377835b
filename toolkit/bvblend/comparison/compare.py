"""Estimators trained side by side: the same seeds, the same order of data, and the same number of completions."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from bvblend import storage
from bvblend.codebook.build import codebook_for
from bvblend.comparison.statistics import Comparison, LearningCurve
from bvblend.config import BVBlendSettings, CompareConfig, DataSettings, TrainConfig, name_of
from bvblend.errors import UserError
from bvblend.estimators.registry import estimator_class, uses_clusters
from bvblend.parallel.ranks import Ranks
from bvblend.problems.load import read_problems
from bvblend.records import Problem
from bvblend.report.charts import chart, colour
from bvblend.report.pages import write_page
from bvblend.runs.logs import headline, stored_settings
from bvblend.terminal import log
from bvblend.training.train import TrainResult, train

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 256
# What an estimator may not have a value of its own for: the runs would no longer be paired.
_COMMON = {"out", "seed", "steps", "max_batches", "prompts_per_step", "shuffle", "data", "eval_data"}
_COMMON |= {"eval_every", "eval_limit", "eval_samples", "accuracy_from", "from_run", *DataSettings.model_fields}
_OF_THE_CODEBOOK = ("clusters", "encoder", "encoder_layer", "plain_codebook")


def compare(config: CompareConfig, problems: Any = None, eval_problems: Any = None) -> Comparison:
    """Train each estimator on each seed, or go on with that, and write comparison.json and report.html."""
    if Ranks.launched() > 1:
        raise UserError("compare runs in one process. Start it without torchrun.")
    out = Path(config.out).expanduser()
    arms = dict(_arm(config, given) for given in config.estimators)
    if len(arms) != len(config.estimators) or len(arms) < 2:
        raise UserError("Give two or more different --estimators, as in grpo,bvblend.")
    if not config.model:
        raise UserError("The setting 'model' is needed: give --model.")
    _require_own(out)

    problems = read_problems(config, problems)
    if eval_problems is None and not config.eval_data:
        problems, eval_problems = _split(problems)
    if config.from_run:
        raise UserError("compare starts each run anew. To start them from a run's weights, give it as --model.")
    if not (config.codebook or (out / "codebook").exists()):
        codebook_for(problems, config).save(out / "codebook")
    for name, arm in arms.items():
        if run := next(filter(storage.is_run, (out / name).glob("seed-*")), None):  # new seeds must match the old
            arms[name] = arm = arm.filled_from(stored_settings(run), BVBlendSettings)
        if any(getattr(arm, x) != getattr(config, x) for x in _OF_THE_CODEBOOK):
            arms[name] = arm = arm.replace(codebook=str(out / name / "codebook"))
            if not (out / name / "codebook").exists():
                codebook_for(problems, arm).save(out / name / "codebook")

    results: dict[str, list[TrainResult]] = {name: [] for name in arms}
    for seed in range(config.seed, config.seed + config.seeds):
        for name, arm in arms.items():
            log.info(f"Training {name} with seed {seed}.")
            places = {"out": str(out / name / f"seed-{seed}"), "codebook": arm.codebook or str(out / "codebook")}
            results[name].append(train(arm.replace(seed=seed, **places), problems, eval_problems))

    measured, key = headline([line for seeds in results.values() for result in seeds for line in result.evaluations])
    comparison = Comparison.of({name: [_curve(x, key) for x in seeds] for name, seeds in results.items()}, measured)
    with storage.staged(out / "comparison.json") as stage:
        storage.write_manifest(stage, asdict(comparison))
    _write_page(comparison, out / "report.html")
    return comparison


def _curve(result: TrainResult, key: str) -> LearningCurve:
    def spent(cost: str) -> list[Any]:
        totals = [0, *accumulate(line[cost] for line in result.metrics)]
        return [totals[line["step"]] for line in result.evaluations]

    accuracies, elapsed = [line[key] for line in result.evaluations], spent("seconds")
    return LearningCurve(spent("completions"), accuracies, spent("completion_tokens"), elapsed, elapsed[-1])


def _require_own(out: Path) -> None:
    """Refuse a folder that is neither vacant nor an earlier comparison's, whole or begun."""
    manifest = out / "comparison.json"
    try:
        if {"baseline", "estimators"} <= storage.parse_manifest(manifest.read_text(encoding="utf-8"), manifest).keys():
            return
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        pass  # absent, or not ours
    runs = [storage.is_run(run) or not any(run.glob("[!.]*")) for run in out.glob("*/seed-*/")]
    begun = (runs and all(runs)) or {path.name for path in out.glob("[!.]*")} == {"codebook"}
    for path in (manifest, out / "report.html") if begun else (out,):
        storage.require_vacant(path)


def _arm(config: CompareConfig, given: str | type) -> tuple[str, TrainConfig]:
    estimator, *pairs = given.split(":") if isinstance(given, str) else [given]
    own = {key.replace("-", "_"): value for key, _, value in (str(pair).partition("=") for pair in pairs)}
    if common := sorted(own.keys() & _COMMON):
        raise UserError(f"{given}: {common[0]} must be the same for every estimator.")
    shared = {name: value for name, value in config.given().items() if name in TrainConfig.model_fields}
    budget = {
        "max_batches": config.max_batches or config.steps,
        "eval_every": config.eval_every or math.ceil(config.steps / 10),
    }
    values = shared | budget | own | {"estimator": estimator}
    group_size, completions = TrainConfig.load(None, **values).group_size, config.prompts_per_step * config.group_size
    if completions % group_size:
        raise UserError(f"{given}: a step has {completions} completions, which groups of {group_size} do not divide.")
    values |= {"prompts_per_step": completions // group_size} if "group_size" in own else {}

    kind = estimator_class(estimator, group_size)
    ignored = BVBlendSettings.model_fields.keys() - kind.settings_class.model_fields.keys()
    ignored |= set() if uses_clusters(kind) else {*_OF_THE_CODEBOOK, "codebook", "ablate_clusters"}
    ignored |= {*_OF_THE_CODEBOOK} if "codebook" in own else set()
    if unused := sorted(own.keys() & ignored):
        raise UserError(f"{given}: {unused[0]} would have no effect here.")
    return name_of(given).replace("/", "_"), TrainConfig.load(None, **values)


def _split(problems: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
    texts = sorted({problem.text for problem in problems})
    if len(texts) < 2:
        raise UserError("compare needs problems to evaluate on. Give --eval-data.")
    count = min(_MOST_HELD_OUT, math.ceil(_HELD_OUT_SHARE * len(texts)))
    held_out = {texts[index] for index in np.random.default_rng(0).permutation(len(texts))[:count]}
    log.info(f"No --eval-data was given, so {count} of the problems are held out.")
    return [p for p in problems if p.text not in held_out], [p for p in problems if p.text in held_out]


def _write_page(comparison: Comparison, path: Path) -> None:
    means = []
    for number, (name, outcome) in enumerate(comparison.estimators.items()):
        grid = np.unique(np.concatenate([run.completions for run in outcome.runs]))
        mean = np.mean([np.interp(grid, run.completions, run.accuracies) for run in outcome.runs], axis=0)
        means.append((name, colour(number), False, (grid.tolist(), mean.tolist())))
    charts = [chart(f"Held-out {comparison.measured}", "Mean over the seeds.", means, "completions sampled")]
    for name, line_colour, *_ in means:
        seeds = [(name, line_colour, False, (x.completions, x.accuracies)) for x in comparison.estimators[name].runs]
        charts.append(chart(name, "Each seed.", seeds, "completions sampled"))
    write_page(path, "comparison.html", comparison=comparison, figures=charts)
