"""The `math` verifier. Plain numbers and words are settled here; only the rest goes to Math-Verify."""

import re
from collections.abc import Sequence

from bvblend.answers import after_thinking, marked_answer
from bvblend.config import RewardSettings
from bvblend.records import Reply
from bvblend.verifiers.base import Case, Verifier
from bvblend.verifiers.numbers import DECIMAL, Number, tidy, without_unit
from bvblend.verifiers.workers import Workers

MAX_ANSWER_CHARACTERS = 1000
_CPU_SECONDS = 0.8  # processor time, so that a busy machine does not turn right answers into wrong ones
_WAIT_SECONDS = 30
_MEMORY_GB = 1

_VALUE = re.compile(
    rf"(?<![\w.^_{{/])(?:(?<![\d)] )(?<!\))-)?(?:\d+:\d\d(?: ?[ap]\.?m)?|\d*\\frac\{{\d+\}}\{{\d+\}}"
    rf"|(?:\d+ (?=\d+/))?(?:{DECIMAL})"
    r"(?:[eE][-+]?\d+)?(?:/\d+)?)(?: ?%| (?:hundred|thousand|million|billion|trillion|dozen)\b)?",
    re.ASCII,
)
_PROSE = re.compile(
    r"(?<![\\a-zA-Z{])(?!(?:sin|cos|tan|cot|sec|csc|log|exp|and|abc|xyz)\b)[^\W\d_]{3,}|\b(?:is|it|so)\b"
)
_FORMULA = re.compile(r"(?<!\\)\$\$?(?!\s)([^$\n]+?)(?<![\s\\])\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_REASON = re.compile(
    r"(?<=\S)(?:,? (?:because|since|which|as|when|after|given|(?:in|for|over)(?= \d+ [a-z]))\b"
    r"|; | \((?=[a-z]{2}|[^()]*[-+*=]))"
)
_HEDGE = re.compile(
    r"(?:\d[^\d.]{0,20}\b(?:or|maybe|perhaps|possibly)\b[^\d.]{0,12}|\d(?:,? and|,|;| to)? |\bnot |n't )$"
)
_BOUND = re.compile(r"(?:[<>]=?|\\[lgn]eq?|(?:more|less|greater) than|at (?:least|most)) ?$")
_IN_BASE = re.compile(r"([\dA-F.]+)(?:_\{?(\d+)\}?)?")
_WORDS = re.compile(r"[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*|\(?[A-Z]\)?|[Nn]o")


class MathVerifier(Verifier):
    instruction = r"Put your final answer in \boxed{}."
    answer_format = r"\boxed{{{}}}"

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self.pool = Workers("bvblend.verifiers.symbolic:equivalent", self.workers, _MEMORY_GB, _CPU_SECONDS)

    def score(self, cases: Sequence[Case]) -> list[float]:
        verdicts = [compare(problem.answer or "", final_answer(reply)) for problem, reply in cases]
        open_questions = list(dict.fromkeys(verdict for verdict in verdicts if isinstance(verdict, tuple)))
        # A worker takes as long to start as a hundred checks do.
        results = self.pool.map(open_questions, _WAIT_SECONDS, calls_per_worker=16)
        settled = dict(zip(open_questions, results, strict=True))
        return [float((settled[verdict] if isinstance(verdict, tuple) else verdict) is True) for verdict in verdicts]

    def close(self) -> None:
        self.pool.close()


def final_answer(reply: Reply) -> str:
    """The marked answer; or, in a finished reply that marks none, its last number. Empty if there is no answer."""
    text = after_thinking(reply.text)
    marked = marked_answer(text, reply.truncated)
    # "Answer: She sold 48 in May. Then..." opens the working; it does not end it.
    is_working = marked and not (marked.delimited or marked.opens_with_value) and len(marked.text.split()) > 3
    if marked is None or (is_working and re.search(r"\d", text[marked.end :])):
        return "" if reply.truncated else _from_prose(text.strip()[-MAX_ANSWER_CHARACTERS:], last=True)
    if len(marked.text) > MAX_ANSWER_CHARACTERS:
        return ""
    return marked.text if marked.delimited else _from_prose(marked.text, last=False)


def _from_prose(text: str, last: bool) -> str:
    """The one value that a statement gives, or the last value of a whole reply."""
    if not last:
        text = _REASON.split(text, maxsplit=1)[0]
    plain = tidy(text.strip('"*_ '))
    if "\n" not in text.strip() and not _PROSE.search(without_unit(plain)):
        return plain
    formulas = list(_FORMULA.finditer(text))
    if formulas and not re.search(r"\d", text[formulas[-1].end() :]):
        before, formula = tidy(text[: formulas[-1].start()]), formulas[-1][formulas[-1].lastindex or 0]
        return "" if _doubtful(f"{before} ", last) else formula
    values = list(_VALUE.finditer(plain))
    if not values:
        return plain
    before, after = plain[: values[-1].start()], plain[values[-1].end() :]
    is_part = re.match(r" ?(?:\\(?!\\)|[\^_]|(?:or|and a half)\b)|!\S", after) or re.search(r"\d", after)
    return "" if is_part or _doubtful(before, last) else values[-1][0]


def _doubtful(before: str, last: bool) -> bool:
    """Whether what stands before a value makes it one guess of several, a denial or a bound."""
    several = not last and re.search(r"\d", before) and not before.rstrip().endswith("=")
    return bool(several or _HEDGE.search(before[-50:]) or _BOUND.search(before[-20:]))


def compare(gold: str, answer: str) -> bool | tuple[str, str]:
    """Whether the answer equals the gold; or the two, tidied, if only algebra can tell."""
    gold, answer = tidy(gold), tidy(answer)
    if not answer or _squeezed(gold) == _squeezed(answer):
        return bool(answer)
    if _WORDS.fullmatch(gold):  # as algebra, "east" would equal "seat"
        return gold.strip("()").casefold() == answer.strip("()").casefold()
    if re.match(r"\d+:\d\d ?[ap]", gold, re.IGNORECASE):  # a time of day
        expected, given = (re.sub(r"[ .]", "", text).lower().lstrip("0") for text in (gold, answer))
        return given in (expected, expected[:-2])

    gold, answer = without_unit(gold), without_unit(answer)
    if "_" in gold + answer and (a := _IN_BASE.fullmatch(gold)) and (b := _IN_BASE.fullmatch(answer)):
        return a[1].lstrip("0") == b[1].lstrip("0") and (a[2] == b[2] or None in (a[2], b[2]))
    if number := Number.read(gold):
        # Of "x = 4" or "48 + 24 = 72", the value at the end counts; "x = 3, x = 4" has no one value.
        left, _, right = answer.rpartition("=")
        if not re.search(r"[<>!;]|\\[lgn]eq?\b|\b(?:or|and)\b|=.*,", left):
            if given_number := Number.read(right.strip()):
                return number.accepts(given_number)
        elif left:
            return False
        if _PROSE.search(answer) or re.search(r"\bor\b", answer):
            return False
    return _squeezed(gold) == _squeezed(answer) or (_for_algebra(gold), _for_algebra(answer))


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text)  # the space in "3 1/2" means something


def _for_algebra(text: str) -> str:
    number = Number.read(text)
    if number and not number.rounded and not number.percent:
        return rf"\frac{{{number.value.numerator}}}{{{number.value.denominator}}}"
    return re.sub(r",? \b(?:or|and)\b ", ", ", text)
