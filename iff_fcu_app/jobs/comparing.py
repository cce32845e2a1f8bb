"""Carries out a comparison at the server. Each trial is on disk before the next begins, so it resumes."""

from collections.abc import Sequence

from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import DivergedError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Trial, TrialRecord
from iff_fcu_app.jobs.apply_method import apply_method, complete_scores
from iff_fcu_app.jobs.auditing import Auditor
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.jobs.training import train_origin
from strategies.transport.federation import Federation


def run_trials(federation: Federation, settings: Settings, run: RunFolder, trials: Sequence[Trial]) -> None:
    for number, trial in enumerate(trials, 1):
        if not trial.pending():  # which another row with the same settings may have settled
            continue
        varied = "".join(f", {key} = {value}" for key, value in trial.variant.varied.items())
        title = f"{trial.method}{varied}, without {trial.site}, seed {trial.settings.seed}"
        events.note(f"Model {number} of {len(trials)}: {title}.")
        gone = federation.sites.keys() - {trial.site, *trial.remaining}
        # With the run's own seed and training, so that every trial meets the same retrains.
        common = settings.changed("unlearn", site=trial.site)
        auditor = Auditor(federation.with_settings(common, gone), common, run, trial.remaining)
        auditor.retrains(settings.audit.retrains)  # first: if one diverges, that is no method's fault
        try:
            record = _try(federation.with_settings(trial.settings, gone), trial, auditor)
        except DivergedError as error:
            events.note(f"{trial.method} has diverged: {error}")
            record = TrialRecord(settings=trial.settings, diverged=str(error))
        except JobError as error:
            raise JobError(f"In {title}: {error}\nThe same command resumes from here.") from None
        except Exception as error:
            error.add_note(f"In {title}.")
            raise
        trial.write(record)


def _try(federation: Federation, trial: Trial, auditor: Auditor) -> TrialRecord:
    settings = trial.settings
    if not trial.before.finished:
        train_origin(
            federation, settings, trial.source, title="Training its Origin", markers=federation.markers
        )
    complete_scores(federation, settings, trial.before, [trial.site, *trial.remaining])
    applied, _ = choose_method(settings, trial.source, federation.sites)
    apply_method(federation, applied, trial.source, trial.before, trial.checkpoint)
    fall = collapse(trial.before.result().evaluation, trial.checkpoint.result().evaluation, trial.remaining)
    audit = auditor.audit(trial.before, trial.checkpoint, settings.audit.retrains, collapsed=bool(fall))
    return TrialRecord(settings=settings, collapse=fall, audit=audit)
