"""Finding the final answer in a text: a model's completion, or a worked solution that serves as the gold.

Every pattern here runs in time linear in the text, since it runs in the main process.
"""

import re
from dataclasses import dataclass, replace
from itertools import takewhile

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# What may stand between two boxes that give one answer together, such as two roots or a row of guesses.
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ,;]|\\q?quad|\\text\{|\}|and|or|maybe|perhaps|[a-z](?:_\d)? ?=)*+")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+([^\n]*)")
_MORE_HASHES = re.compile(r"#{4,}+")
_JSON_FIELD = re.compile(r'"(?:final_?)?answer"\s?:\s?(?:"([^"]{0,1000})"|([-\w.]{1,1000})(?=\s?[,}]))', re.IGNORECASE)
_HEADING = re.compile(r"(?:\d+[.)] +)?[*_]*[^\W\d]")
_PHRASE = re.compile(
    r"""(?: \banswer(?:\ to\ (?:the|this)\ (?:question|problem))?["*_]{0,3}\ {0,2}
            (?: (?:is|are|would\ be|will\ be|should\ be|must\ be)\b[*_]{0,2}\ ?:? | [:=] | (?=\n) )
          | ^(?-i:A):
          | 答案\ ?[是为為:：]{1,2}
        )(?:[*_]{1,3}(?=\s))?\s*+""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_STATEMENT = re.compile(r"\\\[.{0,1000}?\\\]|\$\$.{0,1000}?\$\$|[^\n]*?(?=(?<![ap]\.m)\.\s|。|\n|\Z)", re.DOTALL)
_OPENS_WITH_VALUE = re.compile(r"[*_]{0,2}(?:[-+$\\(]|\d|[A-J][.)]?[*_]{0,2}$)")


@dataclass(frozen=True)
class Marked:
    """A final answer that the text marks as such. It is empty if the mark is there and the answer is not."""

    text: str
    delimited: bool  # by a box, tags or quotes; otherwise it is the rest of a sentence, and may hold other words
    end: int  # where it ends in the whole text

    @property
    def opens_with_value(self) -> bool:
        return bool(_OPENS_WITH_VALUE.match(self.text))


def after_thinking(text: str) -> str:
    """The reply without its think blocks. One that is never closed runs to the end."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def marked_answer(text: str, truncated: bool = False) -> Marked | None:
    """The last marked answer: in a box, in `<answer>` tags, in JSON, after `####`, or after "the answer is"."""
    marks = filter(None, (_boxed(text), _tagged(text), _in_json(text), _hashed(text, truncated)))
    answer = max(marks, key=lambda mark: mark.end, default=None)
    for phrase in reversed(list(_PHRASE.finditer(text, answer.end if answer else 0))[-8:]):
        statement = _STATEMENT.match(text, phrase.end())
        assert statement is not None
        if truncated and text[statement.end() :] in ("", "."):  # "The answer is 7" may be the start of 72
            continue
        # After a box, "this answer is consistent with..." is a remark, and "the answer is 9" a correction.
        stated = Marked(statement[0].strip(), False, statement.end())
        if stated.text and (answer is None or stated.opens_with_value):
            return stated
    return answer


def gold_answer(text: str, worked: bool = False) -> str | None:
    """The final answer of a gold, as written. A `worked` solution of several lines has one only if it marks it."""
    if worked or "####" in text or "\\boxed" in text or "<answer>" in text:
        if marked := marked_answer(text.rpartition("</think>")[2]):
            return (marked.text if marked.delimited else marked.text.removesuffix(".")) or None
        if "\n" in text.strip() or len(text) > 100:
            return None
    return text.strip() or None


def _boxed(text: str) -> Marked | None:
    boxes: list[str] = []
    end = 0
    for box in _BOX.finditer(text):
        if box.start() < end:
            continue
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            boxes = []
        content, end = _argument(text, box.end())
        if not content:
            boxes = []
        boxes.append(_BOX.sub("", content))
    return _together(boxes, end) if boxes else None


def _together(answers: list[str], end: int) -> Marked:
    return Marked(", ".join(filter(None, dict.fromkeys(answers))), True, end)


def _argument(text: str, start: int) -> tuple[str, int]:
    """A LaTeX command's argument and where it ends. It is empty if its brace is never closed."""
    if not text[start : start + 4].lstrip().startswith("{"):
        bare = re.match(r" ([^\s$]+)", text[start : start + 100])
        return (bare[1], start + bare.end()) if bare else ("", start)
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].lstrip()[1:].strip(), brace.end()
    return "", len(text)


def _tagged(text: str) -> Marked | None:
    *earlier, last = text.split("<answer>")
    if not earlier:
        return None
    content, closed, rest = last.partition("</answer>")
    if not closed:
        return Marked("", True, len(text))
    end = len(text) - len(rest)
    adjacent = (piece.partition("</answer>") for piece in reversed(earlier[1:]))
    if others := [x.strip() for x, _, _ in takewhile(lambda x: x[1] and _BETWEEN_BOXES.fullmatch(x[2]), adjacent)]:
        return _together([*others, content.strip()], end)
    return replace(marked_answer(content) or Marked(content.strip(), True, 0), end=end)


def _in_json(text: str) -> Marked | None:
    fields = list(_JSON_FIELD.finditer(text))
    return (
        Marked((fields[-1][1] or fields[-1][2] or "").replace("\\\\", "\\"), True, fields[-1].end()) if fields else None
    )


def _hashed(text: str, truncated: bool) -> Marked | None:
    last = len(text.rstrip())
    for line in reversed(list(_HASHES.finditer(text))):
        content = _MORE_HASHES.split(line[1])[-1].strip()
        is_heading = line.end() < last and len(content) > 1 and _HEADING.match(content)  # Markdown's, as "#### Step 2"
        if content and not is_heading and not (truncated and line.end() == len(text)):
            return replace(marked_answer(content) or Marked(content, False, 0), end=line.end())
    return None
