"""From what a user names as DATA to tables of numbered rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bvblend.config import DataSettings
from bvblend.errors import UserError, brief, suggestion
from bvblend.problems.arithmetic import arithmetic_rows
from bvblend.problems.files import Rows, file_format, read_file
from bvblend.problems.names import known_columns
from bvblend.terminal import say

_SAMPLE_ROWS = 1000
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
_HUB_NAME = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?::([^@]+))?")
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "metadata.json", "config.json"}


class Table:
    """Rows that can be read once, of which the first are also at hand for choosing columns."""

    def __init__(self, name: str, rows: Iterable[tuple[int, Any]]) -> None:
        self.name = name
        filled = (item for item in rows if any(not is_blank(value) for value in item[1].values()))
        opening = list(islice(filled, _SAMPLE_ROWS))
        if not opening:
            raise UserError(f"{name} has no rows.")
        self.sample = [row for _, row in opening]
        self.columns = list(dict.fromkeys(str(column) for row in self.sample for column in row))
        self.rows: Rows = chain(opening, filled)

    def place(self, number: int) -> str:
        return f"{self.name}, row {number}"


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, list) and not value)


def open_source(source: Any, settings: DataSettings, evaluating: bool) -> Iterator[Table]:
    if not isinstance(source, str):
        yield _in_memory("the given data", source, settings.split, evaluating)
        return
    name, split = source, settings.split
    if "@" in source and not Path(source).expanduser().exists():
        name, _, split = source.rpartition("@")
    path = Path(name).expanduser()

    if name.startswith("builtin:"):
        if name != "builtin:arithmetic":
            raise UserError(f"There is no {name}. Did you mean builtin:arithmetic?")
        split = _choose_split(name, ["train", "test"], split, evaluating)
        yield Table(f"{name}@{split}", enumerate(arithmetic_rows(split), 1))
    elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        yield _in_memory(name, _from_datasets("load_from_disk", str(path)), split, evaluating)
    elif path.exists():
        for file in _files_of(path, split, evaluating) if path.is_dir() else [path]:
            yield Table(str(file), read_file(file, known_columns(settings)))
    elif (hub := _HUB_NAME.fullmatch(name)) and not (file_format(path) or name.startswith(".")):
        yield _in_memory(name, _from_datasets("load_dataset", *hub.groups()), split, evaluating)
    else:
        beside = [str(file) for file in path.parent.glob("*") if file_format(file)] if path.parent.is_dir() else []
        raise UserError(f"There is no file {name}. {suggestion(name, beside)}")


def _from_datasets(loader: str, name: str, *config: str | None) -> Any:
    import datasets

    try:
        return getattr(datasets, loader)(name, *config)
    except Exception as error:  # the Hub, the network and the files each have kinds of their own
        raise UserError(
            f"Cannot load {name} as a file, a folder or a Hub data set (NAME[:CONFIG][@SPLIT]): {brief(error, 300)}"
        ) from error


def _in_memory(name: str, data: Any, split: str | None, evaluating: bool) -> Table:
    if isinstance(data, Mapping) and hasattr(data, "column_names"):  # a DatasetDict
        split = _choose_split(name, list(data), split, evaluating)
        name, data = f"{name}@{split}", data[split]
    if hasattr(data, "with_format"):
        data = data.with_format(None)

    def numbered() -> Rows:
        for number, row in enumerate(data if isinstance(data, Iterable) else [data], 1):
            if not isinstance(row, Mapping):
                raise UserError(f"{name}, row {number} is a {type(row).__name__}. Give a Dataset or a list of dicts.")
            yield number, dict(row)

    return Table(name, numbered())


def _files_of(folder: Path, split: str | None, evaluating: bool) -> list[Path]:
    """A folder's data files. If their names tell splits apart, only one split's: test data must not be trained on."""
    splits: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*")):
        inside = file.relative_to(folder)
        hidden = any(part.startswith((".", "__", "~$")) for part in inside.parts)
        if file.is_file() and file_format(file) and not hidden and file.name not in _NOT_DATA:
            named = _SPLIT_IN_NAME.findall(str(inside).lower()) or ["train"]
            splits.setdefault(named[-1] if named[-1] in ("train", "test") else "validation", []).append(file)
    if not splits:
        raise UserError(f"{folder} holds no JSON Lines, JSON, Parquet, CSV or TSV file.")
    split = _choose_split(str(folder), list(splits), split, evaluating)
    if len(splits) > 1:
        say(f"{folder}: reading only its {split} files. Name another split as {folder}@SPLIT.")
    return splits[split]


def _choose_split(name: str, splits: list[str], split: str | None, evaluating: bool) -> str:
    usual = ["test", "validation"] if evaluating else ["train"]
    for candidate in [split] if split else usual + (splits if len(splits) == 1 else []):
        if candidate in splits:
            return candidate
    raise UserError(f"{name} has no split {split or usual[0]!r}. Name one of {', '.join(splits)} as {name}@SPLIT.")
