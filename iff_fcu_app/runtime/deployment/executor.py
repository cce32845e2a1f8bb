"""Stands in for `flower-superexec` at a site, and runs only the code that the site has approved.

Flower gives each message a new process, which must import PyTorch. This imports it once, and forks.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.3


class NotApprovedError(Exception):
    """The server has sent code that the site has not approved."""


def main(address: str, secret_file: Path, log: Path, approved: Collection[str]) -> None:
    """Take tasks from a SuperNode for ever, and run each one in a forked process.

    Args:
        address: The SuperNode's address on loopback.
        secret_file: The file with the secret that the SuperNode asks for.
        log: The site's log, which gets a line for any code that is refused.
        approved: The digests of the code that may run.
    """
    for module in ("timm", "flwr.client"):  # neither starts a thread pool or CUDA, so forking stays safe
        import_module(module)
    runner = import_module("flwr.supernode.runtime.run_clientapp")
    _guard(runner, log, approved)
    gc.freeze()  # so that a child's collections copy no page
    login = SuperExecAuthHttpInterceptor(
        master_secret=secret_file.read_bytes(), protected_methods={"/flwr.proto.Runtime/AcquireTask"}
    )
    node = RuntimeHttpClient.from_server_address(address, True, None, [login])
    forking = multiprocessing.get_context("fork")
    options = {"insecure": True, "parent_pid": os.getpid()}
    while True:
        with suppress(httpx.TransportError):  # the SuperNode may be starting
            task = node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
            if task.token:
                forking.Process(target=_run_task, args=(runner, address, task.token, options)).start()
        multiprocessing.active_children()  # reaps the children that have ended
        time.sleep(POLL_SECONDS)


def _run_task(runner: Any, address: str, token: str, options: dict[str, Any]) -> None:
    """Run one task in a forked process, which Linux kills if the executor dies."""
    # Flower would only interrupt the task, and one that waits for a message's arrays outlasts that.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    runner.run_clientapp(address, token, **options)


def _guard(runner: Any, log: Path, approved: Collection[str]) -> None:
    """Have Flower's `runner` unpack only an `approved` bundle, and load the app from no other folder."""
    bundle_digest = runpy.run_path(str(Path(__file__).with_name("code_digest.py")))["bundle_digest"]
    install, project_dir = runner.install_from_fab, runner.get_project_dir
    if not {"install_from_fab", "get_project_dir"} <= set(runner.run_clientapp.__code__.co_names):
        sys.exit("This release of Flower loads apps in another way, so no code could be checked.")
    installed: list[Path] = []

    def checked_install(bundle: bytes, **options: Any) -> None:
        digest = bundle_digest(bundle)
        if digest not in approved:
            time_now = datetime.now(UTC).isoformat(timespec="seconds")
            with log.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"time": time_now, "event": "refused code", "digest": digest}) + "\n")
            raise NotApprovedError(
                f"The site has not approved the code with the digest {digest}. Install the same release on "
                "both machines, or have the site add that digest to approved-code in its node.toml."
            )
        installed.append(install(bundle, **options).resolve())

    def checked_project_dir(*names: str) -> Path:
        folder: Path = project_dir(*names)
        if folder.resolve() not in installed:
            raise NotApprovedError("The job names another app than the one that it has sent.")
        return folder

    runner.install_from_fab, runner.get_project_dir = checked_install, checked_project_dir


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
