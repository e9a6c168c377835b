"""A short BVBlendTrainer run that records what it trained on. The tests call it, and start it under torchrun."""

import json
import sys
import zlib
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig

from bvblend.integrations.trl import BVBlendTrainer
from tiny import read_rows


def sparse_reward(completions, **_):
    draws = [zlib.crc32(completion[0]["content"].encode()) % 8 for completion in completions]
    return [None if draw == 0 else float(draw > 5) for draw in draws]


def arguments(parts, out, **changes):
    rows = read_rows(parts["data"])
    turns = [[{"role": "system", "content": "be brief"}, {"role": "user", "content": row["question"]}] for row in rows]
    data = Dataset.from_dict({"prompt": turns, "answer": [row["answer"] for row in rows]})
    settings = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 6, "max_steps": 4}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_steps": 1}
    settings |= {"logging_steps": 1, "disable_tqdm": True, "learning_rate": 1e-3, "per_device_eval_batch_size": 12}
    args = GRPOConfig(output_dir=str(out), **settings | changes)
    return {
        "model": parts["model"],
        "reward_funcs": sparse_reward,
        "args": args,
        "train_dataset": data,
        "eval_dataset": data,
    }


def recording(kind):
    class Recording(kind):
        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            if self.model.training:
                logs, rank = self._logs, self.accelerator.process_index
                line = {"prompts": [x[-1]["content"] for x in logs["prompt"]], "logged": list(logs["advantages"])}
                line |= {"rewards": list(*logs["rewards"].values()), "used": output["advantages"].tolist()}
                with Path(self.args.output_dir, f"rank-{rank}.jsonl").open("a") as file:
                    print(json.dumps(line), file=file)
            return output

    return Recording


if __name__ == "__main__":
    parts = json.loads(sys.argv[1])
    given = arguments(parts, sys.argv[2], per_device_train_batch_size=6)  # so that a group lies on both ranks
    recording(BVBlendTrainer)(**given, codebook=parts["codebook"], ema_rate=0.5).train()
