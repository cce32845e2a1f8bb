"""Gathers an audit's evidence at the server: it has the retrains made, and asks the leaving site."""

from collections.abc import Mapping, Sequence

from iff_fcu_app.audit import utility, wording
from iff_fcu_app.audit.verdict import judge_all, over_all_sites, uphold_earlier_verdict
from iff_fcu_app.core import events
from iff_fcu_app.core.config import RecoverSettings, Settings
from iff_fcu_app.core.messages import audited_names, to_record
from iff_fcu_app.core.metrics import Evaluation
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.audit_record import Audit, Measure, State
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.request import Request, RequestRecord, now
from iff_fcu_app.core.store.run_folder import RunFolder
from strategies.fedavg import score_model
from strategies.finetune import Finetune
from strategies.method import MethodContext
from strategies.retrain import Retrain
from strategies.transport.federation import Federation

# One leaving site's measurements, by the state of the models and then by the name of the check.
Measures = dict[State, dict[str, Measure]]


def audit_request(
    federation: Federation, settings: Settings, run: RunFolder, request: Request, retrains: int
) -> Audit:
    """Audit the model that a request has left, after any further training.

    Args:
        federation: The sites. The audit goes on without the leaving ones if it must.
        settings: The request's settings, with those of this audit.
        run: The run folder.
        request: The served request.
        retrains: The number of retrained models to compare with. Missing ones are trained.
    """
    federation = federation.with_droppable(settings.leaving)
    before_request = run.timeline(settings.leaving)
    known = run.timeline().trained_on()
    for site in settings.leaving:
        if site in federation.sites and federation.sites[site].digest != known[site].digest:
            federation.drop(site, f"The data of {site} is not what the model was trained on.")
    candidate = request.checkpoint.latest_model()
    if federation.sites.keys() - candidate.result().evaluation.keys():  # as after further training
        candidate.save_result(score_model(federation, settings, candidate.model(), candidate.result()))
    audit = Auditor(federation, settings, run, request.record.remaining).audit(
        before_request.latest_model(),
        candidate,
        retrains,
        collapsed=request.record.collapse is not None and candidate is request.checkpoint,
        record=request.record,
        before=before_request.scores_before(request).evaluation,
    )
    return uphold_earlier_verdict(audit, request.audits)


