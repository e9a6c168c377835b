"""For screening ideas: `compare` on tiny transformers, two runs at a time. It resumes where it stopped.

python benchmarks/study/run.py OUT tune     # BV-Blend's settings, on the tuning tasks
python benchmarks/study/run.py OUT report   # every estimator and the ablations, on the other tasks
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from bvblend import Codebook, CompareConfig, compare
from bvblend.comparison.statistics import Comparison
from bvblend.estimators.registry import ESTIMATORS
from tasks import prepare

LEARNING_RATES = [1.5e-4, 3e-4, 6e-4, 1.2e-3, 2.4e-3]
# The first seed, and how many. No seed serves two purposes.
SEEDS = {"search": (100, 3), "tune": (200, 8), "report": (0, 10)}
PUBLISHED = "ema_rate=0.9:confidence_temperature=0.1"  # the variants depart from this history
LONG_MEMORY = "ema_rate=0.1:confidence_temperature=1"
TUNED = [
    *(f"confidence_temperature={x}" for x in (0.03, 0.3, 1)),
    *(f"ema_rate={x}" for x in (0.1, 0.3, 0.6)),
    *(LONG_MEMORY, "ema_rate=0.3:confidence_temperature=0.3"),
    *("prior_count=1", "prior_count=64", "prior_variance=0.02"),
    *(f"max_advantage={x}" for x in (3, 10, "inf")),
    *("codebook=k2", "codebook=k24"),
    *(f"{LONG_MEMORY}:{x}" for x in ("max_advantage=3", "max_advantage=10", "prior_variance=0.02")),
    *("ema_rate=0.03:confidence_temperature=1", "ema_rate=0.1:confidence_temperature=10"),
]
ABLATIONS = ["fixed_weight=0.5", "ablate_clusters=one", "ablate_clusters=shuffled"]


def compared(stage: str, group_size: int, estimators: list[str]) -> Comparison:
    """40 steps of 64 completions. The plain path is the faster one for a model this small, and samples the same."""
    seed, seeds = SEEDS[stage]
    files = {"data": "train.jsonl", "eval_data": "test.jsonl", "model": "model", "codebook": "codebook"}
    work = {"steps": 40, "eval_every": 5, "prompts_per_step": 64 // group_size, "group_size": group_size}
    model = {"reward": "exact", "instruction": "", "lora_rank": 0, "max_new_tokens": 6, "engine": "plain"}
    runs = {"out": f"{stage}-{group_size}", "estimators": estimators, "seed": seed, "seeds": seeds}
    return compare(CompareConfig(**files, **work, **model, **runs))


def cell(out: Path, stage: str, task: str, group_size: int) -> str:
    folder = out / f"{task}-{group_size}"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    with open("log", "a") as log, redirect_stderr(log):
        if not Path("model").exists():
            prepare(task, folder)
        for clusters in (k for k in (2, 24) if stage == "tune" and not Path(f"k{k}").exists()):
            Codebook.build(Codebook.load("codebook").prompts, clusters=clusters).save(f"k{clusters}")

        names = [*ESTIMATORS] if (stage, group_size) == ("report", 8) else ["bvblend", "grpo"]
        bases = {name: name for name in names} | {"bvblend": f"bvblend:{PUBLISHED}"}
        candidates = {name: [f"{base}:lr={lr}" for lr in LEARNING_RATES] for name, base in bases.items()}
        searched = compared("search", group_size, [arm for arms in candidates.values() for arm in arms]).estimators
        best = {name: max(arms, key=lambda x: searched[x].measures["area"].mean) for name, arms in candidates.items()}
        variants = TUNED if stage == "tune" else [LONG_MEMORY, *ABLATIONS] if group_size == 8 else [LONG_MEMORY]
        arms = [*best.values(), *(f"{best['bvblend']}:{x}" for x in variants)]
        comparison = compared(stage, group_size, arms)

    # The variants are also to be judged against BV-Blend as published.
    variations = Comparison.of({name: x.runs for name, x in comparison.estimators.items() if "bvblend" in name})
    return "\n".join([f"{task}, groups of {group_size}", *map("\t".join, comparison.table() + variations.table())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("stage", choices=["tune", "report"])
    args = parser.parse_args()
    cells = [("tuning-cold", 8), ("tuning-mixed", 8)]
    if args.stage == "report":
        cells = [(task, size) for size in (8, 2) for task in ("cold", "mixed", "nearly-solved")]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for text in pool.map(partial(cell, args.out.resolve(), args.stage), *zip(*cells, strict=True)):
            print(text, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
