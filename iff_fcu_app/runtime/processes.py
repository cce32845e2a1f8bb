"""Ties processes to the command that needs them, so that none outlives it, even after `kill -9`."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

LOCK = "launcher.lock"
PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def hold_launcher_lock(scratch: Path) -> Iterator[None]:
    """The launcher's end. The system drops the lock when its holder dies."""
    with (scratch / LOCK).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def end_with_launcher(scratch: Path, end: Callable[[], None]) -> None:
    """The server's end. Raises OSError if it cannot see the launcher's folder."""
    file = (scratch / LOCK).open()

    def watch() -> None:
        fcntl.flock(file, fcntl.LOCK_SH)
        shutil.rmtree(scratch, ignore_errors=True)
        end()

    threading.Thread(target=watch, daemon=True).start()


def kill_session(leader: int) -> None:
    """All but the caller. Nothing needs a gentle end: the run folder is whole at every moment."""
    deadline = time.monotonic() + 20
    while (members := list(_members(leader))) and time.monotonic() < deadline:
        for process in members:
            with contextlib.suppress(psutil.Error):  # psutil never signals a process that has reused the id
                process.kill()
        time.sleep(0.02)


def _members(leader: int) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            ours = pid != os.getpid() and os.getsid(pid) == leader
            if ours and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                yield process


@contextlib.contextmanager
def service(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A program that is asked to end when the block does, or when this process dies."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, preexec_fn=_end_with_parent, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=10)
        kill_session(process.pid)
        process.wait()


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
