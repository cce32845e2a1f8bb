"""Checks a job against its run folder, and finds the steps that the job still needs.

A command plans its job before Flower starts, so that bad input is refused quickly. The server plans the job
again once it has locked the run folder.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown
from iff_fcu_app.core.mods import with_mod_options
from iff_fcu_app.core.sites import SiteRegistry
from iff_fcu_app.core.store.audit_record import RULES
from iff_fcu_app.core.store.files import file_digest
from iff_fcu_app.core.store.request import Request, join_names
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.timeline import Timeline
from iff_fcu_app.core.store.trial import Trial
from iff_fcu_app.core.subgroups import divisions
from iff_fcu_app.jobs.planning.comparison_name import comparison_name
from iff_fcu_app.jobs.planning.forget_set import (
    Selection,
    in_run_order,
    name_of_classes,
    names_a_part,
    who_leaves,
)
from iff_fcu_app.jobs.planning.frozen_settings import check_frozen_backbone
from iff_fcu_app.jobs.planning.requirements import mixup_source, needs_of, unmet_need
from iff_fcu_app.jobs.planning.run_settings import describe_changes, latest_request
from iff_fcu_app.jobs.planning.task_settings import check_task
from iff_fcu_app.jobs.planning.trials import plan_trials

JobName = Literal[
    "run",
    "train",
    "unlearn",
    "audit",
    "compare",
    "sweep",
    "train-more",
    "evaluate",
    "upgrade",
    "purge",
    "collect",
]
# Real sites answer these from their own records: they delete what has left, or list what they have filed.
FROM_RECORDS = ("purge", "collect")
COMPARING = ("compare", "sweep")
DONE_ALREADY = "This has been done already. Nothing changes."
DEFAULT_PRESET = "digits"
MAX_POOL_BYTES = 2**30


@dataclass(frozen=True)
class Plan:
    """The steps that a job still has to take. A plan is false if the job has been done already.

    Attributes:
        settings: The job's settings, with the leaving sites named as in a request's record.
        train: Whether Origin's training has to start or resume.
        unlearn: Whether a request has to run.
        audit: Whether the latest request has to be audited.
        retrains: Whether the job may have to train some of the audit's retrains.
        trials: All trials of a comparison, or none if no trial is pending.
        more: Whether the current model has to be trained further.
        contact: Whether the sites have to be asked for something that changes no model.
        joining: The sites that join in the further training.
        selection: The parts and classes that the request names.
        site_registry: The sites and classes that the run has fixed, or None if the run has not begun.
    """

    settings: Settings
    train: bool = False
    unlearn: bool = False
    audit: bool = False
    retrains: bool = False
    trials: Sequence[Trial] = ()
    more: bool = False
    contact: bool = False
    joining: tuple[str, ...] = ()
    selection: Selection = field(default_factory=Selection)
    site_registry: SiteRegistry | None = None

    def __bool__(self) -> bool:
        return self.train or self.unlearn or self.audit or self.more or self.contact or bool(self.trials)


def resolve_settings(job: JobName, settings: Settings, run: RunFolder | None) -> Settings:
    """Return the settings with the options of the training and of the method checked and filled in.

    Args:
        job: The job's name.
        settings: The settings as the user gave them.
        run: The run folder, or None if it is still to be chosen.

    Raises:
        InputError: The settings contradict each other, or do not suit the job.
    """
    settings = _resolve_placement(settings)
    if job in FROM_RECORDS:  # which must work even if the user's own code is gone
        return settings
    settings = registry.with_options(settings, "strategy", settings.train.strategy)
    settings = with_mod_options(settings)
    check_frozen_backbone(job, settings)
    check_task(settings)
    if job == "evaluate":  # as in `predict`
        settings = settings.changed("compute", precision="fp32")
    if settings.report.tensorboard and not find_spec("tensorboard"):
        raise InputError(
            "report.tensorboard needs the package tensorboard. Run `pip install 'iff-fcu[tensorboard]'`, or "
            "add --set report.tensorboard=false."
        )
    if names_a_part(settings) and job not in ("unlearn", *COMPARING):
        raise InputError(
            "Only `iff-fcu unlearn`, `compare` and `sweep` can remove patients, images or classes. "
            "Drop unlearn.patients, unlearn.images and unlearn.classes."
        )
    if (settings.unlearn.requests or settings.unlearn.request) and job != "unlearn":
        raise InputError("Only `iff-fcu unlearn` takes unlearn.requests and unlearn.request. Drop them.")
    if job in ("run", "unlearn"):
        settings = registry.with_options(settings, "method", settings.unlearn.method)
    stored = run.manifest().settings if run and run.begun else None
    if job != "audit":
        registry.check_tables(settings, stored.options if stored else None)
    return _with_older_defaults(settings, stored) if stored else settings


def _resolve_placement(settings: Settings) -> Settings:
    """Check the settings that say where the sites run, and adapt the settings to real sites."""
    compute = settings.compute
    if compute.backend == "local" and (compute.connection or compute.ray_address):
        other = "compute.connection" if compute.connection else "compute.ray-address"
        raise InputError(
            f"compute.backend = 'local' runs the sites in this process, but {other} names other machines. "
            "Drop one of the two, or add --set compute.backend=ray."
        )
    if compute.ray_address and not re.fullmatch(r"[^/\s]+:\d{1,5}", compute.ray_address):
        raise InputError(
            f"compute.ray-address = '{compute.ray_address}' is not valid. Give the head's HOST:PORT, "
            "as `ray start --head` prints it."
        )
    if compute.ray_address and compute.device == "cuda" and not compute.site_gpus:
        raise InputError("Ray shows a site no GPU unless it has a share. Set compute.site-gpus, as in 0.5.")
    if not settings.deployed:
        return settings
    if compute.ray_address:
        raise InputError("A job goes to a connection or to a Ray cluster. Drop compute.ray-address.")
    if settings.sites.central_test:
        raise InputError("Real sites have only their own images. Drop sites.central-test.")
    if settings.data.format == "digits":
        raise InputError(
            "Real sites read their own images, and not the demo's digits. Name another preset or a settings "
            "file, or give their format, as in --set data.format=folder."
        )
    return settings.changed("sites", split="column")  # real sites have their own images, so none are assigned


def _with_older_defaults(settings: Settings, stored: Settings) -> Settings:
    """Restore the defaults that an older run began with, so that its command can be repeated."""
    if "public_share" not in stored.sites.model_fields_set:
        settings = settings.changed("sites", public_share=0.0)
    if "canary" not in settings.model_fields_set:
        settings = settings.model_copy(update={"canary": stored.canary})
    if "drift" not in stored.unlearn.model_fields_set:
        for section, key in (("unlearn", "learning_rate"), ("recover", "rounds")):
            if key not in getattr(settings, section).model_fields_set:
                stored_value = getattr(getattr(stored, section), key)
                settings = settings.changed(section, **{key: stored_value})
    return settings


def plan(job: JobName, settings: Settings, run: RunFolder | None) -> Plan:
    """Check a job against its run folder, and return the steps that it still needs. Nothing is written.

    Args:
        job: The job's name.
        settings: Its settings, as `resolve_settings` returns them.
        run: Its run folder, or None if that is still to be chosen.

    Raises:
        InputError: The job cannot run in this folder with these settings.
    """
    if job in FROM_RECORDS and run:
        return Plan(settings, contact=True, site_registry=run.timeline().site_registry())
    if job in ("run", "unlearn"):
        _check_mixup_size(settings)
    if run is not None:
        _check_folder(job, run, settings)
    if job not in ("run", "train") and not (run and run.origin.finished):
        raise InputError("The run's training has not finished. Repeat its `iff-fcu train` command first.")
    job_plan = _plan_steps(job, settings, run)
    if job_plan.unlearn:
        trained_run = None if job_plan.train else run
        if reason := unmet_need(job_plan.settings, trained_run, of_part=bool(job_plan.selection.queries)):
            raise InputError(reason)
    if job_plan and run and (mismatch := run.begun and run.mismatch(resuming=True)):
        raise InputError(mismatch)
    uses_retrains = job in ("run", "audit", *COMPARING) and settings.audit.retrains > 0
    return replace(job_plan, retrains=uses_retrains)


def _plan_steps(job: JobName, settings: Settings, run: RunFolder | None) -> Plan:
    """Plan the job in the way that its kind needs."""
    if not (run and run.begun):
        return _plan_new_run(job, settings)
    if job == "train":
        return Plan(settings, train=not run.origin.finished, site_registry=run.timeline().site_registry())
    if job == "train-more":
        return _plan_further_training(settings, run)
    if job == "evaluate":
        divisions(settings)  # which raises if one is not valid
        return Plan(settings, contact=True, site_registry=run.timeline().site_registry())
    if job == "upgrade":
        timeline = run.timeline()
        lacking = timeline.remaining().keys() - timeline.assignments().versions.keys()
        return Plan(settings, contact=bool(lacking), site_registry=timeline.site_registry())
    if job in COMPARING:
        return _plan_comparison(job, settings, run)
    return _plan_request(job, settings, run)


def _plan_new_run(job: JobName, settings: Settings) -> Plan:
    """Plan `run` or `train` for a run that has not begun."""
    if names := settings.sites.generated_names:  # otherwise only the data can tell the sites' names
        settings = with_leaving_site(job, settings, names)
    return Plan(settings, train=True, unlearn=job == "run", audit=job == "run")


def _plan_comparison(job: JobName, settings: Settings, run: RunFolder) -> Plan:
    """Plan `compare` or `sweep`. A site that has been removed takes part again if a trial needs it."""
    trials = plan_trials(settings, run, sweep=job == "sweep")
    needed_sites: set[str] = set()
    for trial in trials:
        _check_mixup_size(trial.settings)
        needed_sites.update([trial.removal.site, *trial.remaining])
    comparison_name(run, settings, trials, sweep=job == "sweep")  # raises if another one has that name
    site_registry = run.timeline().site_registry()
    still_gone = tuple(name for name in site_registry.gone if name not in needed_sites)
    return Plan(
        settings.with_leaving(settings.leaving),  # every site gets these, so they must name no patient
        trials=trials if any(trial.pending() for trial in trials) else (),
        site_registry=site_registry.model_copy(update={"gone": still_gone}),
    )


def _plan_further_training(settings: Settings, run: RunFolder) -> Plan:
    """Plan `train-more`."""
    timeline = run.timeline()
    done = timeline.rounds()
    if settings.model.freeze:  # each solving of the head counts as one round
        settings = settings.changed("train_more", to_round=done + 1)
    wanted = settings.train_more.to_round
    if wanted < done or not wanted:
        suggested = wanted or 5
        raise InputError(
            f"The model has been trained for {done} rounds, and --to-round counts them all. "
            f"For {suggested} more, give --to-round {done + suggested}."
        )
    if wanted > done:
        _check_no_unfinished_request(run, ())
        timeline.latest_model().array_names()  # raises if the model to start from is lost
    site_registry = timeline.site_registry()
    names = settings.sites.names if settings.train_more.accept_new_data else ()
    joining = tuple(name for name in names if name not in site_registry.sites)
    if joining and settings.sites.generated_names:
        raise InputError("The run's sites are generated, so no other can join. Drop sites.names.")
    return Plan(
        settings, more=wanted > done, joining=joining, site_registry=site_registry.with_joining(joining)
    )


def _plan_request(job: JobName, settings: Settings, run: RunFolder) -> Plan:
    """Plan `run`, `unlearn` or `audit` for a run that has begun."""
    timeline = run.timeline()
    selection = Selection()
    if job == "run":
        settings = with_leaving_site(job, settings, list(timeline.manifest.sites))
        _check_no_other_request(settings, run)
    elif job == "unlearn":
        settings, selection = who_leaves(settings, run)
    before_request = run.timeline(settings.leaving)
    if job != "audit" and _is_pending(settings, run):
        return _plan_unlearning(settings, run, before_request, selection)
    return _plan_audit(job, settings, run, timeline, before_request)


def _check_no_other_request(settings: Settings, run: RunFolder) -> None:
    """Refuse the job `run` in a folder that has a request for other sites than the job names."""
    requested = {request.leaving: request.site for request in run.requests()}
    if requested.keys() - {settings.leaving}:
        raise InputError(
            f"The run folder has requests for {abridged(list(requested.values()))}, but `run` stands for "
            f"one, with unlearn.site = {join_names(settings.leaving)}. "
            "Use `iff-fcu unlearn` for one more, or another --out for a new run."
        )


def _plan_unlearning(
    settings: Settings, run: RunFolder, before_request: Timeline, selection: Selection
) -> Plan:
    """Plan a request that still has to run, with its audit and any training that must come first."""
    if selection.only_held_out and not (
        settings.model.freeze or registry.recorded_method(settings.unlearn.method).exact
    ):
        raise InputError(
            f"The remaining sites have only held-out images of the {name_of_classes(selection.classes)}, so "
            "a method has nothing to unlearn. --method retrain removes them, and any trace of earlier "
            "removals."
        )
    untrained = not run.origin.finished
    needs_leaving_sites = untrained or bool(selection.queries) or "leaving-site" in needs_of(settings)
    # The job goes on without a site that only the audit would ask.
    only_audited = () if needs_leaving_sites else settings.leaving
    site_registry = before_request.site_registry().model_copy(update={"audited": only_audited})
    return Plan(
        settings, train=untrained, unlearn=True, audit=True, selection=selection, site_registry=site_registry
    )


def _plan_audit(
    job: JobName, settings: Settings, run: RunFolder, timeline: Timeline, before_request: Timeline
) -> Plan:
    """Plan a job whose request has been served, so that only its audit can be outstanding."""
    latest = latest_request(run)
    # Only `audit` goes back to an earlier request.
    request = timeline.request_for(settings.leaving) if job == "audit" else latest
    site_registry = timeline.site_registry()
    if mismatch := run.mismatch():
        raise InputError(mismatch)
    if (
        not request
        or request.leaving != settings.leaving
        or not _needs_audit(job, settings, request, timeline)
    ):
        return Plan(settings, site_registry=site_registry)
    # After a purge the leaving sites are not asked, because their images must stay out of the cache.
    can_ask = not request.record.purged and before_request.latest_model().has_model
    if can_ask:
        # A part answers through its site.
        homeless = [each.part.name for each in request.record.parts if each.part.site in site_registry.gone]
        audited = tuple(name for name in settings.leaving if name not in homeless)
        others = tuple(name for name in site_registry.gone if name not in audited)
        site_registry = site_registry.model_copy(update={"gone": others, "audited": audited})
    return Plan(settings, audit=True, site_registry=site_registry)


def _needs_audit(job: JobName, settings: Settings, request: Request, timeline: Timeline) -> bool:
    """Return whether the job asks for an audit that the request's record does not hold yet."""
    audit = request.record.audit
    wanted = settings.audit
    if audit is None:
        return True
    if job == "unlearn":
        return False
    if job == "run":
        return wanted.retrains > audit.retrains or wanted.rounds > audit.rounds
    done = (audit.retrains, audit.rounds, audit.utility_margin, audit.min_count)
    asked = (wanted.retrains, wanted.rounds, wanted.utility_margin, wanted.min_count)
    site_may_answer_now = not audit.site_answered and not request.record.purged
    same_model = timeline.has_current_audit(request)
    return done != asked or not same_model or site_may_answer_now or audit.rules < RULES


