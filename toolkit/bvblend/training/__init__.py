"""Training. Start at `step.py`, which is the algorithm; `loop.py` repeats it, and `setup.py` gathers its parts."""

from bvblend.training.setup import TrainResult, train

__all__ = ["TrainResult", "train"]
