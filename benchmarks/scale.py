"""What a rank holds after a backward pass of SmolLM2-135M-Instruct on a CPU, beside the estimate in docs/scale.md."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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


class Heap(ctypes.Structure):
    _fields_ = (("counts", 10 * ctypes.c_size_t),)  # glibc's `struct mallinfo2`


def allocated_gb() -> float:
    """What is allocated and not freed. Resident memory would add the holes in the heap, which are a CPU's alone."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    counts = mallinfo().counts
    return (counts[4] + counts[7]) / 1e9  # in mappings of their own, and in the heap


def run(folder: Path, mode: str, lora_rank: int) -> None:
    gradient, held = Learner.gradient, [allocated_gb()]

    def watched(*arguments: object) -> dict:
        figures = gradient(*arguments)
        held.append(allocated_gb())
        return figures

    Learner.gradient = watched
    sizes = {"steps": 2, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2, "lora_rank": lora_rank}
    parts = {"model": MODEL, "out": folder / "run", "codebook": folder / "codebook", "reward": hash_reward}
    config = TrainConfig(parallel=mode, device="cpu", chat_template=False, **parts, **sizes)
    train(config, [{"prompt": [{"role": "user", "content": "Count to ten."}]}])
    if os.environ["RANK"] == "0":
        print(f"{held[-1] - held[0]:.2f}")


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
