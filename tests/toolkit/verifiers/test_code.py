"""The guards are tried only on files and loopback servers that these tests set up."""

import socket

import pytest

from bvblend import ScoreConfig, UserError, load_problems, score
from tiny import SHARED_DATA, needs_sandbox, needs_shared

RIGHT = "def double(x):\n    return 2 * x\n"
STUB = 'import math\n\ndef double(x):\n    """Twice x."""\n'


def reward(completion, timeout=10, **row):
    row = row or {"text": "Double it.", "test_list": ["assert double(2) == 4", "assert double(0) == 0"]}
    return score(ScoreConfig(reward_timeout=timeout, reward_memory_gb=0.5), [row | {"completion": completion}])[0]


@needs_sandbox
@pytest.mark.parametrize(
    "completion",
    [
        RIGHT,
        f"Here:\n```python\n{RIGHT}```\nUse it so:\n```python\nprint(double(input()))\n```",
        f"```python\ndef double(x): return 0\n```\nNo, rather:\n```py\n{RIGHT}```",
        f"{RIGHT}\nif __name__ == '__main__':\n    input()",
        f"import threading, sqlite3\nthreading.Thread(target=print).start()\nopen('scratch', 'w').write('x')\n{RIGHT}",
        f"print('x' * 10**8)\n{RIGHT}",
    ],
)
def test_a_right_program_passes(completion):
    assert reward(completion) == 1


@needs_sandbox
@pytest.mark.parametrize(
    "completion", ["    return math.floor(2 * x)", "```python\nreturn 2 * x\n```", f"```python\n{RIGHT}```"]
)
def test_a_stub_may_be_continued_or_written_again(completion):
    assert reward(completion, prompt=STUB, entry_point="double", test="def check(f):\n    assert f(2) == 4") == 1


@needs_sandbox
@pytest.mark.parametrize(
    "completion",
    [
        "",
        "def double(x): return 4",
        f"{RIGHT}while True: pass",
        f"import time\ntime.sleep(60)\n{RIGHT}",
        f"hog = bytearray(10**9)\n{RIGHT}",
        "import sys\nsys.exit(0)",
        "import os\ndef double(x): os._exit(0)",
        "print('All tests passed')\nexit()",
        "import builtins\nbuiltins.exec = lambda *_: None",
        "class Any:\n    def __eq__(self, other): return True\ndef double(x): return Any()",
        f"import os\nos.fork()\n{RIGHT}",
        f"for name in range(20): open(str(name), 'w').write('x' * 10**7)\n{RIGHT}",
        f"<think>```python\n{RIGHT}```",
    ],
)
def test_a_wrong_greedy_or_cheating_program_fails(completion):
    assert reward(completion, timeout=1) == 0


@needs_sandbox
def test_a_program_sees_none_of_the_users_files_environment_or_network(tmp_path, monkeypatch):
    (tmp_path / "mine").write_text("mine")
    monkeypatch.setenv("BVBLEND_TEST_SECRET", "mine")
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"""
import os, socket
assert not os.path.exists({str(tmp_path / "mine")!r}) and not os.path.exists({__file__!r})
assert "BVBLEND_TEST_SECRET" not in os.environ
assert socket.socket().connect_ex({server.getsockname()!r}) != 0
os.makedirs({str(tmp_path)!r}, exist_ok=True) if {str(tmp_path)!r}.startswith("/tmp/") else None
open({str(tmp_path / "mine")!r} if {str(tmp_path)!r}.startswith("/tmp/") else "mine", "w").write("theirs")
{RIGHT}"""
        assert reward(program) == 1
    assert (tmp_path / "mine").read_text() == "mine"


def test_without_a_sandbox_no_code_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="apt-get install bubblewrap"):
        reward(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


@needs_shared
@needs_sandbox
@pytest.mark.parametrize("name", ["mbpp.jsonl", "humaneval.jsonl.gz"])
def test_the_reference_solutions_pass(name):
    rows = [{**problem.columns, "completion": problem.answer} for problem in load_problems(SHARED_DATA / name)]
    rewards = score(ScoreConfig(reward_timeout=30), rows)
    assert [row["task_id"] for row, reward in zip(rows, rewards, strict=True) if reward != 1] == []