class Auditor:
    """Audits unlearned models against retrains that never saw the leaving sites.

    Args:
        federation: The sites. A leaving site that is not among them is not asked.
        settings: The settings that name the leaving sites and describe the audit.
        run: The run folder, which keeps the retrains.
        remaining: The digest of each remaining site's data, by the site's name.
    """

    def __init__(
        self, federation: Federation, settings: Settings, run: RunFolder, remaining: Mapping[str, str]
    ) -> None:
        self.federation = federation
        self.settings = settings
        self.run = run
        self.leaving = settings.leaving
        self.remaining = remaining

    def audit(
        self,
        start: CheckpointFolder,
        candidate: CheckpointFolder,
        retrains: int,
        collapsed: bool,
        record: RequestRecord | None = None,
        before: Evaluation | None = None,
    ) -> Audit:
        """Measure an unlearned model, and return the audit with its verdict.

        Args:
            start: The model from before the unlearning.
            candidate: The unlearned model.
            retrains: The number of retrains to compare with. Missing ones are trained.
            collapsed: Whether the candidate has collapsed.
            record: The request's record, or None for a trial. If a leaving site no longer answers, its
                measurements are taken from the record's last audit.
            before: The scores of `start`, in place of its stored ones.
        """
        options = self.settings.audit
        manifest = self.run.manifest()
        before = before or start.result().evaluation
        further = self.run.timeline().further()
        measures = self._measure(start, before, [candidate, *self.retrains(retrains)])
        checks = {}
        limits = {}
        for site, site_measures in measures.items():
            answered = site in self.federation.sites
            if not answered and record and record.audit:
                outdated = record.audit.further != further
                _add_earlier_measures(site_measures, record.audit, site, outdated)
            checks[site] = judge_all(site_measures, options.utility_margin, collapsed, len(measures))
            limits[site] = list(
                wording.limits(
                    checks[site],
                    retrains=retrains,
                    answered=answered,
                    planted=site in manifest.markers,
                    copies=bool(record.copies if record else self.federation.sites[site].copies),
                    imported=bool(manifest.checkpoint_digest),
                    part=site not in manifest.sites,
                )
            )
        verdict, all_checks = over_all_sites(checks)
        after = candidate.result().evaluation
        return Audit(
            time=now(),
            retrains=retrains,
            rounds=options.rounds,
            further=further,
            verdict=verdict,
            site_answered=all(site in self.federation.sites for site in self.leaving),
            utility_margin=options.utility_margin,
            min_count=options.min_count,
            reasons=wording.reasons(all_checks, verdict),
            limits=wording.merged(limits),
            checks=all_checks,
            effects=utility.effects(before, after, self.remaining, manifest.classes, options.min_count),
        )

    def _measure(
        self, start: CheckpointFolder, before: Evaluation, checkpoints: list[CheckpointFolder]
    ) -> dict[str, Measures]:
        """Return each leaving site's measurements. `checkpoints` are the candidate and then the retrains."""
        options = self.settings.audit
        models: dict[State, list[CheckpointFolder]] = {"served": checkpoints}
        has_batch_norm = any(name.endswith("running_mean") for name in checkpoints[0].array_names())
        if has_batch_norm:
            models["recalibrated"] = self._finetuned_copies(checkpoints, 0, "Estimating BatchNorm afresh")
        if options.rounds:
            models["continued"] = self._finetuned_copies(checkpoints, options.rounds, "Training further")

        measures: dict[str, Measures] = {site: {} for site in self.leaving}
        for done, (state, state_models) in enumerate(models.items()):
            events.progress("Auditing", done, len(models))
            evaluations = [before, *(checkpoint.result().evaluation for checkpoint in state_models)]
            for site, site_measures in measures.items():
                site_measures[state] = utility.measures(evaluations, site, self.remaining, options.min_count)
                site_measures[state] |= self._ask_site(site, start, state_models)
        events.progress("Auditing", len(models), len(models))
        return measures

    def retrains(self, count: int) -> list[CheckpointFolder]:
        """Return the first `count` retrains on the remaining sites, after training any that are missing."""
        return [self._retrain(number, count) for number in range(1, count + 1)]

    def _retrain(self, number: int, count: int) -> CheckpointFolder:
        retrains = self.run.retrains(self.remaining)
        checkpoint = retrains.open(number)
        if not checkpoint.finished:
            # Only new weights need PyTorch at the server, so a request is spared its import.
            from iff_fcu_app.ml.models import initial_weights

            add_import_path(self.settings.model.path)
            seed = derive_seed(self.settings.seed, "reference", number)
            initial = initial_weights(self.run.spec(), pretrained=self.settings.model.pretrained, seed=seed)
            title = f"Reference retrain {number} of {count}"
            context = MethodContext(initial, further=retrains.further, title=title)
            strategy = Retrain(self.federation, self.settings.model_copy(update={"seed": seed}), context)
            weights, result = strategy.run(initial, checkpoint)
            checkpoint.finish(weights, result)
        return checkpoint

    def _finetuned_copies(
        self, checkpoints: Sequence[CheckpointFolder], rounds: int, title: str
    ) -> list[CheckpointFolder]:
        """Return a copy of each model after fresh BatchNorm statistics and `rounds` at the remaining sites.

        All copies get the same treatment, with the same seed.
        """
        changes = {
            "seed": derive_seed(self.settings.seed, "durability"),
            "recover": RecoverSettings(rounds=rounds),
        }
        copies = [CheckpointFolder(checkpoint.folder / f"after-{rounds}") for checkpoint in checkpoints]
        for number, (original, copy) in enumerate(zip(checkpoints, copies, strict=True), 1):
            if not copy.finished:
                context = MethodContext({}, title=f"{title}, model {number} of {len(checkpoints)}")
                strategy = Finetune(self.federation, self.settings.model_copy(update=changes), context)
                weights, result = strategy.run(original.model(), copy)
                copy.finish(weights, result)
                if not rounds:
                    events.progress(title, number, len(checkpoints))
        return copies

    def _ask_site(
        self, site: str, start: CheckpointFolder, checkpoints: Sequence[CheckpointFolder]
    ) -> dict[str, Measure]:
        """Return what a leaving site measures on the models, or nothing if the site does not answer."""
        if site not in self.federation.sites:
            return {}
        names = audited_names(len(checkpoints) - 1)
        arrays = {
            name: to_record(checkpoint.model())
            for name, checkpoint in zip(names, [start, *checkpoints], strict=True)
        }
        seed = derive_seed(self.settings.seed, "audit", site)
        message = self.federation.message(
            site, "evaluate", "clients.audit:AuditClient", {"seed": seed}, arrays
        )
        measures = {}
        for reply in self.federation.exchange([message]).values():
            for name, as_json in reply.metrics.items():
                measures[name] = Measure.model_validate_json(str(as_json))
        return measures


def _add_earlier_measures(measures: Measures, earlier: Audit, site: str, outdated: bool) -> None:
    """Add to `measures` what `site` measured in an `earlier` audit, while it still answered.

    Those measurements can never be made again, so all of them are kept, even if they are `outdated`.
    """
    for check in earlier.checks:
        if check.name not in wording.OF_UTILITY and check.site in (None, site):
            kept = check.model_copy(update={"outdated": check.outdated or outdated})
            measures.setdefault(check.state, {}).setdefault(check.name, kept)
