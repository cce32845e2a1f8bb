"""Writes a consortium's starter kit from the templates in deploy/."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from string import Template

import tomli_w

from iff_fcu_app.core.config_io import MAX_FILE_BYTES, PRESET_FOLDER, typed_path, validate_table
from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.runtime.deployment import keys
from iff_fcu_app.runtime.deployment.folders import (
    AUTHORITY,
    SITE_KEY,
    ServerConfig,
    checked_sites,
    site_names,
)

TEMPLATES = PRESET_FOLDER.parent / "deploy"
HOST_NAME = r"(?=.{1,253}$)([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9-]{0,61}[a-z0-9])?"


class _Template(Template):
    delimiter = "@"  # nginx, Compose and the shell all have a use for $


def write_kit(
    out: Path,
    host: str,
    sites: Sequence[str],
    own_keys: Mapping[str, str | Path],
    port: int,
    control_port: int,
    connection: str,
) -> dict[str, Path]:
    """Write a folder for the server and one for each site. The kit appears whole, or not at all.

    Args:
        out: A new or empty folder for the kit.
        host: The name or address by which the sites reach the server.
        sites: The sites' names.
        own_keys: The file of a site's own public key, by the site's name. The other sites get new keys.
        port: The port that the sites connect to.
        control_port: The SuperLink's port, on loopback.
        connection: The name that jobs will give with `--connection`.

    Returns:
        Each site's folder, by the site's name.

    Raises:
        InputError: `out` is in use, or another argument is not valid.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists, and new keys would lock its sites out. Name a new or empty folder.")
    names = site_names(list(sites), "--site")
    if len(names) < 2:
        raise InputError("A federation needs two sites or more. Repeat --site for each.")
    if not 0 < port < 2**16 or port == control_port:
        raise InputError(f"--port {port} must be from 1 to 65535, and another than --control-port.")
    host = _checked_host(host)
    public_keys = _read_keys(own_keys, names)
    private_keys = {}
    for name in names:
        if name not in public_keys:
            private_keys[name], public_keys[name] = keys.site_keys()
    registered = checked_sites([(name, public_keys[name]) for name in names], "--key")
    table = {"connection": connection, "control-port": control_port, "sites": registered}
    server = validate_table(ServerConfig, table, "An option")

    values = _template_values(host, port, control_port, connection)
    certificates = keys.certificates(host)
    folders = _folder_names(names)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch, "kit")
        _write_folder(
            draft / "server", "server", values | {"sites": tomli_w.dumps(server.sites)}, certificates
        )
        for name, folder in folders.items():
            files = {AUTHORITY: certificates[AUTHORITY]}
            if name in private_keys:
                files[SITE_KEY] = private_keys[name]
            site_values = values | {"site": tomli_w.dumps({"site": name})}
            _write_folder(draft / "sites" / folder, "site", site_values, files)
        draft.replace(out)
    return {name: out / "sites" / folder for name, folder in folders.items()}


def _template_values(host: str, port: int, control_port: int, connection: str) -> dict[str, object]:
    """Return the values that the server's templates and the sites' templates have in common."""
    is_ipv6 = ":" in host
    return {
        "port": port,
        "control_port": control_port,
        "connection": connection,
        "server": f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}",
        "listen": f"[::]:{port} ipv6only=off" if is_ipv6 else port,
    }


def _write_folder(folder: Path, role: str, values: Mapping[str, object], files: Mapping[str, bytes]) -> None:
    """Create a private `folder` with the templates of `role`, filled in with `values`, and with `files`."""
    folder.mkdir(parents=True, mode=0o700)
    contents = {}
    for template_file in (TEMPLATES / role).iterdir():
        template = _Template(template_file.read_text(encoding="utf-8"))
        contents[template_file.name] = template.substitute(values).encode()
    contents.update(files)
    for name, content in contents.items():
        mode = {".key": 0o600, ".sh": 0o755}.get(Path(name).suffix, 0o644)
        with os.fdopen(os.open(folder / name, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(content)


def _checked_host(typed: str) -> str:
    """Return the `typed` IP address or host name in its standard spelling, and refuse anything else."""
    with suppress(ValueError):
        return str(ip_address(typed.strip().strip("[]")))
    host = typed.strip().lower().removesuffix(".")
    if not re.fullmatch(HOST_NAME, host):
        raise InputError(
            f"--host '{typed}' is no host name or IP address. Give the one by which the sites reach the "
            "server, with no https:// before it, and the port in --port."
        )
    return host


def _read_keys(files: Mapping[str, str | Path], names: Sequence[str]) -> dict[str, str]:
    """Return the public key in each of the `files`, by the name of its site, which must be in `names`."""
    if not files:
        return {}
    found = {}
    for name, file in zip(site_names(list(files), "--key"), files.values(), strict=True):
        if name not in names:
            raise InputError(f"--key: {describe_unknown('site', name, names)}")
        try:
            with typed_path(file).open(encoding="utf-8-sig", errors="replace") as stream:
                found[name] = keys.as_line(keys.public_key(stream.read(MAX_FILE_BYTES), file))
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Name {name}'s .pub file.") from None
    return found


def _folder_names(names: Sequence[str]) -> dict[str, str]:
    """Return a plain and distinct folder name for each site.

    A site's name can hold anything, so it must not become a path or a word in a shell as it is.
    """
    folders: dict[str, str] = {}
    taken = set()
    for name in names:
        plain = re.sub(r"\W+", "-", name.casefold()).strip("-")[:50] or "site"
        folder = plain
        number = 1
        while folder in taken:
            number += 1
            folder = f"{plain}-{number}"
        taken.add(folder)
        folders[name] = folder
    return folders
