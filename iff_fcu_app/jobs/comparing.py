"""Runs a comparison at the server. Each trial is saved before the next begins, so the job can resume."""

from collections import defaultdict
from collections.abc import Sequence

from iff_fcu_app.audit import basis
from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.errors import DivergedError, InputError, JobError
from iff_fcu_app.core.store.checkpoint_folder import Progress
from iff_fcu_app.core.store.retrains import Retrains
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Removal, Trial, TrialRecord
from iff_fcu_app.jobs.apply_method import apply_method, complete_scores
from iff_fcu_app.jobs.auditing import Auditor
from iff_fcu_app.jobs.own_metrics import measure_metrics
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.jobs.planning.forget_set import at_every_site, new_part_name
from iff_fcu_app.jobs.training import train_origin
from strategies.frozen_features import compute_features
from strategies.scoring import score_model
from strategies.transport.federation import Federation


def run_trials(federation: Federation, settings: Settings, run: RunFolder, trials: Sequence[Trial]) -> None:
    """Make and audit the model of each pending trial, and write the trial's record.

    A method that diverges is recorded as such, and the comparison goes on. Any other failure stops it.

    Args:
        federation: The sites.
        settings: The job's settings.
        run: The run folder.
        trials: All trials of the comparison.
    """
    by_scenario = defaultdict(list)
    for trial in trials:
        by_scenario[trial.scenario].append(trial)
    scenario = None
    for number, trial in enumerate((trial for group in by_scenario.values() for trial in group), 1):
        if not trial.pending():  # an earlier trial with the same settings may just have finished this one
            continue
        varied = "".join(f", {key} = {value}" for key, value in trial.variant.varied.items())
        title = f"{trial.method}{varied}, without {trial.removal.name}, seed {trial.settings.seed}"
        events.note(f"Model {number} of {len(trials)}: {title}.")
        # This trains the retrains. It comes before the `try`, as it is no method's fault if one diverges.
        if not (scenario and scenario.key == trial.scenario):
            scenario = _Scenario(federation, settings, run, trial)
        try:
            record = scenario.run_trial(trial)
        except DivergedError as error:
            events.note(f"{trial.method} has diverged: {error}")
            record = TrialRecord(settings=trial.settings, diverged=str(error))
        except JobError as error:
            raise JobError(f"In {title}: {error}\nThe same command resumes from here.") from None
        except Exception as error:
            error.add_note(f"In {title}.")
            raise
        trial.write(record)


class _Scenario:
    """One partition with one removal: the sites and the retrains that some trials share.

    Args:
        federation: The sites, as the run has them.
        settings: The job's settings.
        run: The run folder.
        trial: Any of those trials.

    Attributes:
        key: The `scenario` of those trials.
    """

    def __init__(self, federation: Federation, settings: Settings, run: RunFolder, trial: Trial) -> None:
        self.key = trial.scenario
        removal, reference = trial.removal, trial.reference
        if reference is not run:
            settings = settings.model_copy(
                update={"seed": trial.settings.seed, "sites": trial.settings.sites}
            )
            federation = federation.afresh(settings)
            federation.have_backbone.clear()  # another seed draws other frozen weights
            if not reference.origin.finished:
                train_origin(federation, settings, reference, title="Training its Origin", for_trials=True)
            federation = federation.for_model(reference.spec(), reference.manifest().markers)
            if settings.model.freeze:
                compute_features(federation, reference.initial_weights())
        gone = federation.sites.keys() - {removal.site, *trial.remaining}
        self._before_removal = federation.with_settings(settings, gone)

        leaving = [removal.site]
        if removal.query:
            federation = federation.afresh(settings)
            leaving = _split_off(federation, removal, run, gone)
        # The audit has its reference's seed and training, so that every trial meets the same retrains.
        settings = settings.with_leaving(leaving)
        self._federation = federation.with_settings(settings, gone)
        sites = self._federation.sites
        self._leaving = {name: sites[name] for name in leaving}
        self._remaining = {name: site.digest for name, site in sites.items() if name not in leaving}
        retrains = Retrains(trial.retrains_folder, self._remaining, reference.timeline().further())
        self._auditor = Auditor(self._federation, settings, reference, self._remaining, retrains)
        self._retrains = self._auditor.retrains(settings.audit.retrains)

    def run_trial(self, trial: Trial) -> TrialRecord:
        """Train the trial's own Origin if it needs one, apply its method, and audit the result."""
        settings = trial.settings.with_leaving(list(self._leaving))
        federation = self._federation.with_settings(settings)
        if not trial.before.finished:
            whole = self._before_removal.with_settings(trial.settings.with_leaving(()))
            train_origin(
                whole,
                whole.settings,
                trial.source,
                title="Training its Origin",
                markers=whole.markers,
                for_trials=True,
            )
        if not trial.removal.query:
            complete_scores(federation, settings, trial.before, list(federation.sites))
        elif not trial.rescored.finished:
            trial.rescored.save_result(score_model(federation, trial.before.model(), Progress()))
        before = trial.rescored.result()

        applied, _ = choose_method(settings, trial.source, federation.sites)
        apply_method(federation, applied, trial.source, trial.before, trial.checkpoint, before)
        result = trial.checkpoint.result()
        collapse_reason = collapse(federation.task, before.evaluation, result.evaluation, self._remaining)
        doubts = basis.doubts_of_trial(self._leaving, self._remaining, trial.reference.timeline())
        audit = self._auditor.audit(
            trial.before,
            trial.checkpoint,
            settings.audit.retrains,
            basis.of_method(short_name(applied.unlearn.method), trial.source.manifest(), *doubts),
            collapsed=bool(collapse_reason),
            making=result,
            before=before.evaluation,
        )
        models = [trial.before, trial.checkpoint, *self._retrains] if trial.metric_code else []
        return TrialRecord(
            settings=settings,
            collapse=collapse_reason,
            audit=audit,
            remaining=self._remaining,
            retrains_basis=basis.of_retrains(*doubts).basis,
            metric_code=trial.metric_code,
            metrics=[measure_metrics(federation, model.model()) for model in models],
        )


def _split_off(federation: Federation, removal: Removal, run: RunFolder, gone: set[str]) -> list[str]:
    """Have the sites of `federation` split off the parts of `removal`, and return the leaving names.

    Raises:
        InputError: None of those images is in the model of `run`.
    """
    assert removal.query
    # An unserved request must not change these names, since earlier trials' scores are stored under them.
    taken = {*run.timeline().site_names(), *run.timeline().removed()}
    if removal.site:
        names = [new_part_name(removal.site, taken)]
        queries = [removal.query.model_copy(update={"name": names[0]})]
    else:
        sites = {name: record for name, record in federation.sites.items() if name not in gone}
        names, queries = at_every_site(removal.query, sites, federation.classes, taken)
    for found in federation.split_off_forget_sets(queries):
        if found.record.size and found.part.name not in federation.sites:
            raise InputError(
                f"Some images of {removal.name} have been deleted, and a comparison needs them all."
            )
    leaving = [name for name in names if name in federation.sites]  # a query may have found nothing
    if not any(federation.sites[name].train_size for name in leaving):
        raise InputError(
            f"There is nothing to compare, because no training image that is still in the model belongs to "
            f"{removal.name}. Name other images, or more."
        )
    return leaving
