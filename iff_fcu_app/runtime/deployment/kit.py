"""Writes a consortium's starter kit from the templates in deploy/."""

import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from string import Template

import tomli_w

from iff_fcu_app.core.config_io import MAX_FILE_BYTES, PRESET_FOLDER, typed_path, validate_table
from iff_fcu_app.core.errors import InputError, describe_unknown
from iff_fcu_app.core.store.files import write_bytes
from iff_fcu_app.runtime.deployment import keys
from iff_fcu_app.runtime.deployment.folders import (
    AUTHORITY,
    SERVER_FILE,
    SITE_KEY,
    ServerConfig,
    checked_sites,
    read_server,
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
        raise InputError(
            f"{out} exists, and new keys would lock its sites out. Name a new or empty folder or, to change "
            "this kit, use --add or --revoke."
        )
    names = site_names(list(sites), "--site")
    if len(names) < 2:
        raise InputError("A federation needs two sites or more. Repeat --site for each.")
    if not 0 < port < 2**16 or port == control_port:
        raise InputError(f"--port {port} must be from 1 to 65535, and another than --control-port.")
    host = _checked_host(host)
    public_keys, private_keys = _keys_for(names, own_keys)
    registered = checked_sites(list(public_keys.items()), "--key")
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
            _write_site(
                draft / "sites" / folder, name, values, certificates[AUTHORITY], private_keys.get(name)
            )
        draft.replace(out)
    return {name: out / "sites" / folder for name, folder in folders.items()}


def change_kit(
    kit: Path, add: Sequence[str], revoke: Sequence[str], own_keys: Mapping[str, str | Path]
) -> dict[str, Path]:
    """Add sites to a kit's server.toml, and take others out. A running server follows at once.

    Args:
        kit: The kit's folder, or its server's folder.
        add: The names of the new sites. One that is also revoked gets a new key.
        revoke: The names of the sites whose keys are no longer to be accepted.
        own_keys: The file of a new site's own public key, by the site's name.

    Returns:
        The folder of each new site, by its name.

    Raises:
        InputError: The folder is no kit, a name is unknown or taken, or a key is not valid.
    """
    folder = kit / "server" if (kit / "server").is_dir() else kit
    config = read_server(folder)
    sites = dict(config.sites)
    for name in site_names(list(revoke), "--revoke") if revoke else ():
        if sites.pop(name, None) is None:
            raise InputError(f"--revoke: {describe_unknown('site', name, config.sites)}")
    names = site_names(list(add), "--add") if add else []
    if taken := [name for name in names if name in sites]:
        raise InputError(
            f"The kit has a site {taken[0]} already. To give it a new key, add --revoke {taken[0]}."
        )
    public_keys, private_keys = _keys_for(names, own_keys)
    sites = dict(checked_sites([*sites.items(), *public_keys.items()], "The kit")) if sites or names else {}

    parent = folder.parent / "sites"
    folders = _folder_names(names, {path.name for path in parent.glob("*")})
    port = re.search(r"listen (?:\S+:)?(\d+)", (folder / "nginx.conf").read_text(encoding="utf-8"))
    if not port:
        raise InputError(f"{folder / 'nginx.conf'} names no port to listen on. Restore its line `listen`.")
    host = keys.host_in((folder / "server.crt").read_bytes())
    values = _template_values(host, int(port[1]), config.control_port, config.connection)
    for name, site_folder in folders.items():
        _write_site(
            parent / site_folder, name, values, (folder / AUTHORITY).read_bytes(), private_keys.get(name)
        )
    server_values = values | {"sites": tomli_w.dumps(sites)}
    write_bytes(folder / SERVER_FILE, _filled(TEMPLATES / "server" / SERVER_FILE, server_values))
    return {name: parent / site_folder for name, site_folder in folders.items()}


def _keys_for(
    names: Sequence[str], own_keys: Mapping[str, str | Path]
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return the public key of each site in `names`, and new private keys for those without `own_keys`."""
    public_keys, private_keys = _read_keys(own_keys, names), {}
    for name in names:
        if name not in public_keys:
            private_keys[name], public_keys[name] = keys.site_keys()
    return {name: public_keys[name] for name in names}, private_keys


def _write_site(
    folder: Path, name: str, values: Mapping[str, object], authority: bytes, private_key: bytes | None
) -> None:
    files = {AUTHORITY: authority} | ({SITE_KEY: private_key} if private_key else {})
    _write_folder(folder, "site", {**values, "site": tomli_w.dumps({"site": name})}, files)


def _filled(template: Path, values: Mapping[str, object]) -> bytes:
    return _Template(template.read_text(encoding="utf-8")).substitute(values).encode()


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
    contents = {file.name: _filled(file, values) for file in (TEMPLATES / role).iterdir()}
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


def _folder_names(names: Sequence[str], in_use: Collection[str] = ()) -> dict[str, str]:
    """Return a plain folder name for each site, distinct from the others and from those `in_use`.

    A site's name can hold anything, so it must not become a path or a word in a shell as it is.
    """
    folders: dict[str, str] = {}
    taken = set(in_use)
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
