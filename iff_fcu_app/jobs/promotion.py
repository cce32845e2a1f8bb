"""Decides which model becomes the current one: it withholds a collapsed model, holds one, and goes back."""

import shutil
from itertools import pairwise

from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.core import events
from iff_fcu_app.core.errors import InputError, JobError, abridged
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Result
from iff_fcu_app.core.store.files import now
from iff_fcu_app.core.store.request import Request
from iff_fcu_app.core.store.retrains import all_retrains
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.jobs.planning.purge_order import data_versions

INSIST = "To take this model all the same, add --insist."
HELD = "The new model is held, and the current one stays. `iff-fcu approve RUN` makes it the current model."


def promote_request(run: RunFolder, request: Request, insist: bool, hold: bool = False) -> bool:
    """Record the outcome of a finished `request`, and return whether its model has become the current one.

    Raises:
        JobError: The model has collapsed, and the operator does not `insist`.
    """
    record = request.record
    before = run.timeline(request.leaving).scores_before(request).evaluation
    reason = collapse(run.task(), before, request.checkpoint.result().evaluation, record.remaining)
    digest = request.checkpoint.digest()
    if reason and not insist:
        request.update_record("withheld", model_after=digest, collapse=reason)
        remedy = (
            "Repeat the request with another method, more recover.rounds or a gentler setting, such as a "
            "lower unlearn.learning-rate if that is fixed."
        )
        if record.settings.model.freeze:
            remedy = "It is the model that the remaining data gives, so no method does better."
        raise JobError(
            f"The unlearned model has collapsed, so the current model stays as it was. {reason} {remedy} "
            f"{INSIST}"
        )
    if hold:
        request.update_record("held for approval", model_after=digest, collapse=reason, held=True)
        events.note(HELD)
        return False
    # In this order, a request never counts as served while the old model is still the current one.
    run.promote_model(request.checkpoint.model())
    request.update_record("served", True, model_after=digest, collapse=reason, held=False, served=now())
    run.drop_old_sums()
    return True


def promote_training(
    run: RunFolder,
    checkpoint: CheckpointFolder,
    weights: Weights,
    result: Result,
    insist: bool,
    hold: bool = False,
) -> None:
    """Make the `weights` of a further training the current model, or keep them aside with their `result`.

    Raises:
        JobError: The model has collapsed, and the operator does not `insist`.
    """
    reason = training_collapse(run, result)
    if hold or (reason and not insist):
        if not checkpoint.held.finished:
            checkpoint.held.finish(weights, result)
        if reason and not insist:
            raise JobError(
                "The model has collapsed in further training, so the current model stays as it was. "
                f"{reason} Check the sites' data, or give another --to-round. {INSIST}"
            )
        events.note(HELD)
        return
    run.finish_training(checkpoint, weights, result)
    if checkpoint.held.finished:
        run.chain.delete(checkpoint.held.folder, "held model approved")
    run.drop_old_sums()


def training_collapse(run: RunFolder, result: Result) -> str | None:
    """Describe how a model with this `result` has collapsed against the current one, if it has."""
    before = run.timeline().latest_model().result().evaluation
    return collapse(run.task(), before, result.evaluation, before.keys() & result.evaluation.keys())


def approve(run: RunFolder, insist: bool) -> None:
    """Make the model that waits in `run` the current one. The caller must hold the run's lock.

    Raises:
        InputError: No model waits.
        JobError: The model has collapsed, and the operator does not `insist`.
    """
    waiting = run.waiting()
    if isinstance(waiting, Request):
        promote_request(run, waiting, insist)
    elif waiting:
        promote_training(run, waiting, waiting.held.model(), waiting.held.result(), insist)
    else:
        raise InputError(
            f"No finished model waits in {run.path}. `train-more --hold` and `unlearn --hold` hold one."
        )


def withdraw(run: RunFolder, number: int) -> None:
    """Delete the unserved attempt `number`, with the unserved ones just before it for the same images."""
    request = run.request(number)
    if request.record.served:
        raise InputError(
            f"Request {number} has been served, and every model from before it holds the data that it has "
            "removed. To try another method, repeat the request with --method."
        )
    if number != len(run.requests()):
        raise InputError(f"Request {number} was given up before a later one, so it holds nothing up.")
    while (
        (requests := run.requests())
        and requests[-1].leaving == request.leaving
        and not requests[-1].record.served
    ):
        run.discard(requests[-1])


def roll_back(run: RunFolder, to_round: int | None) -> None:
    """Undo the last further training of `run`, or all since round `to_round`. The caller must hold the lock.

    Raises:
        InputError: The earlier model holds removed data, or there is none.
    """
    timeline = run.timeline()
    for request in run.requests()[-1:]:
        if request.open or not timeline.request_for(request.leaving):
            raise InputError(
                f"The request for {request.site} has not been served. Serve it first or, to withdraw it, add "
                f"--request {request.number}."
            )
    start = timeline.checkpoints()[-1]
    finished = [each for each in start.further() if each.finished]
    unfinished = [each for each in start.further() if not each.finished]
    first_round = timeline.rounds() - sum(each.result().rounds for each in finished)
    models = {first_round: start} | {int(each.folder.name): each for each in finished}
    if to_round is None:
        to_round = timeline.rounds() if unfinished else [first_round - 1, *models][-2]
    if to_round not in models:
        if to_round < first_round and timeline.served:
            raise InputError(
                f"Every earlier model holds {timeline.served[-1].site}, which has been removed since. The "
                f"run cannot go back beyond that request's model, of round {first_round}."
            )
        raise InputError(
            f"The run has no such model to go back to. It has those of round {abridged(list(models))}."
        )
    for checkpoint in unfinished:
        run.chain.delete(checkpoint.folder, "unfinished further training discarded")
    rounds = [number for number in models if number >= to_round]
    for number in rounds[:-1]:
        models[number].array_names()  # raises now if one of the models is lost
    for earlier, later in reversed(list(pairwise(rounds))):
        run.promote_model(models[earlier].model())
        run.chain.delete(models[later].folder, f"rolled back to round {earlier}", promotes=True)
    run.restore_current()  # an interrupted job may have promoted the model that has just been discarded
    known = set.union(*data_versions(run))
    for retrains in all_retrains(run.retrains_folder):
        if not known.issuperset(retrains.sites.items()):  # no request can name the data of these any more
            shutil.rmtree(retrains.folder)
