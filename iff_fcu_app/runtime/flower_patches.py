"""Patches internals of Flower and Ray for the simulation.

pyproject.toml pins Flower's version, and Flower pins Ray's. Each patch checks its target.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

from iff_fcu_app.core.errors import JobError


def lighten_ray() -> None:
    """Keep Ray from starting its autoscaler and its dashboard.

    A private Ray needs neither, and the dashboard's process is the one that would probe for cloud metadata.
    """
    from ray._private.node import Node

    for name in ("start_monitor", "start_api_server"):
        _replace(Node, name, lambda *_, **__: None, called_in=Node.start_head_processes)


def size_pool(workers: int) -> None:
    """Have Flower start this many `workers`. It would otherwise fill a cluster, however few the sites."""
    from flwr.simulation.ray_transport import ray_actor

    _replace(ray_actor, "pool_size_from_resources", lambda _: workers, called_in=ray_actor.BasicActorPool)


def replace_failed_workers() -> None:
    """Have Flower replace a worker that dies or times out, and answer that worker's call with an error.

    Flower would otherwise hand the next calls to a worker that has died, and wait for ever for one that
    hangs.
    """
    import ray
    from flwr.common.constant import ErrorCode
    from flwr.server.superlink.fleet.vce import vce_api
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

    _replace(RayBackend, "process_message", process, called_in=vce_api.worker)


def _replace(owner: Any, name: str, replacement: Callable[..., Any], called_in: Any) -> None:
    """Put `replacement` in the place of `owner`'s function `name`, which the code of `called_in` must call.

    Raises:
        JobError: The function has gone or is no longer called, so that the patch would silently do nothing.
    """
    if not (
        callable(getattr(owner, name, None))
        and re.search(rf"(?<!def )\b{name}\(", inspect.getsource(called_in))
    ):
        raise JobError(
            f"This release of Flower or Ray does not use {name}, which iff-fcu changes. Install the "
            "versions that iff-fcu asks for, or add --set compute.backend=local."
        )
    setattr(owner, name, replacement)
