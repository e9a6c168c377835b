"""Runs inside the sandbox: a solution, then its tests. It is passed as text, and may use only the standard library.

Only after the last test does it write the token that it was given, so an early exit or a printed message earns nothing.
"""

import ast
import json
import os
import resource
import sys
from typing import Any

_FILE_BYTES = 2**24


def _honest(value: Any) -> Any:
    """Refuse an object that claims to equal anything."""
    if (value == object()) is True:
        raise AssertionError
    return value


def _guarded(tests: str) -> ast.Module:
    tree = ast.parse(tests)
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]:
        guard = ast.Name("__honest__", ast.Load())
        node.left = ast.Call(guard, [node.left], [])
        node.comparators = [ast.Call(guard, [side], []) for side in node.comparators]
    return ast.fix_missing_locations(tree)


def main() -> None:
    job = json.load(sys.stdin)
    verdict, run, write = os.dup(1), exec, os.write
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    limits = {resource.RLIMIT_AS: job["memory"], resource.RLIMIT_FSIZE: _FILE_BYTES, resource.RLIMIT_NOFILE: 64}
    for kind, limit in (limits | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (limit, limit))

    module = sys.modules["solution"] = type(sys)("solution")
    names = vars(module)
    names.update(exit=sys.exit, quit=sys.exit)
    tests = compile(_guarded(job.pop("tests")), "tests", "exec")
    run(compile(job.pop("solution"), "solution", "exec"), names)
    names["__honest__"] = _honest
    run(tests, names)
    write(verdict, job["token"].encode())
    os._exit(0)


if __name__ == "__main__":
    main()
