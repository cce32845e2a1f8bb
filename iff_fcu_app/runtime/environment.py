"""Provides the environment variables and the loopback ports for Flower's and Ray's programs."""

import os
import socket
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
}
# By default glibc returns each large tensor's memory to the system, and every step pays for fresh pages.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x100000000:glibc.malloc.hugetlb=1"
}
LOOPBACK = "127.0.0.1"


def offline() -> dict[str, str]:
    """Return the environment for one of Flower's programs, in which it connects to no outside service.

    It is this process's environment, with the folder of Flower's programs first on the PATH. Traffic for
    loopback never goes to a proxy.
    """
    script_folders = [sysconfig.get_path("scripts"), str(Path(sys.argv[0]).absolute().parent)]
    return {
        **ALLOCATOR,
        **os.environ,
        **OFFLINE,
        **no_proxy_for(LOOPBACK),
        "PATH": os.pathsep.join([*script_folders, *os.get_exec_path()]),
        "PYTHONUNBUFFERED": "1",
    }


def no_proxy_for(host: str) -> dict[str, str]:
    """Return the variable `no_proxy`, with `host` added to the hosts that it already names."""
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {"no_proxy": f"{others},{host}" if others else host}


@contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Give this process's environment these `variables` during the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def free_port() -> int:
    """Return a port on loopback that is free at this moment."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    """Return whether a program accepts connections at `port` on loopback."""
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
