"""Runs a kit's server: a SuperLink on loopback, and nginx in front of it for the sites."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from iff_fcu_app.core.errors import IffFcuError, InputError, JobError, abridged
from iff_fcu_app.data.files import stamp
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.deployment import keys
from iff_fcu_app.runtime.deployment.connection import Connection, add_connection
from iff_fcu_app.runtime.deployment.folders import AUTHORITY, SERVER_FILE, STATE, read_server
from iff_fcu_app.runtime.environment import LOOPBACK, listens, offline
from iff_fcu_app.runtime.workspace import installed_digest

START_SECONDS = 120
POLL_SECONDS = 0.2


def run_server(folder: Path, tell: Callable[[str], None]) -> NoReturn:
    """Run the server of a kit's server `folder` until it is stopped, and call `tell` with its news.

    Raises:
        InputError: The folder is not valid, nginx is not installed, or the control port is taken.
        JobError: The SuperLink has not started, or it or nginx has ended.
    """
    config = read_server(folder)
    state = folder / STATE
    nginx = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if not nginx:
        raise InputError("The server needs nginx. Install it, as with `apt install nginx-light`.")
    if listens(config.control_port):
        raise InputError(
            f"Port {config.control_port} is taken, perhaps by this server. Stop that, or change the control "
            "port in both server.toml and nginx.conf."
        )
    add_connection(config.connection, config.control_port, str(folder / AUTHORITY))
    state.mkdir(exist_ok=True, mode=0o700)
    command = _superlink_command(folder, config.control_port)
    environment = offline() | {"FLWR_HOME": str(state)}
    with processes.service(command, cwd=state, env=environment) as superlink:
        _wait_until_listening(superlink, config.control_port)
        connection = Connection(config.connection)
        _register(connection, {}, config.sites)
        with processes.service([nginx, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]) as proxy:
            tell(
                f"The server is up, for {abridged(list(config.sites))}. "
                f"Give it jobs with --connection {config.connection}. Its code has the digest "
                f"{installed_digest()}."
            )
            sites, version = config.sites, stamp(folder / SERVER_FILE)
            while superlink.poll() is None and proxy.poll() is None:
                time.sleep(POLL_SECONDS)
                if (latest := stamp(folder / SERVER_FILE)) != version:
                    sites, version = _follow_file(folder, connection, sites, tell), latest
            ended = "nginx" if superlink.poll() is None else "The SuperLink"
            raise JobError(f"{ended} has ended. See above.")


def _follow_file(
    folder: Path, connection: Connection, sites: dict[str, str], tell: Callable[[str], None]
) -> dict[str, str]:
    """Register the sites of an edited server.toml in place of `sites`, and return those registered."""
    try:
        wanted = read_server(folder).sites
        _register(connection, sites, wanted)
    except IffFcuError as error:
        tell(f"The sites may not be those of {SERVER_FILE}. Mend it, and restart the server. {error}")
        return sites
    tell(f"The server's sites are now {abridged(list(wanted), 30)}.")
    return wanted


def _register(connection: Connection, before: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Change the registered nodes from the keys in `before` to those in `now`, both by the sites' names."""
    for name, key in before.items():
        if now.get(name) != key:
            connection.unregister(name)
    for name, key in now.items():
        if before.get(name) != key:
            connection.register(name, keys.as_pem(keys.public_key(key, name)))


def _superlink_command(folder: Path, control_port: int) -> list[str]:
    # With no --database, messages stay in memory. So do the registrations, which are made at each start.
    return [
        "flower-superlink",
        f"--host={LOOPBACK}",
        f"--port={control_port}",
        "--enable-supernode-auth",
        f"--ssl-ca-certfile={folder / AUTHORITY}",
        f"--ssl-certfile={folder / 'server.crt'}",
        f"--ssl-keyfile={folder / 'server.key'}",
    ]


def _wait_until_listening(superlink: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not listens(port):
        if superlink.poll() is not None or time.monotonic() > deadline:
            raise JobError("The SuperLink did not start. Its messages are above.")
        time.sleep(POLL_SECONDS)
