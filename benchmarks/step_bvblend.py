"""Time `train` on one workload, and the matrix products that it cannot do without. step.py runs this."""

import argparse
import tempfile
from pathlib import Path

from workloads import GROUP_SIZE, LEARNING_RATE, LORA_RANK, MODEL, WORKLOADS, hash_reward, report

from bvblend import TrainConfig, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("codebook")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    args = parser.parse_args()

    workload = WORKLOADS[args.workload]
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in workload.questions(args.gsm8k, args.steps)]
    with tempfile.TemporaryDirectory() as folder:
        config = TrainConfig(
            model=args.model,
            out=folder,
            codebook=args.codebook,
            reward=hash_reward,
            precision=args.precision,
            steps=args.steps,
            prompts_per_step=workload.prompts_per_step,
            group_size=GROUP_SIZE,
            max_new_tokens=workload.new_tokens,
            lora_rank=LORA_RANK,
            lr=LEARNING_RATE,
            shuffle=False,
        )
        metrics = train(config, rows).metrics
    assert all(step["signal_share"] == 1 for step in metrics)
    columns = {"seconds": "seconds", "sampling": "sampling_seconds", "tokens": "completion_tokens"}
    report(**{name: [step[key] for step in metrics] for name, key in columns.items()})


if __name__ == "__main__":
    main()
