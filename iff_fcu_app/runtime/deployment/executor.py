"""Stands in for `flower-superexec` at a site.

Flower gives each message a new process, which must import PyTorch. This imports it once, and forks.
"""

import gc
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from importlib import import_module

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import run_clientapp

POLL_SECONDS = 0.3


def main(address: str) -> None:
    """Take tasks from the SuperNode at `address` for ever, and run each one in a forked process."""
    for module in ("timm", "flwr.client"):  # neither starts a thread pool or CUDA, so forking stays safe
        import_module(module)
    gc.freeze()  # so that a child's collections copy no page
    node = RuntimeHttpClient.from_server_address(address, True, None, [])
    forking = multiprocessing.get_context("fork")
    options = {"insecure": True, "parent_pid": os.getpid()}
    while True:
        with suppress(httpx.TransportError):  # the SuperNode may be starting
            task = node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
            if task.token:
                forking.Process(target=run_clientapp, args=(address, task.token), kwargs=options).start()
        multiprocessing.active_children()  # reaps the children that have ended
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
