"""A training step on random weights: 16 prompts of about 200 tokens, by 8 completions of 256, in bf16.

The baseline is `generate` and a padded pass of the stock model, which is bvblend's own plain path. TRL is timed too if
it is installed. Nothing is downloaded. Without a GPU, `--shapes tiny` shows that the script works.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from random_models import SHAPES, random_questions, save_questions, save_random_model
from step import against_floor, describe, timed
from workloads import measure

TRL = ["16:dynamic"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen2.5-0.5b", "qwen2.5-1.5b"])
    parser.add_argument("--trl", nargs="*", default=TRL, help="configurations, each as ROWS:CACHE")
    args = parser.parse_args()
    peers = {"generate and a padded pass": ["step_bvblend.py", "--engine", "plain"]}
    for rows, cache in (text.split(":") for text in args.trl if find_spec("trl")):
        peers[f"TRL, {rows} rows, {cache}"] = ["step_trl.py", "--rows", rows, "--generation", cache]

    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            questions = save_questions(random_questions(48, 200), Path(folder) / "questions.jsonl")
            model = save_random_model(shape, Path(folder) / "model")
            work = [questions, "gpu", "--precision", "bf16", "--model", model]
            ours = measure("step_bvblend.py", *work, memory_cap_gb=60)
            print(f"{shape}\n  {'bvblend':27} {describe(ours)}", flush=True)
            if "failed" not in ours:
                print(f"  {against_floor(ours)}", flush=True)
            for name, command in peers.items():
                theirs = measure(*command, *work, memory_cap_gb=60)
                ratio = "" if "failed" in ours | theirs else f"{timed(theirs) / timed(ours):.1f}x our time"
                print(f"  {name:27} {describe(theirs)}  {ratio}", flush=True)


if __name__ == "__main__":
    main()
