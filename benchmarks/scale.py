"""What a rank holds after a backward pass of SmolLM2-135M-Instruct on a CPU, beside the estimate in docs/scale.md."""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bvblend import TrainConfig, train
from bvblend.training.learner import Learner
from workloads import MODEL, hash_reward, one_cluster

WEIGHTS, ADAPTER = 134.5e6, 4.9e6
# Ranks, mode and LoRA rank, and the bytes that the estimate gives in fp32.
CASES = {
    (1, "replicate", 16): 4 * WEIGHTS + 16 * ADAPTER,
    (2, "replicate", 0): 16 * WEIGHTS,
    (2, "shard", 0): (4 + 4 + 12 / 2) * WEIGHTS,
}


def tensor_gb() -> float:
    """What live tensors hold. Resident memory would add the CPU allocator's waste, which a GPU does not share."""
    storages = [x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e9


def run(folder: Path, mode: str, lora_rank: int) -> None:
    gradient, held = Learner.gradient, []

    def watched(*arguments: object) -> dict:
        figures = gradient(*arguments)
        held.append(tensor_gb())
        return figures

    Learner.gradient = watched
    sizes = {"steps": 2, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2, "lora_rank": lora_rank}
    parts = {"model": MODEL, "out": folder / "run", "codebook": folder / "codebook", "reward": hash_reward}
    config = TrainConfig(parallel=mode, device="cpu", chat_template=False, **parts, **sizes)
    train(config, [{"prompt": [{"role": "user", "content": "Count to ten."}]}])
    if os.environ["RANK"] == "0":
        print(f"{held[-1]:.2f}")


def main() -> None:
    for (ranks, mode, lora_rank), estimate in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            one_cluster(["Count to ten."], Path(folder) / "codebook")
            launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            command = [*launch, "--nproc-per-node", str(ranks), __file__, folder, mode, str(lora_rank)]
            measured = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout.strip()
        print(f"{ranks} ranks, {mode}, LoRA rank {lora_rank}: estimated {estimate / 1e9:.2f} GB, measured {measured}")


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else main()
