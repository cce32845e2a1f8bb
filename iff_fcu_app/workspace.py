"""One job's private scratch folder, and the environment that keeps Flower and Ray inside it and offline."""

import os
import shutil
import site
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import tomli_w

from iff_fcu_app import __version__
from iff_fcu_app.config import Settings
from iff_fcu_app.config_io import PRESET_FOLDER
from iff_fcu_app.core.events import EVENTS_VARIABLE
from iff_fcu_app.data.cache import CACHE_VARIABLE, cache_folder
from iff_fcu_app.data.sites import PREPARED_VARIABLE, PreparedSites

# A wheel has no pyproject.toml, so its [tool.flwr.app] is repeated here. A test keeps the two equal.
FLOWER_APP: dict[str, Any] = {
    "publisher": "iff-fcu",
    "fab-include": ["/iff_fcu_app/**/*.py", "/strategies/*.py", "/clients/*.py", "/conf/*.toml"],
    "components": {"serverapp": "iff_fcu_app.server_app:app", "clientapp": "iff_fcu_app.client_app:app"},
    "config": {"job": "run", "conf": "", "out": "", "set": ""},
}
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 Ray's address, on Linux too
    "RAY_ADDRESS": "local",
    "HF_HUB_OFFLINE": "1",
}
CONNECTION = "private"
SHARED_MEMORY = Path("/dev/shm")


def shared_memory_bytes() -> int:
    """The free shared memory, or 0 if it is too little for Ray's messages."""
    free = shutil.disk_usage(SHARED_MEMORY).free if os.access(SHARED_MEMORY, os.W_OK) else 0
    return free if free >= 2**30 else 0


class Workspace:
    def __init__(self) -> None:
        # In memory, so that what Ray spills reaches no disk. Not in TMPDIR: a socket's path must be short.
        self._memory = shared_memory_bytes()
        self.path = Path(tempfile.mkdtemp(prefix="iff-fcu-", dir=SHARED_MEMORY if self._memory else "/tmp"))
        self.app = self.path / "app"
        self.events = self.path / "events.jsonl"
        self.run_config = self.path / "run-config.toml"
        self._sites = self.path / "sites.json"

    def fill(self, job: str, settings: Settings, sites: PreparedSites, out: Path, port: int) -> None:
        installed = PRESET_FOLDER.parent
        for pattern in FLOWER_APP["fab-include"]:
            for file in installed.glob(pattern.lstrip("/")):
                self._write(self.app / file.relative_to(installed), file.read_text(encoding="utf-8"))
        project = {
            "project": {
                "name": "iff-fcu",
                "version": __version__,
                "description": "A job",
                "license": "Apache-2.0",
            },
            "tool": {"flwr": {"app": FLOWER_APP}},
        }
        connection = {"address": f"127.0.0.1:{port}", "insecure": True}
        conf = self.path / "settings.toml"
        tables: dict[Path, dict[str, Any]] = {
            self.app / "pyproject.toml": project,
            self.path / "flwr" / "config.toml": {
                "superlink": {"default": CONNECTION, CONNECTION: connection}
            },
            conf: settings.table(),
            self.run_config: {"job": job, "conf": str(conf), "out": str(out)},
        }
        for path, table in tables.items():
            self._write(path, tomli_w.dumps(table))
        # Ray asks the cloud providers' metadata servers where it runs, unless HOME has this file.
        self._write(self.path / "ray_bootstrap_config.yaml", "{}")
        self._write(self._sites, sites.model_dump_json())
        self.events.touch()

    def environment(self, threads: int) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("FLWR_", "RAY_")) and not name.lower().endswith("_proxy")
        }
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        scripts = [sysconfig.get_path("scripts"), str(Path(sys.argv[0]).absolute().parent)]
        python_path = [self.app, *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
        own = {
            "HOME": self.path,
            "FLWR_HOME": self.path / "flwr",
            "RAY_TMPDIR": self.path,
            EVENTS_VARIABLE: self.events,
            PREPARED_VARIABLE: self._sites,
            # What would otherwise be looked for under the new HOME.
            CACHE_VARIABLE: cache_folder(),
            "HF_HOME": Path(os.environ.get("HF_HOME") or user_cache / "huggingface").expanduser().absolute(),
            "PYTHONUSERBASE": site.getuserbase(),
            "PATH": os.pathsep.join([*scripts, *os.get_exec_path()]),
            # First, so that no other `clients` or `strategies` package can stand in for ours.
            "PYTHONPATH": os.pathsep.join(str(folder.absolute()) for folder in python_path),
            "PYTHONUNBUFFERED": 1,
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
        }
        if self._memory:  # a larger object store would be moved to the disk
            own["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = self._memory // 2
        return inherited | OFFLINE | {name: str(value) for name, value in own.items()}

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @staticmethod
    def _write(path: Path, text: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