def with_leaving_site(job: JobName, settings: Settings, names: Sequence[str]) -> Settings:
    """Check the sites that a new run's settings name, and return the settings with the leaving ones in order.

    The job `run` is an experiment, so its first site leaves by default. In `train`, no site leaves.

    Args:
        job: The job's name.
        settings: Its settings.
        names: All sites of the run, in order.

    Raises:
        InputError: A site is unknown, no site would remain, or a marker cannot be planted.
    """
    for name in settings.marker_sites(names):
        if name not in names:
            raise InputError(f"marker.sites: {describe_unknown('site', name, [*names, '*'])}")
        if settings.model.checkpoint:
            raise InputError(
                "A marker is planted in training, so model.checkpoint has none. Drop marker.sites."
            )
    if job == "train":
        return settings
    leaving = in_run_order(settings.leaving or names[:1], names)
    if len(leaving) == len(names):
        raise InputError("unlearn.site names every site, so nothing would remain. Name fewer.")
    return settings.with_leaving(leaving)


def settings_of_methods(job_plan: Plan) -> list[Settings]:
    """Return the settings of each method that `job_plan` will run, for its request or its pending trials."""
    of_request = [job_plan.settings] if job_plan.unlearn else []
    return of_request + [trial.settings for trial in job_plan.trials if trial.pending()]


