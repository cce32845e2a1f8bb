"""Writes a consortium's starter kit from the templates in deploy/."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from itertools import count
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
    """Returns each site's folder. The kit appears whole, or not at all."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists, and new keys would lock its sites out. Name a new or empty folder.")
    if len(names := site_names(list(sites), "--site")) < 2:
        raise InputError("A federation needs two sites or more. Repeat --site for each.")
    if not 0 < port < 2**16 or port == control_port:
        raise InputError(f"--port {port} must be from 1 to 65535, and another than --control-port.")
    host, brought = _checked_host(host), _read_keys(own_keys, names)
    made = {name: keys.site_keys() for name in names if name not in brought}
    public = [(name, brought[name] if name in brought else made[name][1]) for name in names]
    table = {"connection": connection, "control-port": control_port, "sites": checked_sites(public, "--key")}
    server = validate_table(ServerConfig, table, "An option")

    values = {"port": port, "control_port": control_port, "connection": connection}
    values["server"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    values["listen"] = f"[::]:{port} ipv6only=off" if ":" in host else port
    certificates, folders = keys.certificates(host), _folder_names(names)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch, "kit")
        _fill(draft / "server", "server", values | {"sites": tomli_w.dumps(server.sites)}, certificates)
        for name, folder in folders.items():
            files = {AUTHORITY: certificates[AUTHORITY]} | ({SITE_KEY: made[name][0]} if name in made else {})
            _fill(draft / "sites" / folder, "site", values | {"site": tomli_w.dumps({"site": name})}, files)
        draft.replace(out)
    return {name: out / "sites" / folder for name, folder in folders.items()}


def _fill(folder: Path, role: str, values: Mapping[str, object], files: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, mode=0o700)
    texts = {file.name: _Template(file.read_text(encoding="utf-8")) for file in (TEMPLATES / role).iterdir()}
    for name, content in {
        **{n: text.substitute(values).encode() for n, text in texts.items()},
        **files,
    }.items():
        mode = {".key": 0o600, ".sh": 0o755}.get(Path(name).suffix, 0o644)
        with os.fdopen(os.open(folder / name, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(content)


def _checked_host(typed: str) -> str:
    with suppress(ValueError):
        return str(ip_address(typed.strip().strip("[]")))
    if not re.fullmatch(HOST_NAME, host := typed.strip().lower().removesuffix(".")):
        raise InputError(
            f"--host '{typed}' is no host name or IP address. Give the one by which the sites reach the "
            "server, with no https:// before it, and the port in --port."
        )
    return host


def _read_keys(files: Mapping[str, str | Path], names: Sequence[str]) -> dict[str, str]:
    found = {}
    for name, file in zip(site_names(list(files), "--key") if files else (), files.values(), strict=True):
        if name not in names:
            raise InputError(f"--key: {describe_unknown('site', name, names)}")
        try:
            with typed_path(file).open(encoding="utf-8-sig", errors="replace") as stream:
                found[name] = keys.as_line(keys.public_key(stream.read(MAX_FILE_BYTES), file))
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Name {name}'s .pub file.") from None
    return found


def _folder_names(names: Sequence[str]) -> dict[str, str]:
    """A site's name can hold anything, and must not become a path or a shell's word."""
    taken: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"\W+", "-", name.casefold()).strip("-")[:50] or "site"
        taken[next(f for n in count(1) if (f := plain if n == 1 else f"{plain}-{n}") not in taken)] = name
    return {name: folder for folder, name in taken.items()}
