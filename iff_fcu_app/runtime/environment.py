"""The variables that Flower's and Ray's programs run with, and where they listen."""

import os
import socket
import sys
import sysconfig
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
    """This process's variables, for a program of Flower's. A proxy never gets what is meant for loopback."""
    scripts = [sysconfig.get_path("scripts"), str(Path(sys.argv[0]).absolute().parent)]
    own = {"PATH": os.pathsep.join([*scripts, *os.get_exec_path()]), "PYTHONUNBUFFERED": "1"}
    return {**ALLOCATOR, **os.environ, **OFFLINE, **no_proxy_for(LOOPBACK), **own}


def no_proxy_for(host: str) -> dict[str, str]:
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {"no_proxy": f"{others},{host}" if others else host}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
