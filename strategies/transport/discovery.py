"""Finds out which node is which site, at the start of a job."""

import time
from collections.abc import Callable, Collection, Mapping

from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import JobError, abridged
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.sites import SiteRegistry, in_natural_order
from strategies.transport import site_checks
from strategies.transport.retries import Fault, raise_faults

NODE_WAIT_SECONDS = 30

Answers = dict[str, tuple[int, Scalars]]  # in the sites' order, each with its node
Ask = Callable[[Mapping[str, int]], tuple[dict[str, Scalars], dict[str, Fault]]]


def online(grid: Grid, names: Collection[str] | None = None) -> dict[str, int]:
    """Real nodes, by the names that their keys are registered under."""
    nodes = [node for node in grid.get_nodes() if node.name and (names is None or node.name in names)]
    site_checks.check_names(node.name for node in nodes)
    return {node.name: node.node_id for node in nodes}


def discover_real_sites(
    grid: Grid, settings: Settings, site_registry: SiteRegistry | None, quorum: int, ask: Ask
) -> Answers:
    """A site that is gone gets no message."""
    if site_registry:
        names = [name for name in site_registry.sites if name not in site_registry.gone]
    elif len(names := in_natural_order(set(settings.sites.names or online(grid)))) < 2:
        raise JobError("Fewer than two named nodes are online. List the sites to wait for in sites.names.")
    audited = site_registry.audited if site_registry else ()
    needed, compute = [name for name in names if name not in audited], settings.compute
    least = min(quorum or len(needed), len(needed))
    deadline, told = time.monotonic() + compute.reconnect, False
    while len((nodes := online(grid, names)).keys() & needed) < least:
        offline = abridged([name for name in needed if name not in nodes])
        if time.monotonic() >= deadline:
            raise JobError(
                f"No node of {offline} came online within compute.reconnect = {compute.reconnect:g} "
                "seconds. Start it, and repeat the command."
            )
        if not told:
            events.note(f"Waiting for {offline} to come online.")
        told = True
        time.sleep(1)
    answers, faults = ask({name: nodes[name] for name in names if name in nodes})
    if len(answers.keys() & needed) < least:
        raise_faults({name: fault for name, fault in faults.items() if name in needed})
    for fault in faults.values():
        events.note(fault.text)
    site_checks.check_own_names({name: str(answer["name"]) for name, answer in answers.items()})
    return {name: (nodes[name], answer) for name, answer in answers.items()}


def discover_simulated_sites(grid: Grid, site_registry: SiteRegistry | None, ask: Ask) -> Answers:
    """Its nodes have no names. Where the data names the sites, only an answer tells how many there are."""
    needed = (
        set(site_registry.sites).difference(site_registry.gone, site_registry.audited)
        if site_registry
        else set()
    )
    answers: dict[int, Scalars] = {}
    count = 1
    while len(answers) < count:
        nodes = {f"node {node}": node for node in _wait_for_nodes(grid, count) if node not in answers}
        new, faults = ask(nodes)
        answers |= {nodes[name]: answer for name, answer in new.items()}
        if site_registry and needed <= {answer["name"] for answer in answers.values()} and faults:
            break  # so the silent ones have been removed
        raise_faults(faults)
        count = max(int(answer["sites"]) for answer in answers.values())
    in_order = sorted(answers.items(), key=lambda item: int(item[1]["position"]))
    return {str(answer["name"]): (node, answer) for node, answer in in_order}


def _wait_for_nodes(grid: Grid, count: int) -> list[int]:
    deadline = time.monotonic() + NODE_WAIT_SECONDS
    while len(nodes := list(grid.get_node_ids())) < count:
        if time.monotonic() > deadline:
            raise JobError(f"Only {len(nodes)} of Flower's nodes came up within {NODE_WAIT_SECONDS} seconds.")
        time.sleep(0.05)
    return nodes
