"""Finds the site that a Flower node stands for, and that site's data.

A simulation assigns one site to each node. A real SuperNode names its site and its data in its node config.
"""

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
from iff_fcu_app.data.site_store import LastJob, SiteStore
from iff_fcu_app.data.sites import PreparedSites, Site
from iff_fcu_app.runtime.approval import check_approved
from iff_fcu_app.runtime.node_config import NodeConfig


@dataclass(frozen=True)
class Host:
    """The site that a node stands for, in one job.

    Attributes:
        name: The site's name.
        settings: The job's settings as they hold at this site. A real site has put in its own paths.
        site_registry: The run's sites, with this machine's own folder of assignments.
        prepared: The sites whose data this machine has in its cache.
        open: Returns the data of the site, or of a part of it, by its name and any phase of the training.
    """

    name: str
    settings: Settings
    site_registry: SiteRegistry | None
    prepared: PreparedSites
    open: Callable[[str, int | None], Site]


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
            self._prepared = self._find_sites(settings.data, settings.sites, header.site_registry)
            self._open = lru_cache(maxsize=128)(self._prepared.open)  # each holds a file open
            self._key = key
        nodes = context.node_config["num-partitions"]
        names = self._prepared.names
        if nodes != len(names):
            raise InputError(
                f"Flower has {nodes} simulated nodes, but there are {len(names)} sites. Pass "
                f'--federation-config "num-supernodes={len(names)} client-resources-num-cpus=1" to flwr run.'
            )
        name = names[int(context.node_config["partition-id"])]
        return Host(name, settings, header.site_registry, self._prepared, self._open)

    def _find_sites(
        self, data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None
    ) -> PreparedSites:
        """Return the launcher's sites if they have the same partition and parts, or else prepare them."""
        if self._from_launcher and self._from_launcher.serves(site_registry, sites.seed):
            return self._from_launcher
        prepared, notes = _prepare_sites(data, sites, site_registry)
        if not self._from_launcher:  # a launcher has shown these notes already
            for note in notes:
                events.note(note)
        return prepared


def is_simulated(context: Context) -> bool:
    """Return whether `context` is a simulated node's, and not a real SuperNode's."""
    return context.node_config.keys() == {"partition-id", "num-partitions"}


def node_config(context: Context) -> NodeConfig:
    """Return the settings of the real site that `context` belongs to, or raise an InputError."""
    return validate_table(NodeConfig, context.node_config, "Its node config").anchored(Path.cwd())


def deployed(context: Context, header: CallHeader) -> Host:
    """Return the real site that the node config in `context` describes, for the job in `header`.

    Raises:
        InputError: The job is a simulation, or the node config or the site's data does not suit the job.
    """
    if not header.settings.deployed:
        raise InputError("These are real SuperNodes. Give the connection's name in compute.connection.")
    node = node_config(context)
    settings = node.applied_to(header.settings)
    add_import_path(node.code_path)
    if node.threads:
        import torch

        torch.set_num_threads(node.threads)

    check_approved(node, settings, header)
    site_registry = node.with_own_folder(header.site_registry) if header.site_registry else None
    prepared = _prepare_once_per_job(context, settings, site_registry)

    def open_site(name: str, phase: int | None) -> Site:
        site = prepared.open(name, phase)
        # Only a new run compares the sites' hashes of their files, to find two sites with the same data.
        files = "" if header.site_registry else prepared.files(name)
        return replace(
            site,
            record=site.record.redacted(),
            share_limit=node.share_images,
            share_labels=node.share_labels,
            changes=site.changes.model_copy(update={"examples": ()}),
            files=files,
            warnings=prepared.warnings,
            share_columns=node.share_columns.splitlines(),
        )

    return Host(node.site, settings, site_registry, prepared, open_site)


def _prepare_once_per_job(
    context: Context, settings: Settings, site_registry: SiteRegistry | None
) -> PreparedSites:
    """Prepare a real site's data, or return what an earlier message of the same job has prepared.

    Each message gets a new process, so the result is kept in the SuperNode's state.
    """
    key = hashlib.sha256(ascii([context.run_id, settings.data, site_registry]).encode()).hexdigest()
    kept = context.state.config_records.get("prepared")
    if kept and kept["key"] == key:
        return PreparedSites.model_validate_json(str(kept["json"]))
    if site_registry and site_registry.run_id:
        SiteStore(site_registry.folder).note_job(LastJob(data=settings.data, site_registry=site_registry))
    prepared, notes = _prepare_sites(settings.data, settings.sites, site_registry)
    for note in notes:
        logging.getLogger("flwr").info("%s", note)
    context.state["prepared"] = ConfigRecord({"key": key, "json": prepared.model_dump_json()})
    return prepared


def _prepare_sites(
    data: DataSettings, sites: SiteSettings, site_registry: SiteRegistry | None
) -> tuple[PreparedSites, list[str]]:
    """Prepare the sites without showing any progress, and return them with the notes for the user."""
    from iff_fcu_app.data.preparation import prepare_sites  # most messages do not need this import

    return prepare_sites(data, sites, site_registry, lambda *_: None)
