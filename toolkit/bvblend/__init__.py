"""Reinforcement learning of language models on checkable rewards, with BV-Blend advantages."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bvblend.audit import inspect_clusters as inspect_clusters
    from bvblend.codebook import Codebook as Codebook
    from bvblend.comparison import compare as compare
    from bvblend.config import CompareConfig as CompareConfig
    from bvblend.config import EvaluateConfig as EvaluateConfig
    from bvblend.config import InspectConfig as InspectConfig
    from bvblend.config import ScoreConfig as ScoreConfig
    from bvblend.config import TrainConfig as TrainConfig
    from bvblend.errors import UserError as UserError
    from bvblend.estimators import GRPO as GRPO
    from bvblend.estimators import BVBlend as BVBlend
    from bvblend.estimators import Estimate as Estimate
    from bvblend.estimators import Estimator as Estimator
    from bvblend.evaluation import evaluate as evaluate
    from bvblend.problems import load_problems as load_problems
    from bvblend.scoring import score as score
    from bvblend.training import train as train

# Loaded on first use, so that the estimator or `--help` does not wait for torch.
_HOMES = {
    "BVBlend": "estimators",
    "Codebook": "codebook",
    "CompareConfig": "config",
    "Estimate": "estimators",
    "Estimator": "estimators",
    "EvaluateConfig": "config",
    "GRPO": "estimators",
    "InspectConfig": "config",
    "ScoreConfig": "config",
    "TrainConfig": "config",
    "UserError": "errors",
    "compare": "comparison",
    "evaluate": "evaluation",
    "inspect_clusters": "audit",
    "load_problems": "problems",
    "score": "scoring",
    "train": "training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bvblend' has no attribute {name!r}")
    return getattr(import_module(f"bvblend.{_HOMES[name]}"), name)
