"""Problems, from the files and data sets that users already have."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bvblend.config import DataSettings, ScoreConfig
from bvblend.errors import UserError
from bvblend.problems.cells import cell, reply_of
from bvblend.problems.columns import Layout
from bvblend.problems.rows import problems_of, prompt_of
from bvblend.problems.sources import Table, open_source
from bvblend.records import Problem, Reply
from bvblend.terminal import say, warn_skipped


def load_problems(*sources: Any, **settings: Any) -> list[Problem]:
    """Read files, folders, Hub data sets, `Dataset`s or lists of dicts. The settings are those of `DataSettings`.

    A source with no column of gold answers gives problems whose `.answer` is None.
    """
    return read_problems(DataSettings(**settings), list(sources) or None)


def read_problems(settings: DataSettings, given: Any = None, evaluating: bool = False) -> list[Problem]:
    """The problems in `given`, or else in `settings.data`, with unusable rows skipped and counted."""
    problems: list[Problem] = []
    for source in _sources(settings.data if given is None else given):
        if isinstance(source, Sequence) and source and isinstance(source[0], Problem):
            problems += source
            continue
        for table in open_source(source, settings, evaluating):
            layout = Layout.find(table, settings)
            read = problems_of(table, layout, settings)
            warn_skipped(table.name, "have no prompt", [p.row for p in read if not p.text])
            read = [p for p in read if p.text]
            if layout.answer and not layout.tests:
                warn_skipped(table.name, "have no gold answer", [p.row for p in read if p.answer is None])
                read = [p for p in read if p.answer is not None]
            problems += _announced(table, layout, read)
    return problems


def read_prompts(settings: DataSettings) -> tuple[list[str], list[str]]:
    """The names of the sources, and the text of each task. It needs no gold, and keeps nothing else of a row."""
    names, texts = [], []
    for source in _sources(settings.data):
        for table in open_source(source, settings, evaluating=False):
            layout = Layout.find(table, settings, with_answer=False)
            read = [(number, prompt_of(row, layout, table.place(number)).text) for number, row in table.rows]
            warn_skipped(table.name, "have no prompt", [number for number, text in read if not text])
            names.append(table.name)
            texts += _announced(table, layout, [text for _, text in read if text])
    return names, texts


def read_completions(settings: ScoreConfig, given: Any = None) -> list[tuple[Problem, Reply]]:
    """Every row's problem, which needs no prompt, and its completion."""
    cases = []
    for source in _sources(settings.data if given is None else given):
        for table in open_source(source, settings, evaluating=True):
            layout = Layout.for_scoring(table, settings)
            column = str(layout.completion)
            for problem in _announced(table, layout, problems_of(table, layout, settings)):
                text = reply_of(cell(problem.columns, column), problem.place, column)
                cases.append((problem, Reply(text, str(cell(problem.columns, "truncated")).lower() in ("true", "1"))))
    return cases


def _announced(table: Table, layout: Layout, items: list[Any]) -> list[Any]:
    if not items:
        raise UserError(f"{table.name} has no usable row ({layout}). Check --prompt-column and --answer-column.")
    say(f"{table.name}: {len(items):,} rows; {layout}.")
    return items


def _sources(given: Any) -> Iterator[Any]:
    """Tell a list of sources from one source that is a list of rows."""
    if isinstance(given, list | tuple) and not given:
        raise UserError("No data was given. Name a file, a folder, a Hub data set or builtin:arithmetic.")
    if not isinstance(given, list | tuple) or _is_row(given[0]):
        yield os.fspath(given) if isinstance(given, os.PathLike) else given
    else:
        for source in given:
            yield from _sources(source)


def _is_row(item: Any) -> bool:
    return isinstance(item, Problem) or (isinstance(item, Mapping) and not hasattr(item, "column_names"))
