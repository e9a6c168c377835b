"""Filling a template. Every value is escaped, so prompts and completions stay text."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bvblend import storage
from bvblend.report import charts
from bvblend.terminal import printable


def write_page(path: Path, template: str, **values: Any) -> None:
    page = _environment().get_template(template).render(**values)
    with storage.staged(path) as stage:
        stage.write_text(printable(page), encoding="utf-8", errors="replace")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.globals.update(charts=charts)
    environment.filters.update(number=_number, ends=_ends)
    return environment


def _number(value: float | None, form: str = ",.2f") -> str:
    return "–" if value is None else format(value, form)


def _ends(text: str, limit: int) -> str:
    """Long text without its middle: a prompt's question and a completion's answer come last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters …] {text[-limit // 2 :]}"
