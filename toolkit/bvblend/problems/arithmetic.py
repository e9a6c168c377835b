"""`builtin:arithmetic`: generated problems in six families, with training and held-out sets that share none."""

import random
from collections.abc import Iterator
from itertools import combinations, combinations_with_replacement, product

FAMILIES = 6
_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Fay")
_THINGS = ("apples", "coins", "books", "marbles")
_PER_FAMILY = {"train": 120, "test": 24}
_HELD_OUT_SHARE = 0.25

# The wordings of one problem and its answer. They stay on one side of the split, so 3 + 4 never gives away 4 + 3.
Fact = tuple[list[str], int]


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    """The `train` or the `test` set. Both are the same on every call."""
    generator = random.Random(0)
    rows = []
    for family, found in _families().items():
        facts = list(found)
        generator.shuffle(facts)
        cut = int(len(facts) * _HELD_OUT_SHARE)
        chosen = facts[:cut] if split == "test" else facts[cut:]
        problems = [(question, answer) for questions, answer in chosen for question in questions]
        for question, answer in random.Random(family).sample(problems, min(len(problems), _PER_FAMILY[split])):
            rows.append(
                {"question": f"{question} Reply with the number only.", "answer": str(answer), "family": family}
            )
    generator.shuffle(rows)
    return rows


def _families() -> dict[str, Iterator[Fact]]:
    digits, two_digits = range(10), range(10, 100)
    return {
        "one-digit sum": (
            (_both("What is the sum of {} and {}?", a, b), a + b) for a, b in combinations_with_replacement(digits, 2)
        ),
        "one-digit product": (
            (_both("What is the product of {} and {}?", a, b), a * b)
            for a, b in combinations_with_replacement(digits, 2)
        ),
        "two-digit sum": ((_both("Add {} and {}.", a, b), a + b) for a, b in combinations(two_digits, 2)),
        "larger number": ((_both("What is the larger of {} and {}?", a, b), b) for a, b in combinations(two_digits, 2)),
        "next number": (([f"What number comes right after {a}?"], a + 1) for a in range(1, 200)),
        "word problem": ((_stories(a, b), a - b) for b, a in combinations(range(1, 13), 2)),
    }


def _both(template: str, a: int, b: int) -> list[str]:
    return sorted({template.format(a, b), template.format(b, a)})


def _stories(had: int, gave: int) -> list[str]:
    return [
        f"{name} has {had} {things} and gives away {gave}. How many are left?"
        for name, things in product(_NAMES, _THINGS)
    ]
