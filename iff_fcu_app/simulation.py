"""Runs a simulated job in its own process: it starts Ray, and Flower's Simulation Runtime with our two apps.

docs/deployment.md says why this calls the deprecated `run_simulation`.
"""

import gc
import json
import logging
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.events import note, reporting
from iff_fcu_app.runtime import flower_patches, processes
from iff_fcu_app.runtime.environment import ALLOCATOR, OFFLINE
from iff_fcu_app.runtime.resources import Resources

# Messages go from process to process, and never into the object store, which Ray may spill to a disk.
UNSTORED = dict.fromkeys(
    ("RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit", "RAY_max_grpc_message_size"),
    str(2**31 - 1),
)
SMALLEST_OBJECT_STORE = 80_000_000


def main(run_config: dict[str, str]) -> None:
    """Simulate the job that `run_config` describes. The process ends when its launcher does."""
    scratch = Path(run_config["launcher"])
    processes.end_with_launcher(scratch, _kill_simulation)
    resources = Resources.of_job()
    assert resources
    os.environ.update(UNSTORED)  # before Ray's import, which reads them
    gc.disable()  # imports make no garbage
    import_module("ray")
    # Ray's start is mostly a wait for other processes, so the slow imports run in the meantime.
    with ThreadPoolExecutor() as background:
        imports = background.submit(_import_server)
        with reporting(str(scratch)):
            workers = _attach_to_cluster(resources) if resources.address else _start_private_ray(resources)
        imports.result()
    gc.freeze()
    gc.enable()

    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from iff_fcu_app import client_app, server_app

    with reporting(str(scratch)):
        if resources.address:
            flower_patches.size_pool(workers)
        flower_patches.replace_failed_workers()
    logging.getLogger("flwr").addFilter(lambda record: "`run_simulation`" not in record.getMessage())
    server = ServerApp()

    @server.main()
    def run_server(grid: Grid, context: Context) -> None:
        server_app.run_server_job(grid, dict(run_config))

    shares: dict[str, Any] = {"num_cpus": resources.cpus_each, "num_gpus": resources.gpus_each}
    run_simulation(server, client_app.app, resources.sites, backend_config={"client_resources": shares})


def _import_server() -> None:
    import_module("flwr.simulation")
    import_module("iff_fcu_app.server_app")


def _start_private_ray(resources: Resources) -> int:
    """Start Ray on this machine, and return the number of workers."""
    import ray

    flower_patches.lighten_ray()
    ray.init(
        "local",
        num_cpus=resources.workers,  # it starts a process for each CPU that it is told of
        num_gpus=resources.gpus,
        object_store_memory=SMALLEST_OBJECT_STORE,
        include_dashboard=False,
    )
    return resources.workers


def _attach_to_cluster(resources: Resources) -> int:
    """Attach to the user's Ray cluster, and return the number of workers that fit on it."""
    import ray

    passed_on = {name: os.environ[name] for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", *ALLOCATOR)}
    variables = OFFLINE | UNSTORED | passed_on
    try:
        ray.init(
            resources.address,
            runtime_env={"working_dir": str(Path.cwd()), "env_vars": variables},
            # Ray would otherwise find this address by asking for the route to a public server.
            _node_ip_address=_local_address(resources.address),
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot attach to the Ray cluster at {resources.address}: {error}\n"
            "Give its head's HOST:PORT in compute.ray-address, and run this on one of its nodes."
        ) from None
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    workers = resources.workers_on(nodes, ray.available_resources())
    note(f"Ray workers: {workers}, on a cluster of {len(nodes)} nodes.")
    return workers


def _local_address(head: str) -> str:
    """Return the IP address from which this machine reaches the cluster's `head`."""
    host, _, port = head.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
        return str(connection.getsockname()[0])


def _kill_simulation() -> None:
    """Kill Ray's processes, and then exit at once."""
    processes.kill_session(os.getsid(0))
    os._exit(1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
