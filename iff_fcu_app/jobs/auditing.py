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
    past, known = run.timeline(settings.leaving), run.timeline().trained_on()
    for site in settings.leaving:
        if site in federation.sites and federation.sites[site].digest != known[site].digest:
            federation.drop(site, f"The data of {site} is not what the model was trained on.")
    candidate = request.checkpoint.latest_model()
    if federation.sites.keys() - candidate.result().evaluation.keys():  # as after further training
        candidate.save_result(score_model(federation, settings, candidate.model(), candidate.result()))
    audit = Auditor(federation, settings, run, request.record.remaining).audit(
        past.latest_model(),
        candidate,
        retrains,
        collapsed=request.record.collapse is not None and candidate is request.checkpoint,
        record=request.record,
        before=past.scores_before(request).evaluation,
    )
    return uphold_earlier_verdict(audit, request.audits)


class Auditor:
    def __init__(
        self, federation: Federation, settings: Settings, run: RunFolder, remaining: Mapping[str, str]
    ) -> None:
        self.federation, self.settings, self.run = federation, settings, run
        self.leaving, self.remaining = settings.leaving, remaining

    def audit(
        self,
        start: CheckpointFolder,
        candidate: CheckpointFolder,
        retrains: int,
        collapsed: bool,
        record: RequestRecord | None = None,
        before: Evaluation | None = None,
    ) -> Audit:
        options, manifest = self.settings.audit, self.run.manifest()
        before, further = before or start.result().evaluation, self.run.timeline().further()
        measures = self._measures(start, before, [candidate, *self.retrains(retrains)])
        checks, limits = {}, {}
        for site, own in measures.items():
            if not (answered := site in self.federation.sites) and record and record.audit:
                _add_earlier(own, record.audit, site, outdated=record.audit.further != further)
            checks[site] = judge_all(own, options.utility_margin, collapsed, len(measures))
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

    def _measures(
        self, start: CheckpointFolder, before: Evaluation, checkpoints: list[CheckpointFolder]
    ) -> dict[str, Measures]:
        """By leaving site. `checkpoints` are the candidate and then the retrains."""
        options = self.settings.audit
        models: dict[State, list[CheckpointFolder]] = {"served": checkpoints}
        if any(name.endswith("running_mean") for name in checkpoints[0].array_names()):
            models["recalibrated"] = self._trained_on(checkpoints, 0, "Estimating BatchNorm afresh")
        if options.rounds:
            models["continued"] = self._trained_on(checkpoints, options.rounds, "Training further")

        measures: dict[str, Measures] = {site: {} for site in self.leaving}
        for done, (state, each) in enumerate(models.items()):
            events.progress("Auditing", done, len(models))
            evaluations = [before, *(checkpoint.result().evaluation for checkpoint in each)]
            for site, own in measures.items():
                own[state] = utility.measures(evaluations, site, self.remaining, options.min_count)
                own[state] |= self._ask(site, start, each)
        events.progress("Auditing", len(models), len(models))
        return measures

    def retrains(self, count: int) -> list[CheckpointFolder]:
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
            strategy = Retrain(
                self.federation,
                self.settings.model_copy(update={"seed": seed}),
                MethodContext(
                    initial, further=retrains.further, title=f"Reference retrain {number} of {count}"
                ),
            )
            checkpoint.finish(*strategy.run(initial, checkpoint))
        return checkpoint

    def _trained_on(
        self, checkpoints: Sequence[CheckpointFolder], rounds: int, title: str
    ) -> list[CheckpointFolder]:
        """Each model after the same treatment: fresh BatchNorm statistics, and `rounds` without the site."""
        changes = {
            "seed": derive_seed(self.settings.seed, "durability"),
            "recover": RecoverSettings(rounds=rounds),
        }
        treated = [CheckpointFolder(checkpoint.folder / f"after-{rounds}") for checkpoint in checkpoints]
        for number, (checkpoint, result) in enumerate(zip(checkpoints, treated, strict=True), 1):
            if not result.finished:
                context = MethodContext({}, title=f"{title}, model {number} of {len(checkpoints)}")
                strategy = Finetune(self.federation, self.settings.model_copy(update=changes), context)
                result.finish(*strategy.run(checkpoint.model(), result))
                if not rounds:
                    events.progress(title, number, len(checkpoints))
        return treated

    def _ask(
        self, site: str, start: CheckpointFolder, checkpoints: Sequence[CheckpointFolder]
    ) -> dict[str, Measure]:
        if site not in self.federation.sites:
            return {}
        names = audited_names(len(checkpoints) - 1)
        arrays = {
            n: to_record(checkpoint.model())
            for n, checkpoint in zip(names, [start, *checkpoints], strict=True)
        }
        config = {"seed": derive_seed(self.settings.seed, "audit", site)}
        message = self.federation.message(site, "evaluate", "clients.audit:AuditClient", {**config}, arrays)
        return {
            name: Measure.model_validate_json(str(measure))
            for reply in self.federation.exchange([message]).values()
            for name, measure in reply.metrics.items()
        }


def _add_earlier(measures: Measures, earlier: Audit, site: str, outdated: bool) -> None:
    """What the site measured while it still answered. It can never be measured again, so all is kept."""
    for check in earlier.checks:
        if check.name not in wording.OF_UTILITY and check.site in (None, site):
            kept = check.model_copy(update={"outdated": check.outdated or outdated})
            measures.setdefault(check.state, {}).setdefault(check.name, kept)
