"""Node discovery: finds out, at the start of a job, which of Flower's nodes is which site."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import cast

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import JobError, abridged
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.sites import SiteRegistry, in_natural_order
from strategies.transport import site_checks
from strategies.transport.retries import Fault, raise_faults

NODE_WAIT_SECONDS = 30
WORKER_WAIT_SECONDS = 300

# Each site's node id and its description of itself, by the site's name, in the sites' order.
Answers = dict[str, tuple[int, Scalars]]
# Takes node ids by name, asks the nodes to describe themselves, and returns the answers and faults by name.
Ask = Callable[[Mapping[str, int]], tuple[dict[str, Scalars], dict[str, Fault]]]


def online(grid: Grid, names: Collection[str] | None = None) -> dict[str, int]:
    """Return the ids of the real nodes that are online, by the names under which their keys are registered.

    Args:
        grid: Flower's connection to the nodes.
        names: If given, nodes with other names are left out.

    Raises:
        InputError: Two of the nodes have the same name.
    """
    nodes = [node for node in grid.get_nodes() if node.name and (names is None or node.name in names)]
    site_checks.check_names(node.name for node in nodes)
    return {node.name: node.node_id for node in nodes}


def discover_real_sites(
    grid: Grid, settings: Settings, site_registry: SiteRegistry | None, quorum: int, ask: Ask
) -> Answers:
    """Wait for a deployment's sites to come online, and return the answers of those that reply.

    A site that is gone gets no message. A removed site that is only being audited is not waited for.

    Args:
        grid: Flower's connection to the nodes.
        settings: The job's settings.
        site_registry: The run's sites, or None in a run's first job.
        quorum: The fewest sites that the job can begin with, or 0 if it needs them all.
        ask: Asks nodes to describe themselves.

    Raises:
        JobError: Too few sites come online or answer.
        InputError: The sites' names or their input are wrong.
    """
    names = _expected_names(grid, settings, site_registry)
    audited = site_registry.audited if site_registry else ()
    needed = [name for name in names if name not in audited]
    fewest = min(quorum, len(needed)) if quorum else len(needed)
    nodes = _wait_for_sites(grid, names, needed, fewest, settings.compute.reconnect)

    answers, faults = ask({name: nodes[name] for name in names if name in nodes})
    if len(answers.keys() & needed) < fewest:
        raise_faults({name: fault for name, fault in faults.items() if name in needed})
    for fault in faults.values():
        events.note(fault.text)
    site_checks.check_own_names({name: str(answer["name"]) for name, answer in answers.items()})
    return {name: (nodes[name], answer) for name, answer in answers.items()}


def _expected_names(grid: Grid, settings: Settings, site_registry: SiteRegistry | None) -> list[str]:
    """Return the sites to look for: the run's, or else those of `sites.names`, or else all online ones."""
    if site_registry:
        return [name for name in site_registry.sites if name not in site_registry.gone]
    names = in_natural_order(set(settings.sites.names or online(grid)))
    if len(names) < 2:
        raise JobError("Fewer than two named nodes are online. List the sites to wait for in sites.names.")
    return names


def _wait_for_sites(
    grid: Grid, names: Collection[str], needed: Collection[str], fewest: int, seconds: float
) -> dict[str, int]:
    """Wait until at least `fewest` of the `needed` sites are online, and return the nodes among `names`."""
    deadline = time.monotonic() + seconds
    wait_announced = False
    while True:
        nodes = online(grid, names)
        if len(nodes.keys() & needed) >= fewest:
            return nodes
        offline = abridged([name for name in needed if name not in nodes])
        if time.monotonic() >= deadline:
            raise JobError(
                f"No node of {offline} came online within compute.reconnect = {seconds:g} "
                "seconds. Start it, and repeat the command."
            )
        if not wait_announced:
            events.note(f"Waiting for {offline} to come online.")
            wait_announced = True
        time.sleep(1)


def discover_simulated_sites(grid: Grid, site_registry: SiteRegistry | None, ask: Ask) -> Answers:
    """Ask a simulation's nodes which sites they are, and return their answers.

    Simulated nodes have no names. If the data names the sites, only an answer tells how many there are, so
    this goes on asking until that many have answered.

    Args:
        grid: Flower's connection to the nodes.
        site_registry: The run's sites, or None in a run's first job.
        ask: Asks nodes to describe themselves.
    """
    needed: set[str] = set()
    if site_registry:
        needed = set(site_registry.sites).difference(site_registry.gone, site_registry.audited)
    answers: dict[int, Scalars] = {}
    count = 1
    while len(answers) < count:
        nodes = {f"node {node}": node for node in _wait_for_nodes(grid, count) if node not in answers}
        new_answers, faults = ask(nodes)
        answers |= {nodes[name]: answer for name, answer in new_answers.items()}
        answered = {answer["name"] for answer in answers.values()}
        if site_registry and faults and needed <= answered:
            break  # every needed site has answered, so the faults are those of removed sites
        raise_faults(faults)
        count = max(int(answer["sites"]) for answer in answers.values())
    in_order = sorted(answers.items(), key=lambda item: int(item[1]["position"]))
    return {str(answer["name"]): (node, answer) for node, answer in in_order}


def count_simulated_nodes(grid: Grid) -> int:
    """Return the number of nodes in the simulation of `grid`, which may still be starting them."""
    call = Message(RecordDict(), _wait_for_nodes(grid, 1)[0], "query.nodes")
    for reply in grid.send_and_receive([call], timeout=WORKER_WAIT_SECONDS):
        if reply.has_content():
            return cast(int, reply.content.metric_records["nodes"]["count"])
    raise JobError(
        "Flower's nodes do not answer as simulated ones. Give real ones' connection in compute.connection, "
        'or lower the CPUs of simulated ones with --federation-config "client-resources-num-cpus=1".'
    )


def _wait_for_nodes(grid: Grid, count: int) -> list[int]:
    """Wait until at least `count` simulated nodes are up, and return their ids."""
    deadline = time.monotonic() + NODE_WAIT_SECONDS
    while True:
        nodes = list(grid.get_node_ids())
        if len(nodes) >= count:
            return nodes
        if time.monotonic() > deadline:
            raise JobError(f"Only {len(nodes)} of Flower's nodes came up within {NODE_WAIT_SECONDS} seconds.")
        time.sleep(0.05)
