"""The policy update: from advantages to a gradient, and from the gradient to new weights."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bvblend.config import TrainConfig
from bvblend.engine import Engine, Row
from bvblend.loss import Objective, clipped_loss, kl_estimate, token_weights
from bvblend.policy import trained_weights, with_weights
from bvblend.records import Floats
from bvblend.rollouts import Rollouts, finite


@dataclass(frozen=True)
class Minibatch:
    """The rows that have a gradient. Each tensor has a value for each of their completions' tokens, end to end."""

    rows: list[Row]
    advantages: Tensor
    weights: Tensor
    sampled_logprobs: Tensor
    reference_logprobs: Tensor | None


class Learner:
    def __init__(self, engine: Engine, config: TrainConfig) -> None:
        assert config.lr is not None
        self.engine, self.config, self.lr = engine, config, config.lr
        self.objective = Objective(config.eps, config.kl_coef, config.entropy_coef)
        self.weights = trained_weights(engine.model)
        # The starting model differs from the policy in the trained weights alone, so with LoRA this copy is small.
        self.reference = {name: x.detach().clone() for name, x in self.weights.items()} if config.kl_coef else None
        self.optimizer = torch.optim.AdamW(self.weights.values(), self.lr, weight_decay=config.weight_decay, fused=True)

    def update(
        self, rollouts: Rollouts, advantages: Floats, step: int, before_change: Callable[[], None]
    ) -> dict[str, Any]:
        """Make the step's updates, and return the mean of their figures."""
        config = self.config
        self.optimizer.param_groups[0]["lr"] = lr = self.lr * min(1, step / max(1, config.warmup_steps))
        parts = np.array_split(np.arange(len(rollouts.prompts)), config.minibatches)
        minibatches = [self.minibatch(rollouts, advantages, prompts.tolist()) for prompts in parts]

        updates: list[dict[str, float]] = []
        for minibatch in minibatches * config.epochs:
            figures = self.engine.within_memory(partial(self.gradient, minibatch, on_policy=not updates))
            norm = float(torch.nn.utils.clip_grad_norm_(self.weights.values(), config.max_grad_norm))
            before_change()
            if sound := math.isfinite(norm) and math.isfinite(figures["loss"]):
                self.optimizer.step()
            updates.append(figures | {"grad_norm": norm, "skipped_share": not sound})
        self.optimizer.zero_grad()

        means = {name: sum(figures[name] for figures in updates) / len(updates) for name in updates[0]}
        means["logprob_gap"] = updates[0]["logprob_gap"]  # after the first update, the policy has rightly moved
        trained = sum(len(minibatch.weights) for minibatch in minibatches)
        return {name: finite(mean) for name, mean in means.items()} | {"lr": lr, "trained_tokens": trained}

    def minibatch(self, rollouts: Rollouts, advantages: Floats, prompts: list[int]) -> Minibatch:
        counted = ~np.isnan(rollouts.rewards) & ~(rollouts.truncated & self.config.mask_truncated)
        shares = token_weights(rollouts.lengths[prompts], counted[prompts])
        # Equal completions are trained once, with their weights summed. Rows without a gradient are left out.
        weights: dict[tuple[Row, float], float] = defaultdict(float)
        logprobs: dict[tuple[Row, float], Floats] = {}
        for prompt, group_shares in zip(prompts, shares, strict=True):
            for completion, advantage, share in zip(
                rollouts.completions[prompt], advantages[prompt], group_shares, strict=True
            ):
                if share and (advantage or self.objective.needs_every_row):
                    key = Row(rollouts.prompts[prompt], completion.tokens), advantage
                    weights[key] += share
                    logprobs[key] = completion.logprobs

        rows = [row for row, _ in weights]
        lengths = [len(row.completion) for row in rows]
        per_token = [
            np.repeat(values, lengths) for values in ([advantage for _, advantage in weights], [*weights.values()])
        ]
        per_token.append(np.concatenate([np.empty(0), *logprobs.values()]))
        advantage, weight, sampled = torch.tensor(np.stack(per_token), dtype=torch.float32, device=self.engine.device)
        return Minibatch(rows, advantage, weight, sampled, self._reference_logprobs(rows))

    def _reference_logprobs(self, rows: list[Row]) -> Tensor | None:
        if self.reference is None:
            return None
        with with_weights(self.engine.model, self.reference):
            return self.engine.within_memory(lambda: self.engine.logprobs(rows, self.config.temperature))

    def gradient(self, batch: Minibatch, on_policy: bool) -> dict[str, float]:
        """Leave the minibatch's gradient in `.grad`. `on_policy`: the weights have not moved since sampling."""
        objective = self.objective
        totals = defaultdict(lambda: torch.zeros((), device=self.engine.device))  # type: ignore[var-annotated]

        def loss(span: slice, logprobs: Tensor, entropy: Tensor | None) -> Tensor:
            old_logprobs = logprobs.detach() if on_policy else batch.sampled_logprobs[span]
            losses, clipped = clipped_loss(logprobs, old_logprobs, batch.advantages[span], objective.eps)
            if batch.reference_logprobs is not None:
                kl = kl_estimate(logprobs, batch.reference_logprobs[span])
                losses = losses + objective.kl_coef * kl
                totals["kl"] += batch.weights[span] @ kl.detach()
            if entropy is not None:
                losses = losses - objective.entropy_coef * entropy
            total = (batch.weights[span] * losses).sum()
            totals["loss"] += total.detach()
            totals["clip_share"] += batch.weights[span] @ clipped.float()
            return total

        for weight in self.weights.values():  # zeros, so that leaving rows out is the same as their adding nothing
            weight.grad = torch.zeros_like(weight)
        logprobs = self.engine.logprobs(batch.rows, self.config.temperature, loss, bool(objective.entropy_coef))
        totals["logprob_gap"] = (logprobs - batch.sampled_logprobs).abs().sum() / max(1, len(logprobs))
        names = ["loss", "clip_share", "logprob_gap"] + (["kl"] if objective.kl_coef else [])
        return {name: float(totals[name]) for name in names}

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {f"weight/{name}": weight for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            state |= {f"{kind}/{name}": value for kind, value in self.optimizer.state.get(weight, {}).items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            kind, _, name = key.partition("/")
            if kind == "weight":
                self.weights[name].copy_(value)
            else:
                self.optimizer.state[self.weights[name]][kind] = value.to(self.engine.device, copy=True)
