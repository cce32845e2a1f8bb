"""Has the sites score a model."""

import json
from collections.abc import Iterable

from iff_fcu_app.core.arrays import Stats
from iff_fcu_app.core.messages import MODEL, Scalars, to_record, unpack_reply
from iff_fcu_app.core.metrics import pooled
from iff_fcu_app.core.store.checkpoint_folder import Progress, Result
from iff_fcu_app.core.weights import Weights
from strategies.transport.federation import SITE_CLIENT, Federation

CENTRAL_TEST_CLIENT = "clients.central_test_set:CentralTestClient"


def score_model(federation: Federation, weights: Weights, progress: Progress, quorum: int = 0) -> Result:
    """Have every site score a model on all its splits, and return the result.

    A leaving site is asked too, because only it can measure the forget error, Error^f.

    Args:
        federation: The sites to ask.
        weights: The model to score.
        progress: The rounds and the cost that made the model, which the result repeats.
        quorum: The fewest sites that must answer, or 0 if all must.
    """
    arrays = {MODEL: to_record(weights)}
    calls = [federation.message(site, "evaluate", SITE_CLIENT, {}, arrays) for site in federation.sites]
    replies, _ = federation.send_with_quorum(calls, None, quorum)
    evaluation = {}
    for site, reply in replies.items():
        matrices = unpack_reply(reply).metrics
        evaluation[site] = {split: json.loads(str(matrix)) for split, matrix in matrices.items()}
    central = None
    if federation.settings.sites.central_test:  # any simulated node can read it
        site = min(replies, key=lambda name: name in federation.droppable)
        call = federation.message(site, "evaluate", CENTRAL_TEST_CLIENT, {}, arrays)
        central = json.loads(str(federation.exchange([call])[site].metrics["test"]))
    return Result.model_validate(progress.model_dump() | {"evaluation": evaluation, "central": central})


def stats_on(federation: Federation, weights: Weights, sites: Iterable[str], split: str) -> Stats:
    """Return the stats of `weights` on one `split`, over those `sites` that are still in `federation`."""
    arrays = {MODEL: to_record(weights)}
    config: Scalars = {"split": split}
    present = [site for site in sites if site in federation.sites]
    calls = [federation.message(site, "evaluate", SITE_CLIENT, config, arrays) for site in present]
    return pooled(json.loads(str(reply.metrics[split])) for reply in federation.exchange(calls).values())
