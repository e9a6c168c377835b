"""Notices and progress, on standard error."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LOG_LINES = 5

muted = False  # in a process that another one speaks for


def printable(text: str) -> str:
    """Spell out control characters, so that a prompt or a completion cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    if not muted:
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"Warning: {text}")


@contextmanager
def progress(task: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, note)`. A terminal shows a live bar; a log file gets a line every few seconds."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
    start = printed = monotonic()
    first = done
    with Progress(*columns, console=console, disable=muted or not console.is_terminal, transient=True) as bar:
        shown = bar.add_task(task, total=total, completed=done)

        def advance(count: int, note: str = "") -> None:
            nonlocal done, printed
            done += count
            minutes, seconds = divmod(round((monotonic() - start) * (total - done) / max(done - first, 1)), 60)
            line = "  ".join(filter(None, [f"{task} {done:,}/{total:,}", note, f"{minutes}:{seconds:02} left"]))
            bar.update(shown, completed=done, description=line)
            if not console.is_terminal and monotonic() - printed > _SECONDS_BETWEEN_LOG_LINES:
                printed = monotonic()
                say(line)

        yield advance


def warn_skipped(source: str, reason: str, rows: list[int]) -> None:
    if rows:
        listed = ", ".join(map(str, rows[:10])) + (", ..." if len(rows) > 10 else "")
        warn(f"{source}: skipped {len(rows):,} of its rows, which {reason}: {listed}.")
