"""Gathers an audit's evidence at the server: it has the retrains made, and asks the leaving site."""

from collections.abc import Mapping, Sequence

from iff_fcu_app.audit import utility, wording
from iff_fcu_app.audit.verdict import judge_all, overall, upholding
from iff_fcu_app.config import RecoverSettings, Settings
from iff_fcu_app.core import events
from iff_fcu_app.core.evidence import Audit, Measure, State
from iff_fcu_app.core.messages import to_record
from iff_fcu_app.core.request import Request, RequestRecord, now
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.stage import Stage
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.core.user_code import look_in
from strategies.federation import Federation
from strategies.finetune import Finetune
from strategies.method import Supplies
from strategies.retrain import Retrain


class Auditor:
    def __init__(
        self, federation: Federation, settings: Settings, run: RunFolder, remaining: Mapping[str, str]
    ) -> None:
        self.federation, self.settings, self.run = federation, settings, run
        self.site, self.remaining = settings.unlearn.site, remaining

    def audit_request(self, request: Request, retrains: int) -> Audit:
        """The site has been removed, so this goes on without it if it must."""
        self.federation.dispensable = self.site
        record = self.federation.sites.get(self.site)
        if record and record.digest != self.run.manifest().sites[self.site].digest:
            self.federation.dismiss(self.site, "its data is not what the model was trained on")
        collapsed = request.record.collapse is not None
        audit = self.audit(self.run.before(self.site), request.stage, retrains, collapsed, request.record)
        return upholding(audit, request.audits)

    def audit(
        self,
        start: Stage,
        candidate: Stage,
        retrains: int,
        collapsed: bool,
        record: RequestRecord | None = None,
    ) -> Audit:
        options, manifest = self.settings.audit, self.run.manifest()
        stages = [candidate, *self.retrains(retrains)]
        models: dict[State, list[Stage]] = {"served": stages}
        if any(name.endswith("running_mean") for name in candidate.array_names()):
            models["recalibrated"] = self._trained_on(stages, 0, "Estimating BatchNorm afresh")
        if options.rounds:
            models["continued"] = self._trained_on(stages, options.rounds, "Training further")

        before, measures = start.result().evaluation, dict[State, dict[str, Measure]]()
        for done, (state, each) in enumerate(models.items()):
            events.progress("Auditing", done, len(models))
            evaluations = [before, *(stage.result().evaluation for stage in each)]
            measures[state] = utility.measures(evaluations, self.site, self.remaining, options.min_count)
            measures[state] |= self._ask_site(start, each)
        events.progress("Auditing", len(models), len(models))
        if not (answered := self.site in self.federation.sites) and record and record.audit:
            _add_earlier(measures, record.audit)

        checks, after = judge_all(measures, options.utility_margin, collapsed), candidate.result().evaluation
        verdict = overall(checks)
        limits = wording.limits(
            checks,
            retrains=retrains,
            answered=answered,
            planted=self.site in manifest.markers,
            copies=bool(record.copies if record else self.federation.sites[self.site].copies),
            imported=bool(manifest.checkpoint_digest),
        )
        return Audit(
            time=now(),
            retrains=retrains,
            rounds=options.rounds,
            verdict=verdict,
            site_answered=answered,
            utility_margin=options.utility_margin,
            min_count=options.min_count,
            reasons=wording.reasons(checks, verdict),
            limits=list(limits),
            checks=checks,
            effects=utility.effects(before, after, self.remaining, manifest.classes, options.min_count),
        )

    def retrains(self, count: int) -> list[Stage]:
        return [self._retrain(number, count) for number in range(1, count + 1)]

    def _retrain(self, number: int, count: int) -> Stage:
        stage = self.run.retrains(self.remaining).open(number)
        if not stage.finished:
            # Only new weights need PyTorch at the server, so a request is spared its import.
            from iff_fcu_app.core.models import initial_weights

            look_in(self.settings.model.path)
            seed = derive_seed(self.settings.seed, "reference", number)
            initial = initial_weights(self.run.spec(), pretrained=self.settings.model.pretrained, seed=seed)
            strategy = Retrain(
                self.federation, self.settings.model_copy(update={"seed": seed}), Supplies(initial)
            )
            strategy.title = f"Reference retrain {number} of {count}"
            stage.finish(*strategy.run(initial, stage))
        return stage

    def _trained_on(self, stages: Sequence[Stage], rounds: int, title: str) -> list[Stage]:
        """Each model after the same treatment: fresh BatchNorm statistics, and `rounds` without the site."""
        changes = {
            "seed": derive_seed(self.settings.seed, "durability"),
            "recover": RecoverSettings(rounds=rounds),
        }
        treated = [Stage(stage.folder / f"after-{rounds}") for stage in stages]
        for number, (stage, result) in enumerate(zip(stages, treated, strict=True), 1):
            if not result.finished:
                strategy = Finetune(self.federation, self.settings.model_copy(update=changes), Supplies({}))
                strategy.title = f"{title}, model {number} of {len(stages)}"
                result.finish(*strategy.run(stage.model(), result))
                if not rounds:
                    events.progress(title, number, len(stages))
        return treated

    def _ask_site(self, start: Stage, stages: Sequence[Stage]) -> dict[str, Measure]:
        if self.site not in self.federation.sites:
            return {}
        names = ["before", "model", *(f"retrain-{n}" for n in range(len(stages) - 1))]
        arrays = {n: to_record(stage.model()) for n, stage in zip(names, [start, *stages], strict=True)}
        config = {"seed": derive_seed(self.settings.seed, "audit", self.site), "retrains": len(stages) - 1}
        message = self.federation.message(
            self.site, "evaluate", "clients.audit:AuditClient", {**config}, arrays
        )
        return {
            name: Measure.model_validate_json(str(measure))
            for reply in self.federation.exchange([message]).values()
            for name, measure in reply.metrics.items()
        }


def _add_earlier(measures: dict[State, dict[str, Measure]], earlier: Audit) -> None:
    """What the site measured while it still answered. It can never be measured again, so all is kept."""
    for check in earlier.checks:
        if check.name not in wording.OF_UTILITY:
            measures.setdefault(check.state, {}).setdefault(check.name, check)
