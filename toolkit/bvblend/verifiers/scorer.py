"""The reward of a run: which verifiers apply, what they add to the prompt, and their weighted sum."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bvblend.config import RewardSettings, name_of
from bvblend.errors import UserError, suggestion
from bvblend.records import Floats, Problem
from bvblend.terminal import say, warn
from bvblend.verifiers.base import Case, Verifier
from bvblend.verifiers.choice import ChoiceVerifier
from bvblend.verifiers.code import CodeVerifier
from bvblend.verifiers.exact import ExactVerifier
from bvblend.verifiers.formats import requested_format
from bvblend.verifiers.functions import FunctionVerifier
from bvblend.verifiers.math import MathVerifier

VERIFIERS: dict[str, type[Verifier]] = {
    "math": MathVerifier,
    "choice": ChoiceVerifier,
    "exact": ExactVerifier,
    "code": CodeVerifier,
}


@dataclass(frozen=True)
class Scores:
    total: Floats  # [cases]; NaN where any part is missing
    parts: dict[str, Floats]  # each reward by its name, before weighting
    correct: np.ndarray  # [cases], by the first built-in verifier, or else by the first function giving 1 or more

    @classmethod
    def joined(cls, pieces: Sequence["Scores"]) -> "Scores":
        parts = {name: np.concatenate([piece.parts[name] for piece in pieces]) for name in pieces[0].parts}
        return cls(np.concatenate([x.total for x in pieces]), parts, np.concatenate([x.correct for x in pieces]))


class Scorer:
    """Use it in a `with` block, which ends its workers."""

    def __init__(self, settings: RewardSettings) -> None:
        self.settings = settings
        rewards = settings.reward or ["auto"]
        self.weights = settings.reward_weights or [1.0] * len(rewards)
        self.names: list[str] = []
        self.functions: dict[str, FunctionVerifier] = {}
        self.started: dict[str, Verifier] = {}
        self.warned: set[str] = set()
        for reward in rewards:
            name, built_in = name_of(reward), reward in ("auto", *VERIFIERS)
            if isinstance(reward, str) and not built_in and ".py:" not in reward:
                raise UserError(
                    f"The reward {reward!r} is not {', '.join(VERIFIERS)} or FILE.py:FUNC. "
                    + suggestion(reward, VERIFIERS)
                )
            if built_in and name in self.names:
                raise UserError(f"The reward {name!r} is given twice. Use --reward-weights to make it count for more.")
            if not built_in:
                name += f"#{len(self.names) + 1}" if name in (*self.names, "auto", *VERIFIERS) else ""
                self.functions[name] = FunctionVerifier(settings, reward)
            self.names.append(name)
        self.built_in = [name for name in self.names if name not in self.functions]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for verifier in (*self.started.values(), *self.functions.values()):
            verifier.close()

    def verifier(self, name: str, problem: Problem) -> Verifier:
        if name in self.functions:
            return self.functions[name]
        name = problem.verifier if name == "auto" else name
        if name not in self.started:
            self.started[name] = VERIFIERS[name](self.settings)
        return self.started[name]

    def can_score(self, problem: Problem) -> bool:
        kinds = [problem.verifier if name == "auto" else name for name in self.built_in]
        return all(problem.tests if kind == "code" else problem.answer is not None for kind in kinds)

    def announce(self, problems: Sequence[Problem]) -> None:
        chosen = Counter(problem.verifier for problem in problems)
        mixed = ", ".join(f"{name} for {count:,} rows" for name, count in chosen.most_common())
        auto = f"{mixed if len(chosen) > 1 else next(iter(chosen))} (chosen from the data)"
        terms = [auto if name == "auto" else name for name in self.names]
        weighted = (
            term if weight == 1 else f"{weight:g} x {term}" for term, weight in zip(terms, self.weights, strict=True)
        )
        say(f"Reward: {' + '.join(weighted)}.")

    def posed(self, problem: Problem) -> Problem:
        """The problem as the model is shown it: with a line on how to answer, unless its prompt has one."""
        instruction = self.settings.instruction
        if instruction is None and self.built_in and requested_format(problem) is None:
            instruction = self.verifier(self.built_in[0], problem).instruction
        if not instruction:
            return problem
        *earlier, last = problem.messages
        return replace(problem, messages=(*earlier, last | {"content": f"{last['content'].rstrip()}\n\n{instruction}"}))

    def score(self, cases: Sequence[Case], step: int = 0) -> Scores:
        for function in self.functions.values():
            function.step = step
        parts = {name: self.score_part(name, cases) for name in self.names}
        for name, rewards in parts.items():
            if name not in self.warned and (missing := np.flatnonzero(np.isnan(rewards))).size:
                self.warned.add(name)
                warn(f"{name} gave no reward, or timed out, on {cases[missing[0]][0].place}. Such rows are left out.")
        total = np.sum([weight * part for weight, part in zip(self.weights, parts.values(), strict=True)], axis=0)
        return Scores(total, parts, correct=parts[(self.built_in or self.names)[0]] >= 1)

    def rewards_of(self, cases: Sequence[Case]) -> list[float | None]:
        """Each case's total, or None if it has no gold or got no reward."""
        usable = [index for index, (problem, _) in enumerate(cases) if self.can_score(problem)]
        rewards = np.full(len(cases), np.nan)
        rewards[usable] = self.score([cases[index] for index in usable]).total
        return [None if np.isnan(reward) else reward for reward in rewards.tolist()]

    def score_part(self, name: str, cases: Sequence[Case]) -> Floats:
        shares: dict[Verifier, list[int]] = {}
        for index, (problem, _) in enumerate(cases):
            shares.setdefault(self.verifier(name, problem), []).append(index)
        rewards = np.empty(len(cases))
        for verifier, indices in shares.items():
            rewards[indices] = verifier.score([cases[index] for index in indices])
        return rewards
