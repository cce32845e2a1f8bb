"""Runs a kit's site: a SuperNode that is started again whenever it ends, and its executor."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import tomli_w

from iff_fcu_app.core.errors import JobError
from iff_fcu_app.data.cache import CACHE_VARIABLE
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.deployment.folders import AUTHORITY, SITE_KEY, STATE, read_site
from iff_fcu_app.runtime.environment import LOOPBACK, free_port, offline

# The SuperLink refuses a node's key for up to a minute after that node has died.
PAUSE_SECONDS, SHORT_LIFE_SECONDS, REFUSED_SECONDS = 10, 30, 120


def run_site(folder: Path, tell: Callable[[str], None]) -> NoReturn:
    config, state, port = read_site(folder), folder / STATE, free_port()
    state.mkdir(exist_ok=True, mode=0o700)
    table = config.model_dump(by_alias=True, exclude={"server"}, exclude_none=True)
    (node_config := state / "node-config.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
    supernode = [
        "flower-supernode",
        f"--superlink={config.server}",
        f"--root-certificates={folder / AUTHORITY}",
        f"--auth-supernode-private-key={folder / SITE_KEY}",
        f"--node-config={node_config}",
        "--isolation=process",
        f"--host={LOOPBACK}",
        f"--port={port}",
    ]
    # By its path, so that it imports nothing of ours: the site must run the code of the job.
    executor = [sys.executable, "-P", str(Path(__file__).with_name("executor.py")), f"{LOOPBACK}:{port}"]
    own = {"FLWR_HOME": str(state), CACHE_VARIABLE: os.environ.get(CACHE_VARIABLE) or str(state / "cache")}
    consent = f"up to {config.share_images:,} images in a request" if config.share_images else "no image"
    tell(f"{config.site} reads {config.data_path}, shares {consent}, and connects to {config.server}.")
    with processes.service(executor, cwd=state, env=offline() | own) as tasks:
        accepted = time.monotonic()
        while time.monotonic() < accepted + REFUSED_SECONDS:
            began = time.monotonic()
            with processes.service(supernode, cwd=state, env=offline() | own) as node:
                while node.poll() is None:
                    if tasks.poll() is not None:
                        raise JobError("The site's executor has ended. Its messages are above.")
                    time.sleep(0.2)
            if time.monotonic() > began + SHORT_LIFE_SECONDS:
                accepted = time.monotonic()
            tell(f"The SuperNode has ended. It starts again in {PAUSE_SECONDS} seconds.")
            time.sleep(PAUSE_SECONDS)
    raise JobError(
        f"{config.server} does not accept this site. Check that its key is in the server's server.toml, that "
        "the site is not running twice, that ca.crt is of the same kit, and that the clock is right."
    )
