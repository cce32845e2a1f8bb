"""Calls that a real site answers from its own records, which it can do even after it has left."""

from collections.abc import Mapping

from flwr.serverapp import Grid

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.messages import CallHeader, RecordsKind, Scalars, pack_call, unpack_reply
from iff_fcu_app.core.sites import SiteRegistry
from strategies.transport.discovery import online
from strategies.transport.retries import RetryingSender


def ask_online_sites(
    grid: Grid,
    settings: Settings,
    site_registry: SiteRegistry,
    kind: RecordsKind,
    configs: Mapping[str, Scalars],
) -> tuple[dict[str, Scalars], dict[str, str]]:
    """Send one call to each site that is online, and wait for no other.

    Args:
        grid: Flower's connection to the nodes.
        settings: The job's settings.
        site_registry: The run's sites.
        kind: What the sites are asked.
        configs: The call's values for each site to ask.

    Returns:
        The answers by site, and for each other site the reason why it gave none.
    """
    nodes = online(grid, configs)
    calls = []
    for site, node in nodes.items():
        header = CallHeader(
            client="", settings=settings, spec=None, site_registry=site_registry.seen_by(site)
        )
        calls.append((site, pack_call(node, kind, header, configs[site], {})))
    sender = RetryingSender(grid, settings.compute)
    answers, reasons = {}, {site: f"{site} is offline." for site in configs if site not in nodes}
    for site, reply in zip(nodes, sender.deliver(calls, None, no_retry=nodes), strict=True):
        if reply.has_error():
            reasons[site] = sender.fault(site, reply).text
        else:
            answers[site] = unpack_reply(reply).metrics
    return answers, reasons
