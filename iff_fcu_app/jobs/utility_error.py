"""Finds the standard error of an unlearned model's change in macro-F1, with the patient as the unit."""

import json
from collections.abc import Collection, Mapping, Sequence
from math import sqrt

from iff_fcu_app.audit.utility import macro_f1_slopes
from iff_fcu_app.audit.verdict import UTILITY_CHECK
from iff_fcu_app.core.messages import MODEL, Scalars, to_record
from iff_fcu_app.core.metrics import Evaluation, over_sites
from iff_fcu_app.core.store.audit_record import Audit, Measure, State
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from strategies.transport.federation import Federation

UTILITY_CLIENT = "clients.utility:UtilityClient"

# The fields `error` and `patients` of the measure of macro-F1, or nothing if they are unknown.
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
        matrix = over_sites(evaluation, remaining, "test")
        if not matrix.any():
            return {}
        slopes[name] = json.dumps(macro_f1_slopes(matrix).tolist())
        arrays[name] = to_record(checkpoint.model())
    calls = (federation.message(site, "evaluate", UTILITY_CLIENT, slopes, arrays) for site in remaining)
    replies = federation.exchange(calls).values()
    variance = sum(float(reply.metrics["variance"]) for reply in replies)
    return {"error": sqrt(variance), "patients": sum(reply.examples for reply in replies)}


def of_earlier_audit(earlier: Audit) -> Uncertainty:
    """Return the uncertainty of macro-F1 in an `earlier` audit, if that audit counted patients."""
    for check in earlier.checks:
        if check.name == UTILITY_CHECK and check.patients:
            return {"error": check.error, "patients": check.patients}
    return {}


def add_to(measures: Mapping[State, dict[str, Measure]], uncertainty: Uncertainty) -> None:
    """Give macro-F1 in `measures` its `uncertainty`. That of the served model stands for its copies."""
    for by_name in measures.values():
        if UTILITY_CHECK in by_name:
            by_name[UTILITY_CHECK] = by_name[UTILITY_CHECK].model_copy(update=uncertainty)
