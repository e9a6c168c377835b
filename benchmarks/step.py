"""A whole training step, beside TRL's GRPOTrainer on the same work. Each side runs in a process of its own.

python benchmarks/step.py GSM8K_TRAIN.jsonl            # the three workloads
python benchmarks/step.py GSM8K_TRAIN.jsonl --search   # one step of each TRL configuration
"""

import argparse
from pathlib import Path
from statistics import geometric_mean, mean, median

from workloads import MODEL, measure

WORKLOADS = ["short", "long", "few-shot"]
TRL_ROWS = [1]  # the fastest that --search found
SEARCHED = [
    *(["--rows", rows] for rows in (1, 2, 4, 8)),
    ["--rows", 8, "--checkpointing"],
    *(["--rows", 4, "--generation", back_end] for back_end in ("static", "continuous")),
    ["--rows", 2, "--precision", "bf16"],
]


def timed(result: dict, key: str = "seconds") -> float:
    """The mean over the steps after the first, which warms up."""
    return mean(result[key][1:] or result[key])


def describe(result: dict) -> str:
    if "failed" in result:
        return f"failed: {result['failed']}"
    return f"{timed(result):6.2f} s {timed(result, 'tokens'):7,.0f} tokens {result['peak_gb']:5.2f} GB"


def against_floor(ours: dict) -> str:
    floor = timed(ours, "flops") / ours["flops_per_second"]
    return (
        f"Sampling took {timed(ours, 'sampling'):.2f} s. The step is {timed(ours) / floor:.1f}x its floor "
        f"of {floor:.2f} s at {ours['flops_per_second'] / 1e9:,.0f} GFLOP/s."
    )


def one_round(work: list, trl_rows: list[int]) -> tuple[float, float]:
    """Our side and then TRL's. Returns how many times as fast we were, and our share of its memory."""
    ours = measure("step_bvblend.py", *work)
    print(f"  bvblend       {describe(ours)}")
    tried = {rows: measure("step_trl.py", *work, "--rows", rows) for rows in trl_rows}
    print(*(f"  TRL, {rows:2} rows  {describe(result)}" for rows, result in tried.items()), sep="\n")
    theirs = min((result for result in tried.values() if "failed" not in result), key=timed)
    speed, memory = timed(theirs) / timed(ours), ours["peak_gb"] / theirs["peak_gb"]
    print(f"  {speed:.2f}x as fast, in {memory:.2f} of the memory. {against_floor(ours)}", flush=True)
    return speed, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side, against a machine's slow spells")
    parser.add_argument("--trl-rows", type=int, nargs="+", default=TRL_ROWS, help="rows in TRL's micro-batch")
    parser.add_argument("--search", action="store_true")
    args = parser.parse_args()

    ratios = []
    for name in args.workloads:
        work = [args.gsm8k, name, "--model", args.model]
        if args.search:
            for flags in SEARCHED:
                print(name, *flags, describe(measure("step_trl.py", *work, "--steps", 1, *flags)), flush=True)
            continue
        work += ["--steps", args.steps, "--precision", args.precision]
        print(name, flush=True)
        speeds, memories = zip(*(one_round(work, args.trl_rows) for _ in range(args.rounds)), strict=True)
        ratios.append(median(speeds))
        spread = f"{min(speeds):.2f}x to {max(speeds):.2f}x"
        print(f"  Median: {ratios[-1]:.2f}x ({spread}), in {median(memories):.2f} of the memory.", flush=True)
    if ratios:
        print(f"Geometric mean: {geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
