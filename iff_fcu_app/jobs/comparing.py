"""Runs a comparison at the server. Each trial is saved before the next begins, so the job can resume."""

from collections.abc import Sequence

from iff_fcu_app.audit import basis
from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.errors import DivergedError, JobError
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Trial, TrialRecord
from iff_fcu_app.jobs.apply_method import apply_method, complete_scores
from iff_fcu_app.jobs.auditing import Auditor
from iff_fcu_app.jobs.planning.auto_method import choose_method
from iff_fcu_app.jobs.training import train_origin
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
    for number, trial in enumerate(trials, 1):
        if not trial.pending():  # an earlier trial with the same settings may just have finished this one
            continue
        varied = "".join(f", {key} = {value}" for key, value in trial.variant.varied.items())
        title = f"{trial.method}{varied}, without {trial.site}, seed {trial.settings.seed}"
        events.note(f"Model {number} of {len(trials)}: {title}.")
        gone = federation.sites.keys() - {trial.site, *trial.remaining}
        # The audit has the run's own seed and training, so that every trial meets the same retrains.
        audit_settings = settings.changed("unlearn", site=trial.site)
        auditor = Auditor(
            federation.with_settings(audit_settings, gone), audit_settings, run, trial.remaining
        )
        # The retrains come before the `try`, because it is no method's fault if one of them diverges.
        auditor.retrains(settings.audit.retrains)
        try:
            record = _run_trial(federation.with_settings(trial.settings, gone), trial, auditor)
        except DivergedError as error:
            events.note(f"{trial.method} has diverged: {error}")
            record = TrialRecord(settings=trial.settings, diverged=str(error))
        except JobError as error:
            raise JobError(f"In {title}: {error}\nThe same command resumes from here.") from None
        except Exception as error:
            error.add_note(f"In {title}.")
            raise
        trial.write(record)


def _run_trial(federation: Federation, trial: Trial, auditor: Auditor) -> TrialRecord:
    """Train the trial's own Origin if it needs one, apply its method, and audit the result."""
    settings = trial.settings
    if not trial.before.finished:
        train_origin(
            federation, settings, trial.source, title="Training its Origin", markers=federation.markers
        )
    complete_scores(federation, settings, trial.before, [trial.site, *trial.remaining])
    applied, _ = choose_method(settings, trial.source, federation.sites)
    apply_method(federation, applied, trial.source, trial.before, trial.checkpoint)
    collapse_reason = collapse(
        trial.before.result().evaluation, trial.checkpoint.result().evaluation, trial.remaining
    )
    copies, changed = basis.doubts_of_trial(trial.site, auditor.run.timeline())
    proof = basis.of_method(short_name(applied.unlearn.method), trial.source.manifest(), copies, changed)
    audit = auditor.audit(
        trial.before,
        trial.checkpoint,
        settings.audit.retrains,
        proof,
        collapsed=bool(collapse_reason),
        making=trial.checkpoint.result(),
    )
    return TrialRecord(settings=settings, collapse=collapse_reason, audit=audit)
