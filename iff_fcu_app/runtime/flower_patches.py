"""Patches internals of Flower and Ray for the simulation.

pyproject.toml pins Flower's version, and Flower pins Ray's. Check these patches whenever that pin changes.
"""

import threading
from queue import Queue
from typing import Any


def lighten_ray() -> None:
    """Keep Ray from starting its autoscaler and its dashboard.

    A private Ray needs neither, and each is one more Python process to start.
    """
    from ray._private.node import Node

    for name in ("start_monitor", "start_api_server"):
        setattr(Node, name, lambda *_, **__: None)


def size_pool(workers: int) -> None:
    """Have Flower start this many `workers`. It would otherwise fill a cluster, however few the sites."""
    from flwr.simulation.ray_transport import ray_actor

    ray_actor.pool_size_from_resources = lambda client_resources: workers


def replace_failed_workers() -> None:
    """Have Flower replace a worker that dies or times out, and answer that worker's call with an error.

    Flower would otherwise hand the next calls to a worker that has died, and wait for ever for one that
    hangs.
    """
    import ray
    from flwr.common.constant import ErrorCode
    from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
    from ray.exceptions import GetTimeoutError, RayError, RayTaskError

    from iff_fcu_app.core.messages import SILENT, header_of, pack_failure

    def process(backend: Any, call: Any, context: Any) -> Any:
        worker = backend.pool.pool.pop()
        timeout = header_of(call).settings.compute.timeout
        try:
            outcome = ray.get(worker.run.remote(backend.app_fn, call, "", context), timeout=timeout)
            return outcome[1:]  # the reply and the context, without the node's id
        except RayTaskError:  # the call has raised, and the worker is sound
            raise
        except RayError as error:
            ray.kill(worker)
            worker = backend.pool.create_actor_fn()
            code = SILENT if isinstance(error, GetTimeoutError) else ErrorCode.CLIENT_APP_CRASHED
            return pack_failure("", call, code), context
        finally:
            backend.pool.pool.append(worker)

    setattr(RayBackend, "process_message", process)  # noqa: B010


def dispatch_at_once() -> None:
    """Have Flower queue each call as soon as it is sent, in the order in which the calls were made.

    Flower would otherwise look for new calls ten times a second, and queue them by node.
    """
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.superlink.grid.inmemory_grid import InMemoryGrid

    pushed = threading.Event()
    original_push = InMemoryGrid.push_messages

    def push_and_wake(*arguments: Any) -> Any:
        ids = original_push(*arguments)
        pushed.set()
        return ids

    def dispatch(state: Any, queue: Queue[Any], nodes: Any, stop: threading.Event) -> None:
        while not stop.is_set():
            if pushed.wait(0.1):
                pushed.clear()
                calls = [call for node in nodes for call in state.get_message_ins(node, None)]
                for call in sorted(calls, key=lambda call: call.metadata.created_at):
                    queue.put(call)

    setattr(InMemoryGrid, "push_messages", push_and_wake)  # noqa: B010
    setattr(vce_api, "add_messages_to_queue", dispatch)  # noqa: B010
