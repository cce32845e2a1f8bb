"""Runs a kit's server: a SuperLink on loopback, and nginx before it for the sites."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from iff_fcu_app.core.errors import InputError, JobError, abridged
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.deployment import keys
from iff_fcu_app.runtime.deployment.connection import Connection, add_connection
from iff_fcu_app.runtime.deployment.folders import AUTHORITY, STATE, read_server
from iff_fcu_app.runtime.environment import LOOPBACK, listens, offline

START_SECONDS = 120
POLL_SECONDS = 0.2


def run_server(folder: Path, tell: Callable[[str], None]) -> NoReturn:
    config, state = read_server(folder), folder / STATE
    if not (nginx := shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))):
        raise InputError("The server needs nginx. Install it, as with `apt install nginx-light`.")
    if listens(config.control_port):
        raise InputError(
            f"Port {config.control_port} is taken, perhaps by this server. Stop that, or change the control "
            "port in both server.toml and nginx.conf."
        )
    add_connection(config.connection, config.control_port, str(folder / AUTHORITY))
    state.mkdir(exist_ok=True, mode=0o700)
    # With no --database, messages stay in memory. So do the registrations, which are made at each start.
    superlink = [
        "flower-superlink",
        f"--host={LOOPBACK}",
        f"--port={config.control_port}",
        "--enable-supernode-auth",
        f"--ssl-ca-certfile={folder / AUTHORITY}",
        f"--ssl-certfile={folder / 'server.crt'}",
        f"--ssl-keyfile={folder / 'server.key'}",
    ]
    environment = offline() | {"FLWR_HOME": str(state)}
    with processes.service(superlink, cwd=state, env=environment) as link:
        deadline = time.monotonic() + START_SECONDS
        while not listens(config.control_port):
            if link.poll() is not None or time.monotonic() > deadline:
                raise JobError("The SuperLink did not start. Its messages are above.")
            time.sleep(POLL_SECONDS)
        connection = Connection(config.connection)
        for name, key in config.sites.items():
            connection.register(name, keys.as_pem(keys.public_key(key, name)))
        with processes.service([nginx, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]) as proxy:
            tell(
                f"The server is up, for {abridged(list(config.sites))}. "
                f"Give it jobs with --connection {config.connection}."
            )
            while link.poll() is None and proxy.poll() is None:
                time.sleep(POLL_SECONDS)
            raise JobError(f"{'nginx' if link.poll() is None else 'The SuperLink'} has ended. See above.")
