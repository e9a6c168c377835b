"""The `exact` verifier: the same text, apart from letter case, spacing and the punctuation around it."""

import re
import unicodedata
from collections.abc import Sequence

from bvblend.answers import after_thinking, marked_answer
from bvblend.verifiers.base import Case, Verifier


class ExactVerifier(Verifier):
    instruction = "Put your final answer between <answer> and </answer>."
    answer_format = "<answer>{}</answer>"

    def score(self, cases: Sequence[Case]) -> list[float]:
        rewards = []
        for problem, reply in cases:
            text = after_thinking(reply.text)
            marked = marked_answer(text, reply.truncated)
            answers = ([marked.text] if marked else []) + ([] if reply.truncated else [text])
            rewards.append(float(canonical(problem.answer or "") in map(canonical, filter(None, answers))))
        return rewards


def canonical(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).casefold().replace("’", "'").split())
    text = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", text)
    quotes = "\"'`“”‘ "
    bare = text.rstrip(".!。" + quotes).lstrip(quotes)
    bare = bare.strip("*").rstrip(".!。") if bare.startswith("*") and bare.endswith("*") else bare
    return bare or text