def training_edit_warning(run: RunFolder, settings: Settings) -> str | None:
    """Return a warning if the file of the training Strategy in `settings` has changed since `run` began.

    Such a change makes other jobs refuse. A request must run all the same, so `unlearn` and `audit` only
    show the warning.
    """
    name = settings.train.strategy
    if not run.begun or registry.code_digest("strategy", name) == run.manifest().strategy_code:
        return None
    return f"The file of {short_name(name)} has changed since {run.path} began, so models would not match."


def _check_mixup_size(settings: Settings) -> None:
    """Refuse a number of mixup samples that would take more than `MAX_POOL_BYTES`."""
    options = settings.unlearn
    most = MAX_POOL_BYTES // math.prod(settings.data.shape)
    if mixup_source(settings) and options.pool_size > most:
        raise InputError(
            f"unlearn.pool-size = {options.pool_size} is over the limit of 1 GiB of images. "
            f"At {settings.data.volume_size or settings.data.image_size} px, use at most {most}."
        )


def _check_folder(job: JobName, run: RunFolder, settings: Settings) -> None:
    """Refuse a folder that holds other files, or a run that began with another training."""
    if not run.begun:
        if run.path.exists() and not run.is_empty():
            raise InputError(f"{run.path} exists and is not a run folder. Name a new or empty folder.")
        return
    run.check_record()
    manifest = run.manifest()
    stored, given = manifest.settings.of_training(), settings.of_training()
    if 1 in (
        manifest.format,
        manifest.first_format,
    ):  # it ignored a base class of Flower's, and so has none of that one's options
        given = {
            key: value for key, value in given.items() if key in stored or not key.startswith("options.")
        }
    if changed := describe_changes(stored, given):
        raise InputError(
            f"{run.path} belongs to other settings: it has {changed}. "
            "Use its settings to resume it, or another --out for a new run."
        )
    named_sites = set(settings.sites.names)
    if job in ("run", "train") and settings.deployed and named_sites and named_sites != set(manifest.sites):
        raise InputError(
            f"{run.path} began with the sites {abridged(list(manifest.sites))}. "
            "Drop sites.names to go on with it, or use another --out for a new run."
        )
    checkpoint = Path(settings.model.checkpoint)
    if (
        job in ("run", "train")
        and checkpoint.is_file()
        and file_digest(checkpoint) != manifest.checkpoint_digest
    ):
        raise InputError(f"{run.path} began with another version of {checkpoint}. Use another --out.")
    if job not in ("unlearn", "audit", "evaluate") and (edit := training_edit_warning(run, settings)):
        raise InputError(f"{edit} Restore the file, or start another run.")
    if run.requests():
        run.origin.result()  # raises if it is lost: training again would bring removed sites back


