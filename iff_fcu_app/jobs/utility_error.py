"""Finds the standard error of an unlearned model's change in its score, with the patient as the unit."""

import json
from collections.abc import Collection, Mapping, Sequence
from math import sqrt

from iff_fcu_app.audit.verdict import HEADLINE_CHECKS
from iff_fcu_app.core.messages import MODEL, Scalars, to_record
from iff_fcu_app.core.metrics import Evaluation, over_sites
from iff_fcu_app.core.store.audit_record import Audit, Measure, State
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from strategies.transport.federation import Federation

UTILITY_CLIENT = "clients.utility:UtilityClient"

# The fields `error` and `patients` of the measure of the score, or nothing if they are unknown.
Uncertainty = dict[str, float]


def ask_sites(
    federation: Federation,
    remaining: Collection[str],
    start: CheckpointFolder,
    before: Evaluation,
    candidate: CheckpointFolder,
    retrains: Sequence[CheckpointFolder],
) -> Uncertainty:
    """Have the remaining sites compare the models on their test patients, and return the uncertainty.

    Args:
        federation: The sites.
        remaining: The names of the sites to ask.
        start: The model from before the request, which is the reference if there is no retrain. If it is
            needed and a purge has deleted it, the result is empty.
        before: That model's scores.
        candidate: The unlearned model.
        retrains: The retrains, whose mean is the reference.
    """
    models: dict[str, tuple[CheckpointFolder, Evaluation]] = {
        MODEL: (candidate, candidate.result().evaluation)
    }
    for number, retrain in enumerate(retrains):
        models[f"retrain-{number}"] = (retrain, retrain.result().evaluation)
    if not retrains:
        if not start.has_model:
            return {}
        models["before"] = (start, before)

    slopes: Scalars = {}
    arrays = {}
    for name, (checkpoint, evaluation) in models.items():
        stats = over_sites(evaluation, remaining, "test")
        if federation.task.overall(stats) is None:
            return {}
        slopes[name] = json.dumps(federation.task.slopes(stats).tolist())
        arrays[name] = to_record(checkpoint.model())
    calls = (federation.message(site, "evaluate", UTILITY_CLIENT, slopes, arrays) for site in remaining)
    replies = federation.exchange(calls).values()
    variance = sum(float(reply.metrics["variance"]) for reply in replies)
    return {"error": sqrt(variance), "patients": sum(reply.examples for reply in replies)}


def of_earlier_audit(earlier: Audit) -> Uncertainty:
    """Return the uncertainty of the score in an `earlier` audit, if that audit counted patients."""
    for check in earlier.checks:
        if check.name in HEADLINE_CHECKS and check.patients:
            return {"error": check.error, "patients": check.patients}
    return {}


def add_to(measures: Mapping[State, dict[str, Measure]], uncertainty: Uncertainty) -> None:
    """Give the score in `measures` its `uncertainty`. That of the served model stands for its copies."""
    for by_name in measures.values():
        for name in by_name.keys() & HEADLINE_CHECKS:
            by_name[name] = by_name[name].model_copy(update=uncertainty)
