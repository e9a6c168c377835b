"""The clipped objective, per token, and each completion's share of its average."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bvblend.records import Floats, Integers

# exp() of more than this is no longer a useful estimate, and soon overflows.
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Objective:
    eps: float = 0.2
    kl_coef: float = 0.0
    entropy_coef: float = 0.0

    @property
    def needs_every_row(self) -> bool:
        """Whether a completion whose advantage is 0 still has a gradient."""
        return bool(self.kl_coef or self.entropy_coef)


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`-min(r A, clip(r, 1 - eps, 1 + eps) A)` for each token, and whether the clip removed its gradient."""
    ratio = (logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    free, held = ratio * advantages, ratio.clamp(1 - eps, 1 + eps) * advantages
    clipped = held < free
    return -torch.where(clipped, held, free), clipped


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """GRPO's estimate of KL(policy, reference) from a sampled token: `q - 1 - log q`, for q = reference / policy."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def token_weights(lengths: Integers, counted: np.ndarray) -> Floats:
    """The weight of one token of each completion, `[prompts, group]`.

    The loss is a mean over a completion's tokens, then over the group, then over prompts. Completions that are not
    `counted` leave the denominators too, as does a group that has none left.
    """
    rows = counted.sum(1, keepdims=True)
    return counted / np.maximum(lengths * rows * np.count_nonzero(rows), 1)
