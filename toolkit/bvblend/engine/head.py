"""From a chunk of logits to its tokens' log-probabilities, with few tensors the size of the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from bvblend.engine.drawing import tempered


def token_logprobs(
    logits: Tensor, tokens: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """`[tokens]` log-probabilities and, if asked for, entropies."""
    logits = tempered(logits, temperature)
    if not with_entropy:
        return _Logprobs.apply(logits, tokens[:, None]), None
    distribution = logits.log_softmax(-1)
    return distribution.gather(1, tokens[:, None])[:, 0], -(distribution.exp() * distribution).sum(-1)


class _Logprobs(torch.autograd.Function):
    """`log_softmax` and `gather`. The gradient is `one_hot - probabilities`, made in the latter's place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        probabilities = logits.softmax(-1)
        ctx.save_for_backward(probabilities, tokens)
        # By way of the likeliest token, whose probability cannot underflow.
        return logits.gather(1, tokens)[:, 0] - logits.amax(1) + probabilities.amax(1).log()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (probabilities, tokens), gradient = ctx.saved_tensors, gradients[0][:, None]
        return probabilities.mul_(-gradient).scatter_add_(1, tokens, gradient), None
