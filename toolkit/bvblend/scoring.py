"""Scoring completions that a user already has. No model is loaded."""

from dataclasses import replace
from typing import Any

from bvblend.config import ScoreConfig
from bvblend.problems import read_completions
from bvblend.terminal import warn
from bvblend.verifiers.golds import no_gold
from bvblend.verifiers.scorer import VERIFIERS, Scorer


def score(config: ScoreConfig, rows: Any = None) -> list[float | None]:
    """A reward for each row of `rows`, or else of `config.data`, in order. None where there is no gold or no reward."""
    cases = []
    for problem, reply in read_completions(config, rows):
        named = [problem.columns.get(column) for column in ("verifier", "reward")]
        verifier = next((name for name in named if isinstance(name, str) and name in VERIFIERS), problem.verifier)
        cases.append((replace(problem, verifier=verifier), reply))

    with Scorer(config) as scorer:
        usable = [index for index, (problem, _) in enumerate(cases) if scorer.can_score(problem)]
        if not usable:
            raise no_gold(cases[0][0])
        if len(usable) < len(cases):
            first = next(problem for problem, _ in cases if not scorer.can_score(problem))
            warn(
                f"{len(cases) - len(usable):,} of the rows have no gold, and so no reward. The first is {first.place}."
            )
        scorer.announce([cases[index][0] for index in usable])
        return scorer.rewards_of(cases, usable)
