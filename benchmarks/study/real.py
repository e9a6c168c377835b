"""`compare` on a real model, with a seed on each core. It resumes where it stopped.

python benchmarks/study/real.py OUT arithmetic --seeds 100 101 --estimators grpo:lr=3e-4 grpo:lr=6e-4

An estimator with `:codebook=difficulty` gets clusters from a pilot.
chain-sum needs `pip install reasoning-gym==0.1.25`.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from bvblend import Codebook, CompareConfig, compare, load_problems
from bvblend.comparison.statistics import Comparison
from bvblend.config import CodebookConfig
from bvblend.offline import build_codebook
from bvblend.storage import write_json_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"model": MODEL, "precision": "fp32", "prompts_per_step": 4, "save_every": 40}
TASKS = {
    "arithmetic": {"max_new_tokens": 12, "steps": 40, "eval_every": 10},
    "chain-sum": {"max_new_tokens": 12, "steps": 10, "eval_every": 5, "instruction": ""},
    "mawps": {"max_new_tokens": 64, "steps": 60, "eval_every": 12, "instruction": "", "temperature": 0.7},
}
HELD_OUT = {"chain-sum": 96, "mawps": 64}
MAWPS = Path(__file__).resolve().parents[3] / "shared" / "data" / "mawps.jsonl"


def shuffled(task: str) -> list:
    if task == "chain-sum":
        from reasoning_gym import create_dataset

        rows = create_dataset("chain_sum", size=300, seed=0, min_terms=2, max_terms=2, min_digits=1, max_digits=2)
        found = load_problems([{"question": x["question"], "answer": x["answer"]} for x in rows])
    else:
        found = [x for x in load_problems(MAWPS) if x.columns["type"] == "singleop"]
    distinct = {problem.text: problem for problem in found}
    return [distinct[text] for text in np.random.default_rng(0).permutation(list(distinct))]


def problems(task: str) -> tuple[list, list]:
    """Few enough training problems that they repeat within a run, and the held-out ones."""
    if task == "arithmetic":
        return load_problems("builtin:arithmetic@train")[::5], load_problems("builtin:arithmetic@test")
    chosen = shuffled(task)
    return chosen[:128], chosen[128 : 128 + HELD_OUT[task]]


def save_difficulty_codebook(task: str) -> None:
    rows = [{"question": x.text, "answer": x.answer} for x in problems(task)[0]]
    write_json_lines(Path("train.jsonl"), rows)
    pilot = {name: x for name, x in (SETTINGS | TASKS[task]).items() if name in CodebookConfig.model_fields}
    encoder = {"encoder": MODEL, "encoder_layer": 18}
    build_codebook(CodebookConfig(data="train.jsonl", out="difficulty", pilot=len(rows), **pilot, **encoder))


def one_seed(task: str, estimators: list[str], seed: int) -> Comparison:
    runs = {"out": f"seed-{seed}", "estimators": estimators, "seed": seed, "seeds": 1, "codebook": "codebook"}
    with open(f"seed-{seed}.log", "a") as log, redirect_stderr(log):
        return compare(CompareConfig(**SETTINGS | TASKS[task] | runs), *problems(task))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--estimators", nargs="+", required=True)
    args = parser.parse_args()
    (args.out / args.task).mkdir(parents=True, exist_ok=True)
    os.chdir(args.out / args.task)
    if not Path("codebook").exists():
        texts = [problem.text for problem in problems(args.task)[0]]
        Codebook.build(texts, prompts_per_step=SETTINGS["prompts_per_step"]).save("codebook")
    if any("codebook=difficulty" in name for name in args.estimators) and not Path("difficulty").exists():
        save_difficulty_codebook(args.task)
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as pool:
        seeds = list(pool.map(partial(one_seed, args.task, args.estimators), args.seeds))
    comparison = Comparison.of({name: [x.estimators[name].runs[0] for x in seeds] for name in seeds[0].estimators})
    print(*map("\t".join, comparison.table()), *comparison.warnings(), sep="\n")


if __name__ == "__main__":
    main()
