"""A SuperLink's control API, by the name that Flower's own configuration gives it."""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from unittest import mock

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
from iff_fcu_app.runtime.environment import LOOPBACK, no_proxy_for
from iff_fcu_app.runtime.workspace import Workspace

STATUS_SECONDS = 2


class Connection:
    def __init__(self, name: str) -> None:
        with _flowers_configuration():
            if name not in (known := _known()):
                raise InputError(
                    f"{describe_unknown('Flower connection', name, known)} `iff-fcu server` adds its own."
                )
            self._settings = read_superlink_connection(name)
            if (self._settings.address or ":").startswith(":"):
                raise InputError(f"The connection '{name}' is a simulation, which needs none. Leave it out.")
            with mock.patch.dict(os.environ, no_proxy_for(f"{LOOPBACK},localhost")):
                self._client = init_http_client_from_connection(self._settings)

    def __str__(self) -> str:
        return f"{self._settings.name}, at {self._settings.address}"

    def sites(self) -> list[str]:
        """The registered nodes' names, whether they are online or not."""
        with self._asking(InputError):
            nodes = self._client.ListNodes(control.ListNodesRequest()).nodes_info
        return [node.name for node in nodes if node.status != "unregistered"]

    def register(self, name: str, public_key: bytes) -> None:
        with self._asking(JobError):
            self._client.RegisterNode(control.RegisterNodeRequest(public_key=public_key, name=name))

    @contextmanager
    def running(self, workspace: Workspace, run_config: dict[str, str]) -> Iterator[Callable[[], None]]:
        """As `flwr run`. What it yields raises once the run has ended."""
        content = build_fab_from_disk(workspace.app)
        request = control.StartRunRequest(
            fab=fab_to_proto(Fab(hashlib.sha256(content).hexdigest(), content, {})),
            override_config=user_config_to_proto({**run_config}),
            federation=self._settings.federation or "",
        )
        with self._asking(JobError):
            run_id, asked = self._client.StartRun(request).run_id, time.monotonic()

        def check_alive() -> None:
            nonlocal asked
            if time.monotonic() > asked + STATUS_SECONDS:
                with self._asking(JobError):
                    run = self._client.ListRuns(control.ListRunsRequest(run_id=run_id)).run_dict[run_id]
                asked = time.monotonic()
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
    def _asking(self, kind: type[IffFcuError]) -> Iterator[None]:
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
    """To Flower's configuration, so that `flwr` knows it too."""
    address = f"{LOOPBACK}:{port}"
    with _flowers_configuration():
        if name in _known() and (other := read_superlink_connection(name).address) != address:
            raise InputError(
                f"{read_flower_config()[1]} has a connection '{name}' already, to {other}. "
                "Remove it there, or choose another in server.toml."
            )
        write_superlink_connection(SuperLinkConnection(name, address, certificate))


def _known() -> list[str]:
    return [name for name in read_flower_config()[0].get("superlink", {}) if name != "default"]


@contextmanager
def _flowers_configuration() -> Iterator[None]:
    try:
        with redirect_stdout(io.StringIO()):  # stdout holds our results
            yield
    except click.ClickException as error:
        raise InputError(error.message) from None
