"""Applies one unlearning method to one model, for a request or for a trial."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Result
from iff_fcu_app.core.store.request import RequestRecord
from iff_fcu_app.core.store.ridge_sums import RidgeSums
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.public import public_images
from strategies.loop import make_model
from strategies.method_context import MethodContext
from strategies.scoring import score_model
from strategies.transport.federation import Federation


def complete_scores(
    federation: Federation, settings: Settings, checkpoint: CheckpointFolder, sites: Collection[str]
) -> None:
    """Have a finished model scored by the sites that have not scored it yet, and save their scores.

    A site's scores are missing if a quorum ended the model's training without that site.

    Args:
        federation: The sites. One that is not in the federation is not asked.
        settings: The job's settings.
        checkpoint: The model's checkpoint folder.
        sites: The names of the sites whose scores are wanted.
    """
    result = checkpoint.result()
    missing = (federation.sites.keys() & sites) - result.evaluation.keys()
    if missing:
        late_sites = federation.with_settings(settings, without=federation.sites.keys() - missing)
        late_scores = score_model(late_sites, checkpoint.model(), result).evaluation
        checkpoint.save_result(result.model_copy(update={"evaluation": result.evaluation | late_scores}))


def apply_method(
    federation: Federation,
    settings: Settings,
    run: RunFolder,
    before: CheckpointFolder,
    checkpoint: CheckpointFolder,
    rescored: Result | None = None,
    record: RequestRecord | None = None,
) -> None:
    """Run or resume a method with its recovery, and save the unlearned model, unless that exists already.

    Args:
        federation: The sites.
        settings: The settings that name the method and the leaving sites. `auto` must have been resolved.
        run: The run folder that has the initial weights and the history.
        before: The checkpoint folder of the model to start from.
        checkpoint: The checkpoint folder for the unlearned model.
        rescored: Scores of the starting model to use in place of its stored ones. A request for a part
            needs these, because the stored scores do not tell the part from its site.
        record: The request's record, if the model is to be served. Only then are the sites' new sums kept.
    """
    if checkpoint.finished:
        return
    context = method_context(federation, settings, run, before, rescored)
    if record:
        context = replace(context, untrained=record.untrained)
    else:  # beside a site's stored sums, those without a part would give that part away
        context = replace(context, ridge_sums=RidgeSums(run.ridge_sums.folder, read_only=True))
    keep_sums = record and settings.train.history
    method_class = registry.find("method", settings.unlearn.method)
    # Under `auto`, the job was planned before it was known that the leaving sites must answer.
    if "leaving-site" in method_class.needs:
        federation = federation.with_droppable(federation.droppable - set(settings.leaving))
    method = method_class(federation, settings, context)
    weights, result = make_model(method, before.model(), checkpoint, checkpoint.sums if keep_sums else None)
    checkpoint.finish(weights, result)


def method_context(
    federation: Federation,
    settings: Settings,
    run: RunFolder,
    before: CheckpointFolder,
    rescored: Result | None,
) -> MethodContext:
    """Gather what the server can give a method, beside the model."""
    known = (*run.manifest().sites.values(), *run.timeline().trained_on().values())
    digests = {site.digest for site in (*known, *federation.sites.values())}
    before_request = run.timeline(settings.leaving)
    removed = before_request.removed()
    sizes = {
        name: site.train_size for name, site in before_request.trained_on().items() if name not in removed
    }
    return MethodContext(
        initial=run.initial_weights(),
        history=run.history,
        sums=run.sums_of(before),
        public_images=partial(public_images, settings, digests, federation.site_registry),
        digests=digests,
        further=run.timeline().further(),
        before=(rescored or before.result()).evaluation,
        sizes=sizes,
        ridge_sums=run.ridge_sums,
        contributions=before.contributions(),
    )
