"""One job's private scratch folder: the app, its settings, and the server's reports."""

import os
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from iff_fcu_app import __version__
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import PRESET_FOLDER
from iff_fcu_app.core.events import EVENTS_FILE
from iff_fcu_app.data.cache import CACHE_VARIABLE, cache_folder
from iff_fcu_app.data.sites import PREPARED_VARIABLE, PreparedSites
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.environment import OFFLINE, offline
from iff_fcu_app.runtime.resources import RESOURCES_VARIABLE, Resources

# A wheel has no pyproject.toml, so its [tool.flwr.app] is repeated here. A test keeps the two equal.
FLOWER_APP: dict[str, Any] = {
    "publisher": "iff-fcu",
    "fab-include": ["/iff_fcu_app/**/*.py", "/strategies/**/*.py", "/clients/*.py", "/conf/*.toml"],
    "components": {"serverapp": "iff_fcu_app.server_app:app", "clientapp": "iff_fcu_app.client_app:app"},
    "config": {"job": "run", "conf": "", "out": "", "set": "", "launcher": ""},
}
SHARED_MEMORY = Path("/dev/shm")


class Workspace:
    def __init__(self) -> None:
        # In memory if there is room, since the settings can name patients. Not in TMPDIR: the path of one
        # of Ray's sockets must be short.
        free = shutil.disk_usage(SHARED_MEMORY).free if os.access(SHARED_MEMORY, os.W_OK) else 0
        self.path = Path(tempfile.mkdtemp(prefix="iff-fcu-", dir=SHARED_MEMORY if free >= 2**30 else "/tmp"))
        self.app, self.events = self.path / "app", self.path / EVENTS_FILE

    @contextmanager
    def filled(self, job: str, settings: Settings, out: Path) -> Iterator[dict[str, str]]:
        """Yields the job's run config. The server ends when this block does."""
        try:
            installed = PRESET_FOLDER.parent
            for pattern in FLOWER_APP["fab-include"]:
                for file in installed.glob(pattern.lstrip("/")):
                    self._write(self.app / file.relative_to(installed), file.read_text(encoding="utf-8"))
            about = {
                "name": "iff-fcu",
                "version": __version__,
                "description": "A job",
                "license": "Apache-2.0",
            }
            project = {"project": about, "tool": {"flwr": {"app": FLOWER_APP}}}
            self._write(self.app / "pyproject.toml", tomli_w.dumps(project))
            self._write(conf := self.path / "settings.toml", tomli_w.dumps(settings.table()))
            self.events.touch()
            with processes.hold_launcher_lock(self.path):
                yield {"job": job, "conf": str(conf), "out": str(out), "set": "", "launcher": str(self.path)}
        finally:
            shutil.rmtree(self.path, ignore_errors=True)

    def environment(self, sites: PreparedSites, resources: Resources) -> dict[str, str]:
        """Of a simulation. It keeps Ray inside this folder, and on loopback unless it has a cluster."""
        # A cluster's own variables, such as its token, must get through.
        ours = ("FLWR_",) if resources.address else ("FLWR_", "RAY_")
        unwanted = {name for name in os.environ if name.startswith(ours) or name.lower().endswith("_proxy")}
        inherited = {name: value for name, value in offline().items() if name not in unwanted}
        python_path = [self.app, *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
        own: dict[str, object] = {
            **OFFLINE,
            "FLWR_HOME": self.path / "flwr",
            # First, so that no other `clients` or `strategies` package can stand in for ours.
            "PYTHONPATH": os.pathsep.join(str(folder.absolute()) for folder in python_path),
            RESOURCES_VARIABLE: resources.as_json(),
            "OMP_NUM_THREADS": resources.threads,
            "MKL_NUM_THREADS": resources.threads,
        }
        if not resources.address:
            # Ray asks the cloud providers' metadata servers where it runs, unless HOME has this file.
            self._write(self.path / "ray_bootstrap_config.yaml", "{}")
            self._write(prepared := self.path / "sites.json", sites.model_dump_json())
            user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
            own |= {
                "HOME": self.path,
                "RAY_TMPDIR": self.path,
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # makes 127.0.0.1 Ray's address, on Linux too
                PREPARED_VARIABLE: prepared,
                # What would otherwise be looked for under the new HOME.
                CACHE_VARIABLE: cache_folder(),
                "HF_HOME": Path(os.environ.get("HF_HOME") or user_cache / "huggingface")
                .expanduser()
                .absolute(),
                "PYTHONUSERBASE": site.getuserbase(),
            }
        return inherited | {name: str(value) for name, value in own.items()}

    @staticmethod
    def _write(path: Path, text: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
