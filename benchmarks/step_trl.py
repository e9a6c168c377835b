"""Time TRL's GRPOTrainer on one workload in one configuration. step.py runs this."""

import tempfile
import time

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from workloads import GROUP_SIZE, LEARNING_RATE, LORA_RANK, WORKLOADS, hash_reward, peak_gb, report, step_parser


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def main() -> None:
    parser = step_parser(__doc__)
    parser.add_argument("--rows", type=int, default=4, help="rows in a micro-batch")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--generation", choices=["dynamic", "static", "continuous"], default="dynamic")
    args = parser.parse_args()

    workload = WORKLOADS[args.workload]
    prompts = [[{"role": "user", "content": text}] for text in workload.questions(args.gsm8k, args.steps)]
    continuous = args.generation == "continuous"
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=not torch.cuda.is_available(),
            bf16=args.precision == "bf16",
            model_init_kwargs={"dtype": torch.bfloat16 if args.precision == "bf16" else torch.float32},
            gradient_checkpointing=args.checkpointing,
            cache_implementation="static" if args.generation == "static" else None,
            use_transformers_continuous_batching=continuous,
            transformers_continuous_batching_config={"max_memory_percent": 0.1} if continuous else None,
            per_device_train_batch_size=args.rows,
            gradient_accumulation_steps=workload.prompts_per_step * GROUP_SIZE // args.rows,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.new_tokens,
            max_steps=args.steps,
            learning_rate=LEARNING_RATE,
            loss_type="grpo",
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=args.model,
            reward_funcs=hash_reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"),
            callbacks=[stopwatch],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    lengths = [log["completions/mean_length"] for log in trainer.state.log_history if "completions/mean_length" in log]
    report(
        peak_gb=peak_gb(),
        seconds=stopwatch.seconds,
        tokens=[mean * workload.prompts_per_step * GROUP_SIZE for mean in lengths],
    )


if __name__ == "__main__":
    main()
