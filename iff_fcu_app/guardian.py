"""A process that starts programs for the launcher, and ends all that they started when the launcher goes.

It learns of the launcher's end from its standard input, so this holds after `kill -9` too.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
POLL_SECONDS = 0.2
GUARDIAN_VARIABLE = "IFF_FCU_GUARDIAN"


class Guardian:
    """The launcher's handle on the process."""

    def __init__(self, scratch: Path, cwd: Path, environment: Mapping[str, str], log: IO[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(scratch)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=cwd,
            env=environment,
            bufsize=0,
            start_new_session=True,  # out of reach of a signal to the launcher's process group
        )
        self._seen: set[psutil.Process] = set()

    def start(self, command: Sequence[str]) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # running() reports it
            self._process.stdin.write(json.dumps(command).encode() + b"\n")

    def running(self) -> bool:
        """False once any of the programs has ended. Notes their processes, in case the guardian is killed."""
        if self._process.poll() is not None:
            return False
        with contextlib.suppress(psutil.Error):
            self._seen.update(psutil.Process(self._process.pid).children(recursive=True))
        return True

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(timeout=30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        _kill(self._seen)


def end_with_guardian() -> None:
    """For the server's process, which would go on if the launcher and the guardian were killed together."""

    def watch(pid: int, scratch: str) -> None:
        with contextlib.suppress(psutil.Error):
            guardian = psutil.Process(pid)
            while guardian.is_running() and guardian.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_SECONDS)
        _clean_up(scratch)
        os._exit(1)

    if GUARDIAN_VARIABLE in os.environ:
        threading.Thread(target=watch, args=json.loads(os.environ[GUARDIAN_VARIABLE]), daemon=True).start()


def _guard(scratch: str) -> None:
    os.environ[GUARDIAN_VARIABLE] = json.dumps([os.getpid(), scratch])
    launcher, programs = os.getppid(), list[subprocess.Popen[bytes]]()
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so none is lost
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    commands = os.fdopen(0, "rb", buffering=0)
    try:
        while os.getppid() == launcher and all(program.poll() is None for program in programs):
            if select.select([commands], [], [], POLL_SECONDS)[0]:
                if not (line := commands.readline()):
                    break
                programs.append(
                    subprocess.Popen(
                        json.loads(line),
                        stdin=subprocess.DEVNULL,
                        preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
                    )
                )
    finally:
        _clean_up(scratch)


def _clean_up(scratch: str) -> None:
    # Nothing needs a gentle end: the run folder is whole at every moment.
    deadline = time.monotonic() + 20
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        _kill(descendants)
        psutil.wait_procs(descendants, timeout=POLL_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil never signals a process that has reused the id
            process.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    _guard(sys.argv[1])
