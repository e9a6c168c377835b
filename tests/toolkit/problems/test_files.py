"""Problem files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import datasets
import pytest

from bvblend import UserError, load_problems
from bvblend.config import DataSettings
from bvblend.problems import files, read_problems, read_prompts
from tiny import write_rows

CLEAN = [('Zoë says "hi", twice; how\nmany?', "025"), ("Half of one?", "1/2"), ("NA", "1.50"), ("Which day?", "None")]
ROWS = [{"question": question, "answer": answer} for question, answer in CLEAN]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("question", "answer"), rows=CLEAN, end="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, **options).writerows([header, *rows])
    return text.getvalue()


def zipped(text):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a.jsonl", text)
    return archive.getvalue()


def read(*sources, **settings):
    return [(problem.text, problem.answer) for problem in load_problems(*sources, **settings)]


def saved(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAME = {
    "a.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "{}\r\n",
    "case.jsonl": JSONL.replace('"question"', '"Question"', 2).replace('"answer"', '"ANSWER"'),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.json.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zip": zipped(JSONL),
    "a [1].csv": table(),
    "a.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": table(";"),
    "excel.csv": "\ufeffsep=;\r\n" + table(";").replace("\n", "\r\n"),
    "title.csv": "Homework, week 3\n,\n\n" + table(header=(" Question", "ANSWER ")),
    "title-word.csv": "Problems\n" + table(";", quoting=csv.QUOTE_ALL),
    "blank.csv": table(rows=[(), CLEAN[0], ("", ""), *CLEAN[1:], (" ",)]),
    "index.csv": table(header=("", "question", "answer", ""), rows=[(n, *row, "") for n, row in enumerate(CLEAN)]),
    "joined.csv": table(rows=CLEAN[:2]) + table(rows=CLEAN[2:]),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, name):
    assert read(saved(tmp_path, name, SAME[name])) == CLEAN


@pytest.mark.parametrize("seed", range(20))
def test_random_text_survives_any_separator(tmp_path, seed):
    generator = random.Random(seed)
    rows = [tuple("a" + "".join(generator.choices('b ,;\t|"\n\\é[{', k=12)) + "z" for _ in "qa") for _ in range(8)]
    assert read(saved(tmp_path, "a.csv", table(generator.choice(",;\t|"), rows=rows))) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "cut', "row 5, column 14 is not JSON"),
        ("a.jsonl", "[1, 2]\n", "row 1 is not an object"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl", "[" * 100_000, "too deeply"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.csv", table().encode("cp1252"), "not UTF-8"),
        ("a.csv", table().encode("utf-16"), "not UTF-8"),
        ("a.csv", "question,answer\nOne, two?,3\n", "row 2 has 3 cells"),
        ("a.csv", 'question,answer\n"One?,3\nTwo?,4\n', "row 2 has a quote"),
        ("a.csv", "question,answer,Answer\na,1,2\n", "more than one column"),
        ("a.csv", "question;answer\nHalf?;0,5\n", "row 2.*--decimal-comma"),
        ("a.csv", "One?,1\nTwo?,2\n", "--prompt-column"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "Cannot read"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "text", "Save it as"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_rightly_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        load_problems(saved(tmp_path, name, content))


def test_a_comma_in_a_number_is_read_as_told(tmp_path):
    file = saved(tmp_path, "a.csv", "question;answer\nHow much?;1,250\n")
    assert read(file, decimal_comma=True)[0][1] == "1.250"
    assert read(file, decimal_comma=False)[0][1] == "1,250"


def test_a_row_past_the_limit_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 1 has more than"):
        load_problems(saved(tmp_path, "a.jsonl", "x" * (files.MAX_ROW_CHARACTERS + 1)))


def test_datasets_in_memory_on_disk_and_as_parquet(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=data, test=data.select([1])).save_to_disk(tmp_path / "both")
    for source in (data, ROWS, tmp_path / "a.parquet", tmp_path / "one", tmp_path / "both", load_problems(ROWS)):
        assert read(source) == CLEAN
    assert read(f"{tmp_path}/both@test", ROWS[:1]) == [CLEAN[1], CLEAN[0]]


def test_a_hub_name_passes_its_config_and_split(monkeypatch):
    asked, data = [], datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=data, test=data.select([1]))
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: asked.append(name) or splits)
    assert (read("openai/gsm8k:main"), read("openai/gsm8k@test")) == (CLEAN, [CLEAN[1]])
    assert asked == [("openai/gsm8k", "main"), ("openai/gsm8k", None)]
    with pytest.raises(UserError, match="Name one of train, test"):
        read("openai/gsm8k", split="dev")


def test_a_folder_never_mixes_test_files_into_training(tmp_path):
    for name, rows in {"train-0.jsonl": ROWS[:2], "train/b.jsonl": ROWS[2:], "my_test.jsonl": ROWS[:1]}.items():
        (tmp_path / "train").mkdir(exist_ok=True)
        write_rows(tmp_path / name, rows)
    saved(tmp_path, ".ipynb_checkpoints/train.jsonl", JSONL)
    assert sorted(read(tmp_path)) == sorted(CLEAN)
    assert len(read_problems(DataSettings(data=tmp_path), evaluating=True)) == 1


def test_a_misspelt_file_is_offered_its_neighbour(tmp_path):
    saved(tmp_path, "train.jsonl", JSONL)
    with pytest.raises(UserError, match=r"Did you mean .*train\.jsonl"):
        load_problems(tmp_path / "trian.jsonl")


def test_the_offline_commands_need_no_gold(tmp_path):
    file = saved(tmp_path, "a.csv", 'Prompt\nOne; or two?\n"Three, four"\n')
    assert read_prompts(DataSettings(data=file))[1] == ["One; or two?", "Three, four"]
