"""Which site a node stands for, and where its data is: dealt out by a simulation, or a SuperNode's own."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from flwr.app import ConfigRecord, Context

from iff_fcu_app.core import events
from iff_fcu_app.core.config import DataSettings, Settings, SiteSettings
from iff_fcu_app.core.config_io import validate_table
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import CallHeader
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.data.sites import PreparedSites, Site
from iff_fcu_app.runtime.node_config import NodeConfig


@dataclass(frozen=True)
class Host:
    name: str
    settings: Settings
    prepared: PreparedSites
    open: Callable[[str], Site]


class SimulatedSites:
    """The sites of one simulated job. They are found for its first message, and kept for the others.

    Args:
        from_launcher: The sites as the launcher has prepared them, if this process can see those.
    """

    def __init__(self, from_launcher: PreparedSites | None) -> None:
        self._from_launcher = from_launcher
        self._key: object = None  # the settings and the registry that the sites were last found for

    def host(self, context: Context, header: CallHeader) -> Host:
        """Return the site that the node of `context` stands for, in the job that `header` describes."""
        settings = header.settings
        key = (settings.data, settings.sites, header.site_registry)
        if key != self._key:
            self._prepared = self._find(*key)
            self._open = lru_cache(maxsize=128)(self._prepared.open)  # each holds a file open
            self._key = key
        nodes, names = context.node_config["num-partitions"], self._prepared.names
        if nodes != len(names):
            raise InputError(
                f"Flower has {nodes} simulated nodes, but there are {len(names)} sites. Pass "
                f'--federation-config "num-supernodes={len(names)} client-resources-num-cpus=1" to flwr run.'
            )
        return Host(names[int(context.node_config["partition-id"])], settings, self._prepared, self._open)

    def _find(
        self, data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None
    ) -> PreparedSites:
        parts = site_registry.parts if site_registry else ()
        if self._from_launcher and self._from_launcher.parts == parts:
            return self._from_launcher
        prepared, notes = _prepared(data, sites, site_registry)
        if not self._from_launcher:  # which has told the user already
            for note in notes:
                events.note(note)
        return prepared


def is_simulated(context: Context) -> bool:
    """Return whether `context` is a simulated node's, and not a real SuperNode's."""
    return context.node_config.keys() == {"partition-id", "num-partitions"}


def deployed(context: Context, header: CallHeader) -> Host:
    if not header.settings.deployed:
        raise InputError("These are real SuperNodes. Give the connection's name in compute.connection.")
    node = validate_table(NodeConfig, context.node_config, "Its node config").anchored(Path.cwd())
    settings = node.applied_to(header.settings)
    add_import_path(node.code_path)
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


def _prepared(
    data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None
) -> tuple[PreparedSites, list[str]]:
    from iff_fcu_app.data.preparation import prepare_sites  # which most messages have no need of

    return prepare_sites(data, sites, site_registry, lambda *_: None)
