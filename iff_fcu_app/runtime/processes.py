"""Supervises processes, so that none outlives the command that needs it, even after `kill -9`."""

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
KEY_LINK = "signing.key"  # beside the lock, a link to the launcher's key
PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def hold_launcher_lock(scratch: Path) -> Iterator[None]:
    """Hold the lock in the folder `scratch` that tells the server that its launcher is alive.

    The system drops the lock when its holder dies. `end_with_launcher` waits for that at the server.
    """
    with (scratch / LOCK).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def has_launcher(scratch: Path) -> bool:
    """Return whether the launcher of the folder `scratch` is still alive."""
    with (scratch / LOCK).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def end_with_launcher(scratch: Path, end: Callable[[], None]) -> None:
    """Start a thread that waits for the launcher's lock to be dropped, deletes `scratch`, and calls `end`.

    Raises:
        OSError: This process cannot see the launcher's folder.
    """
    file = (scratch / LOCK).open()

    def watch() -> None:
        fcntl.flock(file, fcntl.LOCK_SH)
        shutil.rmtree(scratch, ignore_errors=True)
        end()

    threading.Thread(target=watch, daemon=True).start()


def kill_session(leader: int) -> None:
    """Kill every process in the session of the process `leader`, except the caller.

    No process needs a gentle end, because the run folder is whole at every moment.
    """
    deadline = time.monotonic() + 20
    while True:
        members = list(_session_members(leader))
        if not members or time.monotonic() >= deadline:
            return
        for process in members:
            with contextlib.suppress(psutil.Error):  # psutil never signals a process that has reused the id
                process.kill()
        time.sleep(0.02)


def _session_members(leader: int) -> Iterator[psutil.Process]:
    """Yield the living processes in the session of `leader`, except this one."""
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if pid != os.getpid() and os.getsid(pid) == leader:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    yield process


@contextlib.contextmanager
def service(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start the program `command`, with `options` for `subprocess.Popen`, and yield its process.

    The program is asked to end when the block ends, or when this process dies. After the block it has ten
    seconds, and then all that is left of its session is killed.
    """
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
    """Have Linux send this process SIGTERM when its parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
