"""The accuracy of real.py's MAWPS models on 256 problems that no run has trained or been evaluated on.

python benchmarks/study/retest.py HuggingFaceTB/SmolLM2-135M-Instruct OUT/mawps/seed-[0-4]/*/seed-*
"""

import sys

from bvblend import EvaluateConfig, evaluate
from real import SETTINGS, TASKS, shuffled

if __name__ == "__main__":
    study, unseen = SETTINGS | TASKS["mawps"], shuffled("mawps")[-256:]
    settings = {name: study[name] for name in ("precision", "max_new_tokens", "instruction")}
    for model in sys.argv[1:]:
        config = EvaluateConfig(model=model, **settings)
        print(model, evaluate(config, unseen).overall.accuracy, sep="\t", flush=True)
