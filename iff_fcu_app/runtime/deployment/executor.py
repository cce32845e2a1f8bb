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
    for module in ("timm", "flwr.client"):  # none starts a thread pool or CUDA
        import_module(module)
    gc.freeze()  # so that a child's collections copy no page
    node = RuntimeHttpClient.from_server_address(address, True, None, [])
    forking, options = multiprocessing.get_context("fork"), {"insecure": True, "parent_pid": os.getpid()}
    while True:
        with suppress(httpx.TransportError):  # the SuperNode may be starting
            if token := node.AcquireTask(
                AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
            ).token:
                forking.Process(target=run_clientapp, args=(address, token), kwargs=options).start()
        multiprocessing.active_children()  # which reaps the others
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
