"""Runs a kit's site: a SuperNode that is started again whenever it ends, and its executor."""

import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import tomli_w

from iff_fcu_app.core.errors import JobError
from iff_fcu_app.data.cache import CACHE_VARIABLE
from iff_fcu_app.runtime import processes
from iff_fcu_app.runtime.activity_log import ACTIVITY_LOG, log_activity
from iff_fcu_app.runtime.deployment.folders import AUTHORITY, SITE_KEY, read_site
from iff_fcu_app.runtime.environment import LOOPBACK, free_port, offline
from iff_fcu_app.runtime.workspace import installed_digest

PAUSE_SECONDS = 10  # before a SuperNode that has ended is started again
SHORT_LIFE_SECONDS = 30  # a SuperNode that ends sooner counts as refused by the server
# The site gives up once it has been refused for this long. The SuperLink refuses a node's key for up to a
# minute after that node has died.
REFUSED_SECONDS = 120


def run_site(folder: Path, tell: Callable[[str], None]) -> NoReturn:
    """Run the site of one of a kit's site folders, `folder`, until it is stopped. `tell` gets its news.

    Raises:
        InputError: The folder is not valid.
        JobError: The server keeps refusing the site, or the site's executor has ended.
    """
    config = read_site(folder)
    state = config.state
    port = free_port()
    state.mkdir(parents=True, exist_ok=True, mode=0o700)
    # Without this secret, any user of the machine could take the site's tasks, and the models in them.
    secret = state / "executor.secret"
    secret.touch(mode=0o600)
    secret.write_bytes(secrets.token_bytes(32))
    node_config = state / "node-config.toml"
    table = config.model_dump(by_alias=True, exclude={"server"}, exclude_none=True)
    node_config.write_text(tomli_w.dumps(table), encoding="utf-8")
    supernode_command = [
        *(sys.executable, "-P", str(Path(__file__).with_name("supernode.py"))),
        f"--superlink={config.server}",
        f"--root-certificates={folder / AUTHORITY}",
        f"--auth-supernode-private-key={folder / SITE_KEY}",
        f"--node-config={node_config}",
        "--isolation=process",
        f"--superexec-auth-secret-file={secret}",
        f"--host={LOOPBACK}",
        f"--port={port}",
    ]
    # The executor is started by its path, so that it imports nothing of ours: a site must run the job's code.
    executor_file = Path(__file__).with_name("executor.py")
    executor_command = [sys.executable, "-P", str(executor_file), f"{LOOPBACK}:{port}"]
    digest = installed_digest()
    executor_command += [str(secret), str(state / ACTIVITY_LOG), digest, *config.approved_code.split()]
    environment = offline() | {"FLWR_HOME": str(state), CACHE_VARIABLE: str(config.cache)}
    consent = f"up to {config.share_images:,} images in a request" if config.share_images else "no image"
    tell(f"{config.site} reads {config.data_path}, shares {consent}, and connects to {config.server}.")
    tell(f"It runs the code with the digest {digest}, and logs what it does in {state / ACTIVITY_LOG}.")
    log_activity(state, "started", approved=[digest, *config.approved_code.split()])
    with processes.service(executor_command, cwd=state, env=environment) as executor:
        last_accepted = time.monotonic()
        while time.monotonic() < last_accepted + REFUSED_SECONDS:
            began = time.monotonic()
            with processes.service(supernode_command, cwd=state, env=environment) as supernode:
                while supernode.poll() is None:
                    if executor.poll() is not None:
                        raise JobError("The site's executor has ended. Its messages are above.")
                    time.sleep(0.2)
            if time.monotonic() > began + SHORT_LIFE_SECONDS:
                last_accepted = time.monotonic()
            tell(f"The SuperNode has ended. It starts again in {PAUSE_SECONDS} seconds.")
            time.sleep(PAUSE_SECONDS)
    raise JobError(
        f"{config.server} does not accept this site. Check that its key is in the server's server.toml, that "
        "the site is not running twice, that ca.crt is of the same kit, and that the clock is right."
    )
