"""Brings a frozen backbone to the sites that lack it, and has them compute their features."""

from iff_fcu_app.core import events
from iff_fcu_app.core.frozen import head_of
from iff_fcu_app.core.messages import MODEL, Scalars, to_record
from iff_fcu_app.core.weights import Weights
from strategies.transport.federation import Federation

RIDGE_CLIENT = "clients.ridge:RidgeClient"
# How long a site computes before it reports. A real site starts a new process for every call.
SIMULATED_SECONDS, DEPLOYED_SECONDS = 5, 60


def compute_features(federation: Federation, initial: Weights) -> None:
    """Have every site of `federation` compute the features that it lacks, with the weights `initial`.

    From then on, the job's messages carry only the head of a model.
    """
    waiting = [site for site in federation.sites if federation.host_of(site) not in federation.have_backbone]
    if not waiting:
        return
    settings = federation.settings
    longest = min(DEPLOYED_SECONDS if settings.deployed else SIMULATED_SECONDS, settings.compute.timeout / 4)
    # The first call only asks, so a site that has the backbone is never sent it again.
    model, seconds = to_record(head_of(initial)), 0.0
    done = dict.fromkeys(waiting, 0)
    totals = {site: federation.sites[site].size for site in waiting}
    while waiting:
        calls = []
        for site in waiting:
            task: Scalars = {"done": done[site], "seconds": seconds}
            calls.append(federation.message(site, "query", RIDGE_CLIENT, task, {MODEL: model}))
        replies = federation.exchange(calls)
        waiting = []
        for site, reply in replies.items():
            if reply.metrics:
                federation.have_backbone.add(site)
                done[site], totals[site] = int(reply.metrics["done"]), int(reply.metrics["total"])
            else:
                federation.have_backbone.discard(site)
            if not reply.metrics or done[site] < totals[site]:
                waiting.append(site)
        if waiting or seconds:
            events.progress("Computing features", sum(done.values()), sum(totals.values()))
        if waiting and not seconds:
            model, seconds = to_record(initial), longest
