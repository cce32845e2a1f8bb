"""The settings in the kit's folders: the server's, and a site's."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import Field

from iff_fcu_app.core.config import MAX_SITES, Section
from iff_fcu_app.core.config_io import read_toml, validate_table
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.readers.names import site_column
from iff_fcu_app.runtime.deployment import keys
from iff_fcu_app.runtime.node_config import NodeConfig

SERVER_FILE, SITE_FILE, SITE_KEY, AUTHORITY, STATE = "server.toml", "node.toml", "site.key", "ca.crt", "state"
CONNECTION = r"^[A-Za-z0-9][A-Za-z0-9_-]*$"


class ServerConfig(Section):
    connection: str = Field(pattern=CONNECTION)
    control_port: int = Field(ge=1, le=65_535)
    sites: dict[str, str] = Field(max_length=MAX_SITES)  # their public keys


class SiteConfig(NodeConfig):
    server: str = Field(pattern=r"^[^/\s]+:\d{1,5}$")


def read_server(folder: Path) -> ServerConfig:
    _check_files(folder, (SERVER_FILE, "nginx.conf", AUTHORITY, "server.crt", "server.key"), "server/")
    config = validate_table(ServerConfig, read_toml(file := folder / SERVER_FILE), file)
    return config.model_copy(update={"sites": checked_sites(list(config.sites.items()), str(file))})


def read_site(folder: Path) -> SiteConfig:
    _check_files(folder, (SITE_FILE, AUTHORITY, SITE_KEY), "sites/NAME/")
    keys.check_private_key((folder / SITE_KEY).read_bytes(), folder / SITE_KEY)
    config = validate_table(SiteConfig, read_toml(file := folder / SITE_FILE), file).anchored(folder)
    for key, path in config.paths().items():
        if not Path(path).exists():
            raise InputError(f"{file}: {key} leads to {path}, which does not exist. Correct it.")
    return config.model_copy(update={"site": site_names([config.site], str(file))[0]})


def site_names(typed: list[str], source: str) -> list[str]:
    """Spelt as a table's site column would have them, so that a simulation gives the same model."""
    column = site_column(typed, lambda _: source)
    names = [column.names[code] for code in column.codes]
    if len(column.names) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{source} names {repeated} twice. Give each site a name of its own.")
    return names


def checked_sites(sites: list[tuple[str, str]], source: str) -> Mapping[str, str]:
    holders: dict[str, str] = {}
    for name, (_, text) in zip(site_names([name for name, _ in sites], source), sites, strict=True):
        key = keys.as_line(keys.public_key(text, f"{source}: the key of {name}"))
        if holders.setdefault(key, name) != name:
            raise InputError(f"{source}: {holders[key]} and {name} have the same key. Give each its own.")
    return {name: key for key, name in holders.items()}


def _check_files(folder: Path, names: Iterable[str], place: str) -> None:
    for name in (name for name in names if not (folder / name).is_file()):
        own = " If the site has brought its own key, put the private one there." * (name == SITE_KEY)
        raise InputError(f"{folder} has no {name}. Name the folder {place} that `iff-fcu kit` wrote.{own}")
