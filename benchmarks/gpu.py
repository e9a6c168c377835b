"""A training step on random weights: 16 prompts of about 200 tokens, by 8 completions of 256, in bf16.

The baseline is `generate` and a padded pass of the stock model, which is bvblend's own plain path. TRL is timed too if
it is installed. Nothing is downloaded. Without a GPU, `--shapes tiny` shows that the script works.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

from random_models import SHAPES, random_questions, save_questions, save_random_model
from step import describe, timed
from workloads import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen2.5-0.5b", "qwen2.5-1.5b"])
    args = parser.parse_args()
    sides = {"bvblend": ["step_bvblend.py"], "generate and a padded pass": ["step_bvblend.py", "--engine", "plain"]}
    if find_spec("trl"):
        sides["TRL"] = ["step_trl.py", "--rows", 16]
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            questions = save_questions(random_questions(48, 200), Path(folder) / "questions.jsonl")
            work = [
                questions,
                "gpu",
                "--precision",
                "bf16",
                "--model",
                save_random_model(shape, Path(folder) / "model"),
            ]
            results = {name: measure(*command, *work, memory_cap_gb=60) for name, command in sides.items()}
        for name, result in results.items():
            comparable = "failed" not in result and "failed" not in results["bvblend"]
            ratio = f"{timed(result) / timed(results['bvblend']):.1f}x our time" if comparable else ""
            print(f"{shape} {name:27} {describe(result)}  {ratio}", flush=True)


if __name__ == "__main__":
    main()