def _is_pending(settings: Settings, run: RunFolder) -> bool:
    """Return whether the request in `settings` still has to run, and refuse it if it cannot."""
    leaving = settings.leaving
    before_request = run.timeline(leaving)
    served = run.timeline().request_for(leaving)
    if served and not _is_redo(settings, run, served):
        return False
    _check_no_unfinished_request(run, leaving)
    staying, known = before_request.remaining().keys() - set(leaving), before_request.trained_on()
    if not any(known[site].train_size for site in staying):
        are_last = "is the last site" if len(leaving) == 1 else "are the last sites"
        are_last += " with training images" if staying else ""
        raise InputError(
            f"{join_names(leaving)} {are_last}, so nothing would remain. Delete the run folder instead."
        )
    if run.requests():
        before_request.latest_model().array_names()  # raises if the model to start from is lost
    return True


def _is_redo(settings: Settings, run: RunFolder, served: Request) -> bool:
    """Return whether `settings` ask for another model than `served` gave, and refuse if it is too late."""
    site = join_names(settings.leaving)
    changed = describe_changes(
        registry.deciding_settings(served.record.settings), registry.deciding_settings(settings)
    )
    if not changed and served.record.code != registry.code_digest("method", settings.unlearn.method):
        changed = "another version of the method's file"
    if not changed and settings.unlearn.reference not in ("", served.record.reference):
        raise InputError(
            f"{site}'s removal is on record with the reference '{served.record.reference}'. "
            "A record cannot change: drop --reference."
        )
    if not changed:
        return False
    if since := run.why_final(served):
        raise InputError(
            f"{site} has already been removed, with {changed}. {since}, so that cannot be redone. "
            "To make the removal exact, use --method retrain. To try other settings, start another run."
        )
    return True


def _check_no_unfinished_request(run: RunFolder, leaving: Sequence[str]) -> None:
    """Refuse to go on while a request for other sites than `leaving` has never been served."""
    requests = run.requests()
    if not requests:
        return
    last = requests[-1]
    served = [request.leaving for request in run.served()]
    if last.leaving != leaving and last.leaving not in served:
        how = "Approve its model" if last.record.held else "Serve that one"
        raise InputError(
            f"The request for {last.site} has not finished. {how} first or, if it was a mistake, withdraw "
            f"it with `iff-fcu rollback RUN --request {last.number}`."
        )
