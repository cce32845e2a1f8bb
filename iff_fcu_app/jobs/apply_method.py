"""Runs one method from one model, for a request or for a trial."""

from collections.abc import Collection
from functools import partial

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Result
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.data.public import public_images
from strategies.fedavg import score_model
from strategies.method import MethodContext
from strategies.transport.federation import Federation


def complete_scores(
    federation: Federation, settings: Settings, checkpoint: CheckpointFolder, sites: Collection[str]
) -> None:
    """A quorum may have ended the model's training without some of these sites."""
    result = checkpoint.result()
    if missing := (federation.sites.keys() & sites) - result.evaluation.keys():
        late = federation.with_settings(settings, without=federation.sites.keys() - missing)
        evaluation = result.evaluation | score_model(late, settings, checkpoint.model(), result).evaluation
        checkpoint.save_result(result.model_copy(update={"evaluation": evaluation}))


def apply_method(
    federation: Federation,
    settings: Settings,
    run: RunFolder,
    before: CheckpointFolder,
    checkpoint: CheckpointFolder,
    rescored: Result | None = None,
) -> None:
    """The method is not `auto`. `rescored` has the scores of `before`, if the sites were divided since."""
    if not checkpoint.finished:
        digests = {site.digest for site in (*run.manifest().sites.values(), *federation.sites.values())}
        public = partial(public_images, settings, digests)
        past = run.timeline(settings.leaving)
        sizes = {name: s.train_size for name, s in past.trained_on().items() if name not in past.removed()}
        context = MethodContext(
            run.initial_weights(),
            run.history,
            public,
            digests,
            run.timeline().further(),
            (rescored or before.result()).evaluation,
            sizes,
        )
        kind = registry.find("method", settings.unlearn.method)
        if "leaving-site" in kind.needs:  # which `auto` did not know when the job was planned
            federation = federation.with_droppable(federation.droppable - set(settings.leaving))
        checkpoint.finish(*kind(federation, settings, context).run(before.model(), checkpoint))
