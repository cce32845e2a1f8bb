"""Talks to a SuperLink's control API, which Flower's own configuration knows by a connection's name."""

import hashlib
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress

import click
import httpx
from flwr.cli.build import build_fab_from_disk
from flwr.cli.flower_config import read_flower_config, read_superlink_connection, write_superlink_connection
from flwr.cli.typing import SuperLinkConnection
from flwr.cli.utils import init_http_client_from_connection
from flwr.common.serde import fab_to_proto, user_config_to_proto
from flwr.proto import control_pb2 as control
from flwr.supercore.fab import Fab

from iff_fcu_app.core.errors import IffFcuError, InputError, JobError, describe_unknown
from iff_fcu_app.runtime.environment import LOOPBACK, no_proxy_for, with_variables
from iff_fcu_app.runtime.workspace import Workspace

STATUS_SECONDS = 2


class Connection:
    """A connection to a SuperLink, through which sites are registered and jobs are started.

    Args:
        name: The connection's name in Flower's configuration.

    Raises:
        InputError: Flower knows no such connection, or the connection is a simulation.
    """

    def __init__(self, name: str) -> None:
        with _using_flower_config():
            known = _connection_names()
            if name not in known:
                raise InputError(
                    f"{describe_unknown('Flower connection', name, known)} `iff-fcu server` adds its own."
                )
            self._settings = read_superlink_connection(name)
            address = self._settings.address
            if not address or address.startswith(":"):
                raise InputError(f"The connection '{name}' is a simulation, which needs none. Leave it out.")
            with with_variables(no_proxy_for(f"{LOOPBACK},localhost")):
                self._client = init_http_client_from_connection(self._settings)

    def __str__(self) -> str:
        return f"{self._settings.name}, at {self._settings.address}"

    def sites(self) -> list[str]:
        """Return the names of the registered nodes, whether they are online or not."""
        with self._http_errors_as(InputError):
            nodes = self._client.ListNodes(control.ListNodesRequest()).nodes_info
        return [node.name for node in nodes if node.status != "unregistered"]

    def register(self, name: str, public_key: bytes) -> None:
        """Register a node for the site `name`, which the SuperLink will know by this PEM `public_key`."""
        with self._http_errors_as(JobError):
            self._client.RegisterNode(control.RegisterNodeRequest(public_key=public_key, name=name))

    def unregister(self, name: str) -> None:
        """Shut out the node of the site `name`."""
        with self._http_errors_as(JobError):
            for node in self._client.ListNodes(control.ListNodesRequest()).nodes_info:
                if node.name == name and node.status != "unregistered":
                    self._client.UnregisterNode(control.UnregisterNodeRequest(node_id=node.node_id))

    @contextmanager
    def running(self, workspace: Workspace, run_config: dict[str, str]) -> Iterator[Callable[[], None]]:
        """Start the app in `workspace` with `run_config`, as `flwr run` does, and stop it after the block.

        Yields:
            A function that raises JobError once Flower's run has ended.
        """
        content = build_fab_from_disk(workspace.app)
        request = control.StartRunRequest(
            fab=fab_to_proto(Fab(hashlib.sha256(content).hexdigest(), content, {})),
            override_config=user_config_to_proto({**run_config}),
            federation=self._settings.federation or "",
        )
        with self._http_errors_as(JobError):
            run_id = self._client.StartRun(request).run_id
        last_asked = time.monotonic()

        def check_alive() -> None:
            nonlocal last_asked
            if time.monotonic() > last_asked + STATUS_SECONDS:
                with self._http_errors_as(JobError):
                    run = self._client.ListRuns(control.ListRunsRequest(run_id=run_id)).run_dict[run_id]
                last_asked = time.monotonic()
                if run.status.status == "finished":
                    raise JobError(
                        f"Flower's run ended early, as {run.status.sub_status}. {run.status.details}"
                    )

        try:
            yield check_alive
        finally:
            with suppress(httpx.HTTPError):  # it may have ended already
                self._client.StopRun(control.StopRunRequest(run_id=run_id))

    @contextmanager
    def _http_errors_as(self, kind: type[IffFcuError]) -> Iterator[None]:
        """Turn a failed call to the SuperLink into an error of this `kind`, with a remedy."""
        try:
            yield
        except httpx.HTTPStatusError as error:
            raise kind(
                f"The SuperLink of {self} refuses, with status {error.response.status_code}. Jobs are "
                "given on the server's own machine, at the control port, and not at the sites' port."
            ) from None
        except httpx.HTTPError as error:
            raise kind(
                f"Cannot reach the SuperLink of {self}: {error}. Start it, and repeat the command."
            ) from None


def add_connection(name: str, port: int, certificate: str) -> None:
    """Add a SuperLink on this machine to Flower's configuration, so that `flwr` knows it too.

    Args:
        name: The connection's name.
        port: The SuperLink's control port, on loopback.
        certificate: The path of the authority's certificate, by which the SuperLink is verified.

    Raises:
        InputError: A connection of that name leads to another address.
    """
    address = f"{LOOPBACK}:{port}"
    with _using_flower_config():
        if name in _connection_names():
            known_address = read_superlink_connection(name).address
            if known_address != address:
                _, config_file = read_flower_config()
                raise InputError(
                    f"{config_file} has a connection '{name}' already, to {known_address}. "
                    "Remove it there, or choose another in server.toml."
                )
        write_superlink_connection(SuperLinkConnection(name, address, certificate))


def _connection_names() -> list[str]:
    config, _ = read_flower_config()
    return [name for name in config.get("superlink", {}) if name != "default"]


@contextmanager
def _using_flower_config() -> Iterator[None]:
    """Silence what Flower prints while it handles its configuration, and turn its errors into ours."""
    try:
        with redirect_stdout(io.StringIO()):  # stdout holds our results
            yield
    except click.ClickException as error:
        raise InputError(error.message) from None
