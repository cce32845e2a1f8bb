"""Gathers an audit's evidence at the server: it has the retrains made, and asks the leaving site."""

from collections.abc import Mapping, Sequence

from iff_fcu_app.audit import basis, utility, wording
from iff_fcu_app.audit.checks import in_standard_errors
from iff_fcu_app.audit.limits import Circumstances, limits_of
from iff_fcu_app.audit.verdict import (
    OF_UTILITY,
    judge_all,
    over_all_sites,
    uphold_earlier_verdict,
)
from iff_fcu_app.core import events
from iff_fcu_app.core.config import RecoverSettings, ReportSettings, Settings
from iff_fcu_app.core.messages import MODEL, Scalars, audited_names, to_record
from iff_fcu_app.core.metrics import Evaluation
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.audit_record import RULES, Audit, Measure, Score, State
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress
from iff_fcu_app.core.store.files import now
from iff_fcu_app.core.store.request import Request, RequestRecord
from iff_fcu_app.core.store.retrains import Retrains
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.weights import Weights, has_batch_norm
from iff_fcu_app.jobs import utility_error
from iff_fcu_app.jobs.apply_method import complete_scores
from strategies.finetune import Finetune
from strategies.loop import make_model
from strategies.method_context import MethodContext
from strategies.retrain import Retrain
from strategies.scoring import score_model
from strategies.transport.federation import Federation

# One leaving site's measurements, by the state of the models and then by the name of the check.
Measures = dict[State, dict[str, Measure]]

AUDIT_CLIENT = "clients.audit:AuditClient"
CANARY_CLIENT = "clients.canaries:CanaryClient"


def audit_request(
    federation: Federation, settings: Settings, run: RunFolder, request: Request, retrains: int
) -> Audit:
    """Audit the run's current model for what a request removed. Other requests may have followed it.

    Args:
        federation: The sites. The audit goes on without the leaving ones if it must.
        settings: The request's settings, with those of this audit.
        run: The run folder.
        request: The served request.
        retrains: The number of retrained models to compare with. Missing ones are trained.
    """
    federation = federation.with_droppable(settings.leaving)
    before_request = run.timeline(settings.leaving)
    timeline = run.timeline()
    known = timeline.trained_on()
    later_request = timeline.later_request(request)
    hosts = request.record.hosts
    for site in settings.leaving:
        names = [site]
        if site in hosts and later_request:  # its canaries are found through its site's files
            names.append(hosts[site])
        for name in names:
            if site in federation.sites and federation.sites[name].digest != known[name].digest:
                federation.drop(site, f"The data of {name} is not what the model was trained on.")

    last = timeline.served[-1]
    start, candidate = before_request.latest_model(), timeline.latest_model()
    before = before_request.scores_before(request)
    if not later_request and timeline.remaining() != request.record.remaining and start.has_model:
        before = score_model(federation, start.model(), before)  # further training has brought new data
    if later_request:
        # The stored scores are those of the last request's table, so this request's site is not added.
        complete_scores(federation, settings, candidate, timeline.remaining())
        if start.has_model:  # later parts may have taken some of the test images
            before = score_model(federation, start.model(), before)
    elif federation.sites.keys() - candidate.result().evaluation.keys():  # as after further training
        candidate.save_result(score_model(federation, candidate.model(), candidate.result()))
    collapse = last.record.collapse
    if candidate is not last.checkpoint:  # further training may have mended a collapse, or caused one
        after = candidate.result().evaluation
        sites = timeline.remaining().keys() & before.evaluation.keys() & after.keys()
        collapse = utility.collapse(federation.task, before.evaluation, after, sites)
    audit = Auditor(federation, settings, run, timeline.remaining()).audit(
        start,
        candidate,
        retrains,
        basis.of_latest_model(request, timeline),
        collapsed=collapse is not None,
        making=request.checkpoint.result(),
        record=request.record,
        before=before.evaluation,
        later_request=later_request,
    )
    # A redo can make the very model that an earlier attempt made, and must not clear its record.
    attempts = [other for other in run.requests()[: request.number - 1] if other.leaving == request.leaving]
    of_attempts = [outcome for other in attempts for outcome in other.audits if outcome.model == audit.model]
    return uphold_earlier_verdict(audit, [*of_attempts, *request.audits])


