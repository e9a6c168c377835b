"""Advantage estimators. They know rewards `[prompts, group]` and clusters `[prompts]`, and nothing of models."""

from bvblend.estimators.base import Estimate, Estimator
from bvblend.estimators.bvblend import BVBlend
from bvblend.estimators.grpo import GRPO

ESTIMATORS: dict[str, type[Estimator]] = {"bvblend": BVBlend, "grpo": GRPO}

__all__ = ["ESTIMATORS", "GRPO", "BVBlend", "Estimate", "Estimator"]
