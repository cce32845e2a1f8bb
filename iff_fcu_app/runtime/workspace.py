"""Makes one job's private scratch folder, which holds the Flower app, its settings and its events."""

import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from iff_fcu_app import __version__
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import PRESET_FOLDER
from iff_fcu_app.core.events import EVENTS_FILE
from iff_fcu_app.core.store import signing
from iff_fcu_app.data.cache import CACHE_VARIABLE, cache_folder
from iff_fcu_app.data.sites import PREPARED_VARIABLE, PreparedSites
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.deployment.code_digest import code_digest
from iff_fcu_app.runtime.environment import OFFLINE, offline
from iff_fcu_app.runtime.resources import RESOURCES_VARIABLE, Resources

# A wheel has no pyproject.toml, so its [tool.flwr.app] is repeated here, without the single settings that
# only `flwr run` needs. A test keeps the two equal.
FLOWER_APP: dict[str, Any] = {
    "publisher": "iff-fcu",
    "fab-include": ["/iff_fcu_app/**/*.py", "/strategies/**/*.py", "/clients/*.py", "/conf/*.toml"],
    "components": {"serverapp": "iff_fcu_app.server_app:app", "clientapp": "iff_fcu_app.client_app:app"},
    "config": {"job": "run", "conf": "", "out": "", "set": "", "launcher": ""},
}
SHARED_MEMORY, TEMPORARY = Path("/dev/shm"), Path("/tmp")
PREFIX, SETTINGS = "iff-fcu-", "settings.toml"


def app_files() -> dict[str, bytes]:
    """Return the installed files that make up the Flower app, by their paths within it."""
    installed = PRESET_FOLDER.parent
    files = (file for pattern in FLOWER_APP["fab-include"] for file in installed.glob(pattern.lstrip("/")))
    return {file.relative_to(installed).as_posix(): file.read_bytes() for file in files}


def installed_digest() -> str:
    """Return the digest of the installed code, which a job sends and a site approves by default."""
    return code_digest(app_files(), FLOWER_APP["components"])


def delete_abandoned() -> None:
    """Delete the scratch folders that this user's killed jobs have left, whose settings can name patients."""
    for parent in (SHARED_MEMORY, TEMPORARY):
        for settings in parent.glob(f"{PREFIX}*/{SETTINGS}"):
            with suppress(OSError):  # the job may just have ended
                if settings.stat().st_uid == os.getuid() and not processes.has_launcher(settings.parent):
                    shutil.rmtree(settings.parent)


class Workspace:
    """A new scratch folder, through which the launcher and the server of one job communicate.

    Attributes:
        path: The folder.
        app: The folder for a copy of the Flower app.
        events: The file to which the server writes its events.
    """

    def __init__(self) -> None:
        # The folder is in memory if there is room, since the settings can name patients. It is never in
        # TMPDIR, because the path of one of Ray's sockets must be short.
        delete_abandoned()
        free = shutil.disk_usage(SHARED_MEMORY).free if os.access(SHARED_MEMORY, os.W_OK) else 0
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=SHARED_MEMORY if free >= 2**30 else TEMPORARY))
        self.app = self.path / "app"
        self.events = self.path / EVENTS_FILE

    @contextmanager
    def filled(self, job: str, settings: Settings, out: Path) -> Iterator[dict[str, str]]:
        """Write the app and the settings into the folder, and yield Flower's run config for the job.

        When the block ends, the server ends too, and the folder is deleted.

        Args:
            job: The job's name.
            settings: Its settings.
            out: The path of its run folder.
        """
        try:
            self._write_app()
            self.events.touch()
            (self.path / processes.KEY_LINK).symlink_to(
                signing.key_file()
            )  # the server has another environment
            conf = self.path / SETTINGS
            with processes.hold_launcher_lock(self.path):
                self._write(conf, tomli_w.dumps(settings.table()))
                yield {"job": job, "conf": str(conf), "out": str(out), "set": "", "launcher": str(self.path)}
        finally:
            shutil.rmtree(self.path, ignore_errors=True)

    def _write_app(self) -> None:
        """Copy the installed code into `app`, with the pyproject.toml that makes it a Flower app."""
        for name, content in app_files().items():
            (self.app / name).parent.mkdir(parents=True, exist_ok=True)
            (self.app / name).write_bytes(content)
        about = {"name": "iff-fcu", "version": __version__, "description": "A job", "license": "Apache-2.0"}
        project = {"project": about, "tool": {"flwr": {"app": FLOWER_APP}}}
        self._write(self.app / "pyproject.toml", tomli_w.dumps(project))

    def environment(self, sites: PreparedSites, resources: Resources) -> dict[str, str]:
        """Return the environment for a simulation of `sites` with these `resources`.

        Unless the simulation is on a cluster, it keeps Ray inside this folder and on loopback.
        """
        # A cluster's own RAY_ variables, such as its token, must get through.
        prefixes = ("FLWR_",) if resources.address else ("FLWR_", "RAY_")
        unwanted = {
            name for name in os.environ if name.startswith(prefixes) or name.lower().endswith("_proxy")
        }
        inherited = {name: value for name, value in offline().items() if name not in unwanted}
        user_folders = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        # The app comes first, so that no other `clients` or `strategies` package can stand in for ours.
        python_path = [self.app, *user_folders]
        variables: dict[str, object] = {
            **OFFLINE,
            "FLWR_HOME": self.path / "flwr",
            "PYTHONPATH": os.pathsep.join(str(folder.absolute()) for folder in python_path),
            RESOURCES_VARIABLE: resources.as_json(),
            "OMP_NUM_THREADS": resources.threads,
            "MKL_NUM_THREADS": resources.threads,
        }
        if not resources.address:
            variables |= self._prepare_private_ray(sites)
        return inherited | {name: str(value) for name, value in variables.items()}

    def _prepare_private_ray(self, sites: PreparedSites) -> dict[str, object]:
        """Write the files that a Ray on this machine needs, and return the variables that lead to them."""
        # Ray asks the cloud providers' metadata servers where it runs, unless HOME has this file.
        self._write(self.path / "ray_bootstrap_config.yaml", "{}")
        sites_file = self.path / "sites.json"
        self._write(sites_file, sites.model_dump_json())
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        hugging_face_home = Path(os.environ.get("HF_HOME") or user_cache / "huggingface")
        return {
            "HOME": self.path,
            "RAY_TMPDIR": self.path,
            # Without a token, any user of this machine could submit code.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # makes 127.0.0.1 Ray's address, on Linux too
            PREPARED_VARIABLE: sites_file,
            # These folders would otherwise be looked for under the new HOME.
            CACHE_VARIABLE: cache_folder(),
            "HF_HOME": hugging_face_home.expanduser().absolute(),
            "PYTHONUSERBASE": site.getuserbase(),
        }

    @staticmethod
    def _write(path: Path, text: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
