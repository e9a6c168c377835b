"""The accuracy of real.py's MAWPS models on 256 problems that no run has trained or been evaluated on.

python benchmarks/study/retest.py HuggingFaceTB/SmolLM2-135M-Instruct OUT/mawps/seed-[0-4]/*/seed-*
"""

import sys

from bvblend import EvaluateConfig, evaluate
from real import TASKS, shuffled

if __name__ == "__main__":
    settings = {name: TASKS["mawps"][name] for name in ("max_new_tokens", "instruction")}
    for model in sys.argv[1:]:
        config = EvaluateConfig(model=model, precision="fp32", **settings)
        print(model, evaluate(config, shuffled("mawps")[-256:]).overall.accuracy, sep="\t", flush=True)
