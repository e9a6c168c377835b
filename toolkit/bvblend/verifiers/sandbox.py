"""Running model-written Python under bubblewrap: no network, no files or environment of the user's, one process."""

import errno
import json
import os
import platform
import secrets
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from bvblend.errors import UserError, brief

_SCRATCH_BYTES = 2**26
_ADVICE = "On Debian or Ubuntu, run `sudo apt-get install bubblewrap`; in a container, also allow user namespaces."

# For each machine: its audit architecture, the number of `clone`, and the calls to refuse. Those are `fork`, `vfork`
# and `clone3`; `unshare`; and `shmget`, `msgget` and `memfd_create`, whose memory no limit would count.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 56, [57, 58, 435, 272, 29, 68, 319]),
    "aarch64": (0xC00000B7, 220, [435, 97, 194, 186, 279]),
}


class Sandbox:
    def __init__(self, seconds: float, memory_gb: float) -> None:
        bubblewrap = shutil.which("bwrap")
        if bubblewrap is None or platform.machine() not in _SYSTEM_CALLS:
            raise UserError(f"Model-written code runs only in a sandbox, which needs Linux and bubblewrap. {_ADVICE}")
        self.seconds, self.memory = seconds, int(memory_gb * 1e9)
        self.running: set[subprocess.Popen[bytes]] = set()

        python = Path(sys.executable).resolve()
        libraries = [
            "/lib",
            "/lib64",
            "/usr/lib",
            "/usr/lib64",
            "/etc/ld.so.cache",
            f"{sys.base_prefix}/{sys.platlibdir}",
        ]
        self.command = [bubblewrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        self.command += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        for path in [*libraries, str(python)]:
            self.command += ["--ro-bind-try", path, path]
        self.command += ["--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"]
        self.python = [str(python), "-S", "-s", "-B", "-c", Path(__file__).with_name("harness.py").read_text()]

        passed, complaint = self._run("", "", seconds=60)
        if not passed:
            raise UserError(f"The sandbox for model-written code does not start: {brief(complaint)}. {_ADVICE}")

    def passes(self, solution: str, tests: str) -> bool:
        return self._run(solution, tests, self.seconds)[0]

    def _run(self, solution: str, tests: str, seconds: float) -> tuple[bool, str]:
        token = secrets.token_hex(16)
        job = json.dumps({"solution": solution, "tests": tests, "token": token, "memory": self.memory})
        # The output goes to a file, whose size the harness limits.
        with tempfile.TemporaryFile() as rules, tempfile.TemporaryFile() as output:
            os.pwrite(rules.fileno(), _seccomp_rules(), 0)
            with subprocess.Popen(
                [*self.command, "--seccomp", str(rules.fileno()), *self.python],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[rules.fileno()],
                env={"PYTHONHASHSEED": "0", "LC_ALL": "C.UTF-8"},
                start_new_session=True,
            ) as process:
                self.running.add(process)
                try:
                    process.communicate(job.encode(), timeout=seconds)
                except subprocess.TimeoutExpired:
                    process.kill()
                finally:
                    self.running.discard(process)
            written = os.pread(output.fileno(), 4096, 0).decode(errors="replace")
        return written.endswith(token), written

    def close(self) -> None:
        for process in list(self.running):
            process.kill()


def _seccomp_rules() -> bytes:
    """A filter that allows threads and no new process. RLIMIT_NPROC would not do: it does not bind root."""
    architecture, clone, refused = _SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_at_least, if_any_bit, finish = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (finish, 0, 0, 0x7FFF0000), (finish, 0, 0, 0x00050000 | errno.ENOSYS)
    x32_calls, clone_thread = 0x40000000, 0x10000
    # (operation, steps to skip if true, steps to skip if false, operand); offsets are into `struct seccomp_data`.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, x32_calls), refuse]
    for number in refused:
        program += [(if_equal, 0, 1, number), refuse]
    program += [(if_equal, 0, 3, clone), (load, 0, 0, 16), (if_any_bit, 1, 0, clone_thread), refuse, allow]
    return b"".join(struct.pack("HBBI", *step) for step in program)
