"""Has the sites store their assignments, takes in changed data, and keeps removed pictures out."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core import events
from iff_fcu_app.core.errors import InputError, abridged
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.sites import Assignments
from iff_fcu_app.core.store.files import write_bytes
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.jobs.planning.data_changes import describe_changes
from strategies.transport.federation import Federation

ASSIGN_CLIENT = "clients.assign:AssignClient"


@dataclass(frozen=True)
class Accepted:
    """The changes in the sites' data that a job has taken in.

    Attributes:
        changed: The sites that have joined, or whose data has changed.
        shrunk: Those of them that have only lost images.
        assignments: Their new assignments. They hold once the job's model has become the current one.
    """

    changed: tuple[str, ...] = ()
    shrunk: tuple[str, ...] = ()
    assignments: Assignments = field(default_factory=Assignments)


def assign(
    federation: Federation,
    run: RunFolder,
    changed: Sequence[str] = (),
    joining: Sequence[str] = (),
    phase: int = 0,
) -> Accepted:
    """Have every site that lacks an assignment store one, and have some sites take in their data as it is.

    Args:
        federation: The sites, which follow any changed assignments from then on.
        run: The run folder.
        changed: The sites whose changed data is accepted.
        joining: The sites that join the run.
        phase: The number of the further training that the new images belong to.
    """
    site_registry = federation.site_registry or run.timeline().site_registry()
    federation.follow(site_registry)
    changes = federation.changes
    for site in changed:
        events.note(
            f"Taking the data of {site} as it is now: {describe_changes(changes[site]) or 'it has changed'}."
        )
    accepting = [*changed, *joining]
    # Format 1 let a request go on with changed data, and drew that site's splits anew.
    redrawn = {site for request in run.served() for site in request.record.changed}.union(changed)
    absent = [name for name in site_registry.audited if name not in federation.sites]
    config: Scalars = {"phase": phase, "joining": json.dumps(joining), "absent": json.dumps(absent)}

    def ask(sites: Sequence[str]) -> Assignments:
        assignments = _ask(federation, run, sites, config | {"redrawn": json.dumps(sorted(redrawn))})
        # Until something changes, simulated sites are spared preparing the same data once more.
        if accepting or federation.settings.deployed:
            follow(federation, assignments, [site for site in sites if site in accepting])
        return assignments

    lacking = [site for site in site_registry.sites if site in changes and not changes[site].assigned]
    lacking = [site for site in lacking if site not in accepting and site in federation.sites]
    if lacking and (federation.settings.deployed or not accepting):  # simulated sites share one assignment
        run.add_first_assignments(ask(lacking))
    if not accepting:
        return Accepted()
    shrunk = [
        site
        for site in changed
        if changes[site].assigned and not (changes[site].new or changes[site].altered)
    ]
    assignments = ask(accepting)
    if empty := [site for site in joining if site not in federation.sites]:
        raise InputError(f"{abridged(empty)} has no image to bring. Leave it out with sites.names.")
    return Accepted(tuple(accepting), tuple(shrunk), assignments)


def follow(federation: Federation, assignments: Assignments, changed: Iterable[str] = ()) -> None:
    """Have the sites of `federation` use the `assignments`, and fetch the records of the `changed` ones."""
    assert federation.site_registry
    federation.follow(federation.site_registry.with_assignments(assignments), changed)


def _ask(federation: Federation, run: RunFolder, sites: Sequence[str], config: Scalars) -> Assignments:
    """Have `sites` make their assignments, and store what the server keeps of those."""
    deployed = federation.settings.deployed
    if not deployed:  # any simulated node can answer for all
        run.sites_folder.mkdir(exist_ok=True)
        sites = [min(federation.changes, key=lambda name: name in federation.droppable)]
    versions: dict[str, str] = {}
    pictures = {}
    calls = []
    for site in sites:
        # A real site learns nothing of the others.
        own = {
            key: json.dumps([site] * (site in json.loads(str(config[key])))) for key in ("joining", "redrawn")
        }
        calls.append(federation.message(site, "query", ASSIGN_CLIENT, config | own if deployed else config))
    for site, reply in federation.exchange(calls).items():
        version = str(reply.metrics["version"])
        versions |= dict.fromkeys([site] if deployed else federation.names, version)
        for name, fingerprints in json.loads(str(reply.metrics["pictures"])).items():
            if name == site or not deployed or name.startswith(f"{site} ("):
                pictures[name] = run.pictures.write(fingerprints)
        if not deployed:
            write_bytes(run.sites_folder / f"{version}.npz", cast(bytes, reply.metrics["file"]))
    return Assignments(versions=versions, pictures=pictures)


def leave_out_copies(
    federation: Federation, run: RunFolder, assignments: Assignments, hosts: Mapping[str, str]
) -> dict[str, str]:
    """Have the remaining sites leave out their copies of removed pictures, and tell the user of all left out.

    Args:
        federation: The sites.
        run: The run folder, which has the pictures' fingerprints.
        assignments: The sites' assignments as they are now.
        hosts: For each site and part that has left or is leaving, the site that held it.

    Returns:
        The fingerprints that are left out from now on, for each site at which those have changed.
    """
    left_out = {}
    for site, copies in _copies(run, assignments, hosts, federation.sites.keys() - hosts.keys()):
        if copies.tobytes().hex() != assignments.left_out.get(site):
            left_out[site] = copies.tobytes().hex()
    if left_out:
        follow(federation, assignments | Assignments(left_out=left_out), left_out)
    return left_out


def note_left_out(federation: Federation) -> None:
    """Tell the user how many images each site leaves out."""
    counts = [
        f"{changes.left_out:,} at {site}" for site, changes in federation.changes.items() if changes.left_out
    ]
    if counts:
        events.note(
            "Left out, being copies of removed images or images of an erased patient: "
            f"{abridged(counts, 30)}."
        )


def holders_of_copies(
    run: RunFolder, assignments: Assignments, hosts: Mapping[str, str], remaining: Collection[str]
) -> dict[str, int]:
    """Return how many pictures of the leaving sites and parts in `hosts` each `remaining` site has used."""
    counts = {}
    for site, copies in _copies(run, assignments, hosts, remaining):
        unused = np.frombuffer(bytes.fromhex(assignments.left_out.get(site, "")), "<u8")
        if count := len(np.setdiff1d(copies, unused)):
            counts[site] = count
    return counts


def hosts_of_removed(timeline: Timeline) -> dict[str, str]:
    """Return, for each site and part that `timeline` has removed, the site that held it."""
    parts = {part: site for request in timeline.served for part, site in request.record.hosts.items()}
    return {name: parts.get(name, name) for name in timeline.removed()}


def _copies(
    run: RunFolder, assignments: Assignments, hosts: Mapping[str, str], sites: Iterable[str]
) -> Iterator[tuple[str, NDArray[np.uint64]]]:
    """Yield each of the `sites` that has pictures of the names in `hosts`, with their fingerprints."""

    def pictures(names: Iterable[str]) -> NDArray[np.uint64]:
        return np.unique(
            run.pictures.read(assignments.pictures[n] for n in names if n in assignments.pictures)
        )

    of_all = pictures(hosts)
    for site in sorted(sites):
        removed = of_all
        if site in hosts.values():  # a site sees to its own parts
            removed = pictures(name for name, host in hosts.items() if host != site)
        if len(removed):
            own = pictures([site])
            copies = own[removed[np.searchsorted(removed, own).clip(max=len(removed) - 1)] == own]
            if len(copies):
                yield site, copies