class Auditor:
    """Audits unlearned models against retrains that never saw the leaving sites.

    Args:
        federation: The sites. A leaving site that is not among them is not asked.
        settings: The settings that name the leaving sites and describe the audit.
        run: The run folder, which keeps the retrains.
        remaining: The digest of each remaining site's data, by the site's name.
        retrains: Where the retrains lie, if that is not the run's own folder of retrains.
    """

    def __init__(
        self,
        federation: Federation,
        settings: Settings,
        run: RunFolder,
        remaining: Mapping[str, str],
        retrains: Retrains | None = None,
    ) -> None:
        self.federation = federation
        self.settings = settings
        self.run = run
        self.leaving = settings.leaving
        self.remaining = remaining
        self._retrains = retrains or run.retrains(remaining)

    def audit(
        self,
        start: CheckpointFolder,
        candidate: CheckpointFolder,
        retrains: int,
        proof: basis.Proof,
        collapsed: bool,
        making: Progress,
        record: RequestRecord | None = None,
        before: Evaluation | None = None,
        later_request: int | None = None,
    ) -> Audit:
        """Measure an unlearned model, and return the audit with its verdict.

        Args:
            start: The model from before the unlearning.
            candidate: The unlearned model.
            retrains: The number of retrains to compare with. Missing ones are trained.
            proof: What the records prove about the candidate.
            collapsed: Whether the candidate has collapsed.
            making: The progress of the removal's own model, which tells what has steered the method.
            record: The request's record, or None for a trial. If a leaving site no longer answers, its
                measurements are taken from the record's last audit.
            before: The scores of `start`, in place of its stored ones.
            later_request: The number of the request that the candidate comes from, if that is a later one.
        """
        options = self.settings.audit
        before = before or start.result().evaluation
        further = self.run.timeline().further()
        earlier = record.audit if record else None
        outdated = bool(earlier and (earlier.later_request, earlier.further) != (later_request, further))
        outdated |= bool(earlier and earlier.model not in (None, candidate.digest()))  # as after a rollback
        references = self.retrains(retrains)
        # A purged model cannot be scored by a site that has joined since, or whose scores the purge has
        # erased.
        scored = [site for site in self.remaining if site in before]
        measures = self._measure(start, before, [candidate, *references], making, scored)
        uncertainty = utility_error.ask_sites(self.federation, scored, start, before, candidate, references)
        if not uncertainty and earlier and not outdated and not earlier.retrains:
            uncertainty = utility_error.of_earlier_audit(earlier)

        checks = {}
        limits = {}
        for site, site_measures in measures.items():
            utility_error.add_to(site_measures, uncertainty)
            if earlier and site not in self.federation.sites:
                _add_earlier_measures(site_measures, earlier, site, outdated)
            checks[site] = judge_all(
                site_measures, options.utility_margin, collapsed, len(measures), proof.basis
            )
            limits[site] = limits_of(checks[site], self._circumstances(site, retrains, proof, record))
        verdict, all_checks = over_all_sites(checks, proof.basis)
        after = candidate.result().evaluation
        return Audit(
            time=now(),
            rules=RULES,
            model=candidate.digest(),
            later_request=later_request,
            retrains=retrains,
            rounds=options.rounds,
            further=further,
            verdict=verdict,
            basis=proof.basis,
            site_answered=all(site in self.federation.sites for site in self.leaving),
            utility_margin=options.utility_margin,
            min_count=options.min_count,
            reasons=wording.reasons(all_checks, verdict, proof),
            limits=wording.merged(limits),
            checks=all_checks,
            effects=utility.effects(self.federation.task, before, after, scored, options.min_count),
        )

    def _circumstances(
        self, site: str, retrains: int, proof: basis.Proof, record: RequestRecord | None
    ) -> Circumstances:
        """Gather what limits this audit's evidence on one leaving `site`."""
        manifest = self.run.manifest()
        return Circumstances(
            proof=proof,
            retrains=retrains,
            answered=site in self.federation.sites,
            marker=site in manifest.markers,
            canaries=manifest.settings.canaries.planted,
            copies=bool(record.copies if record else self.federation.sites[site].copies),
            imported=bool(manifest.checkpoint_digest),
            part=site not in self.run.timeline().site_names(),
            unscreened=self.settings.deployed and not (record and record.screened),
        )

    def _measure(
        self,
        start: CheckpointFolder,
        before: Evaluation,
        checkpoints: list[CheckpointFolder],
        making: Progress,
        scored: list[str],
    ) -> dict[str, Measures]:
        """Return each leaving site's measurements, with utility at the `scored` remaining sites.

        `checkpoints` are the candidate and then the retrains.
        """
        options = self.settings.audit
        models: dict[State, list[CheckpointFolder]] = {"served": checkpoints}
        # A frozen backbone's statistics owe nothing to any site.
        if has_batch_norm(checkpoints[0].array_names()) and not self.settings.model.freeze:
            models["recalibrated"] = self._finetuned_copies(checkpoints, 0, "Estimating BatchNorm afresh")
        if options.rounds:
            models["continued"] = self._finetuned_copies(checkpoints, options.rounds, "Training further")

        measures: dict[str, Measures] = {site: {} for site in self.leaving}
        task: Scalars = {"steered": True} if making.stopped_on_membership else {}
        events.progress("Auditing", 0, len(models))
        scores_before = {site: self._planted_scores(site, start, task) for site in self.leaving}
        for done, (state, state_models) in enumerate(models.items(), 1):
            evaluations = [before, *(checkpoint.result().evaluation for checkpoint in state_models)]
            for site, site_measures in measures.items():
                site_measures[state] = utility.measures(
                    self.federation.task, evaluations, site, scored, options.min_count
                )
                site_measures[state] |= self._ask_site(site, start, state_models, task)
                for name, score in self._planted_scores(site, state_models[0], task).items():
                    measure = in_standard_errors(scores_before[site][name], score)
                    is_steered = making.steered and name == "noise"
                    site_measures[state][name] = measure.model_copy(update={"steered": is_steered})
            events.progress("Auditing", done, len(models))
        return measures

    def retrains(self, count: int) -> list[CheckpointFolder]:
        """Return the first `count` retrains on the remaining sites, after training any that are missing."""
        return [self._retrain(number, count) for number in range(1, count + 1)]

    def _retrain(self, number: int, count: int) -> CheckpointFolder:
        checkpoint = self._retrains.open(number)
        if not checkpoint.finished:
            seed = derive_seed(self.settings.seed, "reference", number)
            initial = self._initial_weights(seed)
            title = f"Reference retrain {number} of {count}"
            context = MethodContext(initial, further=self._retrains.further, title=title)
            strategy = Retrain(self.federation, self.settings.model_copy(update={"seed": seed}), context)
            weights, result = make_model(strategy, initial, checkpoint)
            checkpoint.finish(weights, result)
        # An audit of another request may have made this retrain, without these leaving sites.
        complete_scores(self.federation, self.settings, checkpoint, self.leaving)
        return checkpoint

    def _initial_weights(self, seed: int) -> Weights:
        """Return the weights that a retrain starts from. A frozen backbone stays the run's own."""
        if self.settings.model.freeze:
            return self.run.initial_weights()
        # Only new weights need PyTorch at the server, so a request is spared its import.
        from iff_fcu_app.ml.models import initial_weights

        add_import_path(self.settings.model.path)
        return initial_weights(self.run.spec(), pretrained=self.settings.model.pretrained, seed=seed)

    def _finetuned_copies(
        self, checkpoints: Sequence[CheckpointFolder], rounds: int, title: str
    ) -> list[CheckpointFolder]:
        """Return a copy of each model after fresh BatchNorm statistics and `rounds` at the remaining sites.

        All copies get the same treatment, with the same seed.
        """
        changes = {
            "seed": derive_seed(self.settings.seed, "durability"),
            "recover": RecoverSettings(rounds=rounds),
            "report": ReportSettings(),
        }
        copies = [CheckpointFolder(checkpoint.folder / f"after-{rounds}") for checkpoint in checkpoints]
        for number, (original, copy) in enumerate(zip(checkpoints, copies, strict=True), 1):
            if not copy.finished:
                context = MethodContext({}, title=f"{title}, model {number} of {len(checkpoints)}")
                strategy = Finetune(self.federation, self.settings.model_copy(update=changes), context)
                weights, result = make_model(strategy, original.model(), copy)
                copy.finish(weights, result)
                if not rounds:
                    events.progress(title, number, len(checkpoints))
        return copies

    def _planted_scores(self, site: str, checkpoint: CheckpointFolder, task: Scalars) -> dict[str, Score]:
        """Return a leaving site's tests of what it planted, on one model. A silent site gives nothing."""
        if not (self.settings.canaries.planted or site in self.federation.markers):
            return {}
        answers = self._answers(site, CANARY_CLIENT, "canaries", {MODEL: checkpoint}, task)
        return {name: Score.model_validate_json(as_json) for name, as_json in answers.items()}

    def _ask_site(
        self, site: str, start: CheckpointFolder, checkpoints: Sequence[CheckpointFolder], task: Scalars
    ) -> dict[str, Measure]:
        """Return what a leaving site measures on the models. A silent site gives nothing."""
        models = dict(zip(audited_names(len(checkpoints) - 1), [start, *checkpoints], strict=True))
        answers = self._answers(site, AUDIT_CLIENT, "audit", models, task)
        return {name: Measure.model_validate_json(as_json) for name, as_json in answers.items()}

    def _answers(
        self, site: str, client: str, seed_label: str, models: Mapping[str, CheckpointFolder], task: Scalars
    ) -> dict[str, str]:
        """Send `models` and a `task` to a `client` at a leaving `site`. Return its JSON answers by check."""
        if site not in self.federation.sites:
            return {}
        config = task | {"seed": derive_seed(self.settings.seed, seed_label, site)}
        arrays = {name: to_record(checkpoint.model()) for name, checkpoint in models.items()}
        replies = self.federation.exchange(
            [self.federation.message(site, "evaluate", client, config, arrays)]
        )
        return {name: str(as_json) for reply in replies.values() for name, as_json in reply.metrics.items()}


def _add_earlier_measures(measures: Measures, earlier: Audit, site: str, outdated: bool) -> None:
    """Add to `measures` what `site` measured in an `earlier` audit, while it still answered.

    Those measurements can never be made again, so all of them are kept, even if they are `outdated`.
    """
    for check in earlier.checks:
        if check.name not in OF_UTILITY and check.site in (None, site):
            kept = check.model_copy(update={"outdated": check.outdated or outdated})
            measures.setdefault(check.state, {}).setdefault(check.name, kept)
