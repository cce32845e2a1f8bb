"""Which site a node stands for, and where its data is: dealt out by a simulation, or a SuperNode's own."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from flwr.app import ConfigRecord, Context

from iff_fcu_app.core import events
from iff_fcu_app.core.config import DataSettings, Settings, SiteSettings
from iff_fcu_app.core.config_io import checked
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import CallHeader
from iff_fcu_app.core.plugins import look_in
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.data.sites import PREPARED_VARIABLE, PreparedSites, Site
from iff_fcu_app.runtime.node_config import NodeConfig


@dataclass(frozen=True)
class Host:
    name: str
    settings: Settings
    prepared: PreparedSites
    open: Callable[[str], Site]


def simulated(context: Context, header: CallHeader) -> Host:
    settings = header.settings
    prepared, open_site = _dealt_out(context.run_id, settings.data, settings.sites, header.site_registry)
    nodes, count = context.node_config["num-partitions"], len(prepared.names)
    if nodes != count:
        raise InputError(
            f"Flower has {nodes} simulated nodes, but there are {count} sites. "
            f'Pass --federation-config "num-supernodes={count} client-resources-num-cpus=1" to flwr run.'
        )
    return Host(prepared.names[int(context.node_config["partition-id"])], settings, prepared, open_site)


def deployed(context: Context, header: CallHeader) -> Host:
    if not header.settings.deployed:
        raise InputError("These are real SuperNodes. Give the connection's name in compute.connection.")
    node = checked(NodeConfig, context.node_config, "Its node config").anchored(Path.cwd())
    settings = node.applied_to(header.settings)
    look_in(node.code_path)
    if node.threads:
        import torch

        torch.set_num_threads(node.threads)

    # Each message gets a new process, so the SuperNode keeps what the job's first one has found.
    key = hashlib.sha256(ascii([context.run_id, settings.data, header.site_registry]).encode()).hexdigest()
    if (kept := context.state.config_records.get("prepared")) and kept["key"] == key:
        prepared = PreparedSites.model_validate_json(str(kept["json"]))
    else:
        prepared, notes = _prepared(settings.data, settings.sites, header.site_registry)
        for note in notes:
            logging.getLogger("flwr").info("%s", note)
        context.state["prepared"] = ConfigRecord({"key": key, "json": prepared.model_dump_json()})

    def open_site(name: str) -> Site:
        site = prepared.open(name)
        files = "" if header.site_registry else prepared.files(name)  # which a new run compares
        return replace(site, record=site.record.redacted(), share_limit=node.share_images, files=files)

    return Host(node.site, settings, prepared, open_site)


@lru_cache(maxsize=1)
def _dealt_out(
    run_id: int, data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None
) -> tuple[PreparedSites, Callable[[str], Site]]:
    """A Ray worker serves many messages, and finds the sites for the first only."""
    path = os.environ.get(PREPARED_VARIABLE)  # the launcher has done the work
    prepared = PreparedSites.model_validate_json(Path(path).read_bytes()) if path else None
    if not prepared or prepared.parts != (site_registry.parts if site_registry else ()):
        prepared, notes = _prepared(data, sites, site_registry)
        for note in () if path else notes:
            events.note(note)
    return prepared, lru_cache(maxsize=128)(prepared.open)  # each holds a file open


def _prepared(
    data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None
) -> tuple[PreparedSites, list[str]]:
    from iff_fcu_app.data.preparation import prepare_sites  # which most messages have no need of

    return prepare_sites(data, sites, site_registry, lambda *_: None)
