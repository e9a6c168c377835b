"""Sampling completions of problems and scoring them, for training and for evaluation alike."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bvblend.config import ModelSettings
from bvblend.engine import Budget, Engine, choose_engine
from bvblend.heap import tune_heap
from bvblend.policy import choose_device
from bvblend.records import Completion, Floats, Problem, Reply, Tokens
from bvblend.terminal import say
from bvblend.tokenization import Tokenization
from bvblend.verifiers.scorer import Scorer, Scores


@dataclass(frozen=True)
class Rollouts:
    problems: Sequence[Problem]  # [prompts]
    prompts: list[Tokens]
    completions: list[list[Completion]]  # [prompts, group]
    replies: list[list[Reply]]
    scores: Scores  # flat, group after group

    @property
    def rewards(self) -> Floats:
        return self.scores.total.reshape(len(self.problems), -1)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([[len(completion.tokens) for completion in group] for group in self.completions])

    @property
    def truncated(self) -> np.ndarray:
        return np.array([[completion.truncated for completion in group] for group in self.completions])

    def records(self) -> Iterator[dict[str, Any]]:
        """A line for each completion, in a form that `bvblend score` reads back."""
        for problem, replies, rewards in zip(self.problems, self.replies, self.rewards.tolist(), strict=True):
            about = {"source": problem.source, "row": problem.row, "prompt": problem.text, "answer": problem.answer}
            about |= {"verifier": problem.verifier}
            for reply, reward in zip(replies, rewards, strict=True):
                yield about | {"completion": reply.text, "truncated": reply.truncated, "reward": finite(reward)}


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    tokenization: Tokenization
    scorer: Scorer

    def roll_out(
        self,
        problems: Sequence[Problem],
        group_size: int,
        temperature: float,
        seed: Sequence[int],
        step: int = 0,
        advance: Callable[[int], None] | None = None,
    ) -> Rollouts:
        prompts, sampling = self.tokenization.encode(problems), self.tokenization.sampling(temperature)
        groups = self.engine.within_memory(lambda: self.engine.sample(prompts, group_size, sampling, seed, advance))
        replies = [[self.tokenization.reply(x, y) for y in group] for x, group in zip(prompts, groups, strict=True)]
        cases = [(problem, reply) for problem, group in zip(problems, replies, strict=True) for reply in group]
        return Rollouts(problems, prompts, groups, replies, self.scorer.score(cases, step))


def start_engine(model: Any, settings: ModelSettings, longest: int) -> Engine:
    """The engine for sequences of at most `longest` tokens, with any budget that the settings give."""
    device, dtype = choose_device(settings)
    budget = Budget.choose(model, dtype, longest)
    given = {name: value for name in vars(budget) if (value := getattr(settings, name, None)) is not None}
    say(f"Model: {settings.model}, on {device.type} in {str(dtype).removeprefix('torch.')}.")
    if device.type == "cpu":
        tune_heap()
    return choose_engine(model, dtype, replace(budget, **given), longest, settings.engine)


def finite(value: float) -> float | None:
    """A number as JSON can hold it."""
    return float(value) if np.isfinite(value) else None
