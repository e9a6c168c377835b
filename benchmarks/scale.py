"""Each rank's peak memory in tiny steps of SmolLM2-135M-Instruct on a CPU, beside the estimate in docs/scale.md."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import MODEL, hash_reward, one_cluster, peak_gb

WEIGHTS, ADAPTER = 134.5e6, 4.9e6
# Ranks, mode and LoRA rank, and the bytes that the estimate gives in fp32.
CASES = {
    (1, "replicate", 16): 4 * WEIGHTS + 16 * ADAPTER,
    (2, "replicate", 0): 16 * WEIGHTS,
    (4, "shard", 0): (4 + 4 + 12 / 4) * WEIGHTS,
}


def run(folder: Path, mode: str, lora_rank: int) -> None:
    from bvblend import TrainConfig, train

    peaks = [peak_gb()]  # after the imports

    def reward(completions: list) -> list[float]:
        peaks.append(peak_gb())  # the last is from before the save, which gathers the whole state on the leader
        return hash_reward(completions)

    sizes = {"steps": 3, "prompts_per_step": 4, "group_size": 2, "max_new_tokens": 2, "lora_rank": lora_rank}
    config = TrainConfig(
        model=MODEL, out=folder / "run", codebook=folder / "codebook", reward=reward, parallel=mode, **sizes
    )
    train(config.but(device="cpu", chat_template=False), [{"prompt": [{"role": "user", "content": "Count to ten."}]}])
    if os.environ["RANK"] == "0":
        print(f"{peaks[-1] - peaks[0]:.2f}")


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
