"""The `code` verifier: the program in the reply must pass the problem's tests, in the sandbox."""

import re
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from bvblend.answers import after_thinking
from bvblend.config import RewardSettings
from bvblend.records import Problem, Reply
from bvblend.verifiers.base import Case, Verifier
from bvblend.verifiers.sandbox import Sandbox

_FENCE = re.compile(r"```[\w+ -]{0,20}\r?\n|```")
_DEFINITION = re.compile(r"^[ \t]{0,16}(?:def|class) +(\w+)", re.MULTILINE)


class CodeVerifier(Verifier):
    instruction = "Give the whole solution in one ```python code block."
    answer_format = "```python\n{}\n```"

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self.sandbox = Sandbox(settings.reward_timeout, settings.reward_memory_gb)
        # bubblewrap dies with the thread that started it, so these threads outlive each batch.
        self.threads = ThreadPoolExecutor(self.workers)

    def score(self, cases: Sequence[Case]) -> list[float]:
        jobs = [(program(problem, reply), problem.tests) for problem, reply in cases]
        runs = {job: self.threads.submit(self.sandbox.passes, *job) for job in dict.fromkeys(jobs) if job[0]}
        return [float(job in runs and runs[job].result()) for job in jobs]

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.sandbox.close()


def program(problem: Problem, reply: Reply) -> str:
    """The last code block that defines something the tests use, or the whole reply if it has no block."""
    text = after_thinking(reply.text)
    pieces = _FENCE.split(text)
    blocks = pieces[1 : -1 if reply.truncated else None : 2]  # a block that the token limit cut is no answer
    if not reply.truncated and not any(map(str.strip, blocks)):
        blocks = pieces[:1]
    used = set(re.findall(r"\w+", problem.tests))
    defining = [block for block in blocks if used & set(_DEFINITION.findall(block))]
    code = next(reversed(defining), blocks[0] if blocks else "")
    if not code.strip():
        return ""
    if not problem.stub:
        return textwrap.dedent(code)
    # After a stub, the code may be the rest of its function, indented or not, or that function written again.
    is_bare_body = re.search(r"^return\b", code, re.MULTILINE)
    return f"{problem.stub}\n{textwrap.indent(code, '    ') if is_bare_body else code}"
