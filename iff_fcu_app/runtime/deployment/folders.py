"""Reads and checks the settings in a kit's folders: those of the server, and those of a site."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import Field

from iff_fcu_app.core.config import MAX_SITES, Section
from iff_fcu_app.core.config_io import read_toml, validate_table
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.cache import CACHE_VARIABLE
from iff_fcu_app.data.readers.names import site_column
from iff_fcu_app.runtime.deployment import keys
from iff_fcu_app.runtime.node_config import NodeConfig

SERVER_FILE = "server.toml"
SITE_FILE = "node.toml"
SITE_KEY = "site.key"
AUTHORITY = "ca.crt"
STATE = "state"
CONNECTION = r"^[A-Za-z0-9][A-Za-z0-9_-]*$"


class ServerConfig(Section):
    """The settings in a kit's server.toml.

    Attributes:
        connection: The name that jobs give with `--connection`.
        control_port: The SuperLink's port, on loopback.
        sites: Each site's public key in OpenSSH's format, by the site's name.
    """

    connection: str = Field(pattern=CONNECTION)
    control_port: int = Field(ge=1, le=65_535)
    sites: dict[str, str] = Field(max_length=MAX_SITES)


class SiteConfig(NodeConfig):
    """The settings in a site's node.toml, which are its node config and the server's address.

    Attributes:
        server: The server's address, as HOST:PORT.
    """

    server: str = Field(pattern=r"^[^/\s]+:\d{1,5}$")

    @property
    def cache(self) -> Path:
        """The folder of the site's decoded images."""
        return Path(os.environ.get(CACHE_VARIABLE) or self.state / "cache")


def read_server(folder: Path) -> ServerConfig:
    """Return the settings in a kit's server `folder`, or raise InputError if the folder cannot be used."""
    _check_files(folder, (SERVER_FILE, "nginx.conf", AUTHORITY, "server.crt", "server.key"), "server/")
    file = folder / SERVER_FILE
    config = validate_table(ServerConfig, read_toml(file), file)
    return config.model_copy(update={"sites": checked_sites(list(config.sites.items()), str(file))})


def read_site(folder: Path, needs_data: bool = True) -> SiteConfig:
    """Return the settings in a site's `folder`, with their relative paths starting at that folder.

    Without `needs_data`, those paths need not exist.

    Raises:
        InputError: A file is missing, the private key or a setting is not valid, or a path does not exist.
    """
    _check_files(folder, (SITE_FILE, AUTHORITY, SITE_KEY), "sites/NAME/")
    keys.check_private_key((folder / SITE_KEY).read_bytes(), folder / SITE_KEY)
    file = folder / SITE_FILE
    config = validate_table(SiteConfig, {"state-path": STATE} | read_toml(file), file).anchored(folder)
    for key, path in config.paths().items():
        if needs_data and key != "state-path" and not Path(path).exists():
            raise InputError(f"{file}: {key} leads to {path}, which does not exist. Correct it.")
    return config.model_copy(update={"site": site_names([config.site], str(file))[0]})


def site_names(typed: list[str], source: str) -> list[str]:
    """Return the `typed` names of sites as a table's site column would spell them.

    A simulation of the same sites then gives the same model. Errors name `source`, which is the file or the
    flag that the names came from.

    Raises:
        InputError: A name is not valid, or occurs twice.
    """
    column = site_column(typed, lambda _: source)
    names = [column.names[code] for code in column.codes]
    if len(column.names) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{source} names {repeated} twice. Give each site a name of its own.")
    return names


def checked_sites(sites: list[tuple[str, str]], source: str) -> Mapping[str, str]:
    """Return each site's public key by the site's name, with both in their standard spelling.

    Args:
        sites: Pairs of a name and a public key, as they were typed.
        source: The file or the flag that they came from, for error messages.

    Raises:
        InputError: A name or a key is not valid, or two sites share one.
    """
    names = site_names([name for name, _ in sites], source)
    name_by_key: dict[str, str] = {}
    for name, (_, text) in zip(names, sites, strict=True):
        key = keys.as_line(keys.public_key(text, f"{source}: the key of {name}"))
        if key in name_by_key:
            raise InputError(f"{source}: {name_by_key[key]} and {name} have the same key. Give each its own.")
        name_by_key[key] = name
    return {name: key for key, name in name_by_key.items()}


def _check_files(folder: Path, names: Iterable[str], place: str) -> None:
    """Refuse a `folder` that lacks one of the files. `place` is where in a kit the right folder lies."""
    missing = next((name for name in names if not (folder / name).is_file()), None)
    if missing:
        message = f"{folder} has no {missing}. Name the folder {place} that `iff-fcu kit` wrote."
        if missing == SITE_KEY:
            message += " If the site has brought its own key, put the private one there."
        raise InputError(message)
