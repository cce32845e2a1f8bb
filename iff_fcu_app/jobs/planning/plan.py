"""Checks a job against its run folder. The commands do so before Flower starts, and the server again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from iff_fcu_app.core import registry
from iff_fcu_app.core.config import Settings, short_name
from iff_fcu_app.core.config_io import typed_path
from iff_fcu_app.core.errors import InputError, abridged, describe_unknown
from iff_fcu_app.core.sites import ForgetSetQuery, SiteRegistry
from iff_fcu_app.core.store.files import file_digest
from iff_fcu_app.core.store.request import Request, join_names
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Trial
from iff_fcu_app.jobs.planning.forget_set import in_run_order, names_a_part, who_leaves
from iff_fcu_app.jobs.planning.requirements import mixup_source, needs_of, unmet_need
from iff_fcu_app.jobs.planning.run_settings import describe_changes, latest_request
from iff_fcu_app.jobs.planning.trials import plan_trials

JobName = Literal["run", "train", "unlearn", "audit", "compare", "sweep", "train-more"]
COMPARING = ("compare", "sweep")
DONE_ALREADY = "This has been done already. Nothing changes."
DEFAULT_PRESET = "digits"
DEFAULT_PARENT = Path("runs")
MAX_POOL_BYTES = 2**30


@dataclass(frozen=True)
class Plan:
    """What is left to do."""

    settings: Settings  # with whoever leaves spelt as a record has it
    train: bool = False
    unlearn: bool = False
    audit: bool = False
    retrains: bool = False  # the job may have to train some
    trials: Sequence[Trial] = ()
    more: bool = False
    query: ForgetSetQuery | None = None
    site_registry: SiteRegistry | None = None  # of a run that has begun

    def __bool__(self) -> bool:
        return self.train or self.unlearn or self.audit or self.more or bool(self.trials)


def run_folder(path: str | Path) -> RunFolder:
    return RunFolder(typed_path(path).absolute())


def new_run_folder(conf: str | Path) -> RunFolder:
    """Create runs/NAME or, if that is taken, runs/NAME-2 and so on."""
    name, number = Path(conf).stem, 1
    try:
        DEFAULT_PARENT.mkdir(exist_ok=True)
        while True:
            run = run_folder(DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}"))
            try:
                run.path.mkdir()
                return run
            except FileExistsError:
                number += 1
    except OSError as error:
        raise InputError(
            f"Cannot create {error.filename}: {error.strerror}. Name a folder with --out."
        ) from None


def resolve_settings(job: JobName, settings: Settings, run: RunFolder | None) -> Settings:
    """With the options of the training and of the method checked, and spelt out."""
    settings = registry.with_options(_placed(settings), "strategy", settings.train.strategy)
    if names_a_part(settings) and job != "unlearn":
        raise InputError(
            "Only `iff-fcu unlearn` can remove patients, images or classes. "
            "Drop unlearn.patients, unlearn.images and unlearn.classes."
        )
    if job in ("run", "unlearn"):
        settings = registry.with_options(settings, "method", settings.unlearn.method)
    stored = run.manifest().settings if run and run.begun else None
    if job != "audit":
        registry.check_tables(settings, stored.options if stored else None)
    return _with_older_defaults(settings, stored) if stored else settings


def _placed(settings: Settings) -> Settings:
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
    if settings.data.format == "digits":
        raise InputError(
            "Real sites read their own images, and not the demo's digits. Name another preset or a settings "
            "file, or give their format, as in --set data.format=folder."
        )
    return settings.changed("sites", split="column")  # nothing is dealt out


def _with_older_defaults(settings: Settings, stored: Settings) -> Settings:
    """A run that is older than a default keeps its own, so that its command can be repeated."""
    if "public_share" not in stored.sites.model_fields_set:
        settings = settings.changed("sites", public_share=0.0)
    if "drift" not in stored.unlearn.model_fields_set:
        for section, key in (("unlearn", "learning_rate"), ("recover", "rounds")):
            if key not in getattr(settings, section).model_fields_set:
                settings = settings.changed(section, **{key: getattr(getattr(stored, section), key)})
    return settings


def plan(job: JobName, settings: Settings, run: RunFolder | None) -> Plan:
    """`settings` are resolved. `run` is None for a folder that is still to be chosen."""
    if job in ("run", "unlearn"):
        _check_pool(settings)
    if run is not None:
        _check_folder(job, run, settings)
    if job not in ("run", "train", "audit") and not (run and run.origin.finished):
        raise InputError("The run's training has not finished. Repeat its `iff-fcu train` command first.")
    if not (run and run.begun):
        if names := settings.sites.generated_names:  # or else only the data can tell
            settings = with_leaving_site(job, settings, names)
        todo = Plan(settings, train=True, unlearn=job == "run", audit=job == "run")
    elif job == "train":
        todo = Plan(settings, train=not run.origin.finished, site_registry=run.timeline().site_registry())
    elif job == "train-more":
        todo = _plan_more(settings, run)
    else:
        todo = (_plan_comparison if job in COMPARING else _plan_request)(job, settings, run)
    if todo.unlearn and (reason := unmet_need(todo.settings, None if todo.train else run, bool(todo.query))):
        raise InputError(reason)
    return replace(todo, retrains=job in ("run", "audit", *COMPARING) and settings.audit.retrains > 0)


def _plan_comparison(job: JobName, settings: Settings, run: RunFolder) -> Plan:
    trials = plan_trials(settings, run, sweep=job == "sweep")
    for trial in trials:
        _check_pool(trial.settings)
    needed, site_registry = (
        {site for t in trials for site in (t.site, *t.remaining)},
        run.timeline().site_registry(),
    )
    site_registry = site_registry.model_copy(
        update={"gone": tuple(name for name in site_registry.gone if name not in needed)}
    )
    return Plan(
        settings,
        trials=trials if any(trial.pending() for trial in trials) else (),
        site_registry=site_registry,
    )


def _plan_more(settings: Settings, run: RunFolder) -> Plan:
    now, wanted = run.timeline(), settings.train_more.to_round
    if wanted < (done := now.rounds()) or not wanted:
        raise InputError(
            f"The model has been trained for {done} rounds, and --to-round counts them all. "
            f"For {wanted or 5} more, give --to-round {done + (wanted or 5)}."
        )
    if wanted > done:
        _check_nothing_waits(run, ())
        now.latest_model().array_names()  # raises if the model to start from is lost
    return Plan(settings, more=wanted > done, site_registry=now.site_registry())


def _plan_request(job: JobName, settings: Settings, run: RunFolder) -> Plan:
    query, now = None, run.timeline()
    if job == "run":
        settings = with_leaving_site(job, settings, list(now.manifest.sites))
        if (requested := {r.leaving: r.site for r in run.requests()}).keys() - {settings.leaving}:
            raise InputError(
                f"The run folder has requests for {abridged(list(requested.values()))}, but `run` stands for "
                f"one, with unlearn.site = {join_names(settings.leaving)}. "
                "Use `iff-fcu unlearn` for one more, or another --out for a new run."
            )
    elif job == "unlearn":
        settings, query = who_leaves(settings, run)
    leaving, past = settings.leaving, run.timeline(settings.leaving)
    if job != "audit" and _is_pending(settings, run):
        untrained = not run.origin.finished
        needed = untrained or query or "leaving-site" in needs_of(settings)
        site_registry = past.site_registry().model_copy(update={"audited": () if needed else leaving})
        return Plan(settings, untrained, unlearn=True, audit=True, query=query, site_registry=site_registry)

    request, site_registry = latest_request(run), now.site_registry()
    if mismatch := run.mismatch():
        raise InputError(mismatch)
    if request.leaving != leaving or not _needs_audit(job, settings, request, now.further()):
        return Plan(settings, site_registry=site_registry)
    if (
        not request.record.purged and past.latest_model().has_model
    ):  # or else its images must stay out of the cache
        site_registry = site_registry.model_copy(update={"gone": past.removed(), "audited": leaving})
    return Plan(settings, audit=True, site_registry=site_registry)


def _needs_audit(job: JobName, settings: Settings, request: Request, further: Sequence[int]) -> bool:
    audit, wanted = request.record.audit, settings.audit
    if audit is None or job == "unlearn":
        return audit is None
    if job == "run":
        return wanted.retrains > audit.retrains or wanted.rounds > audit.rounds
    done = (audit.retrains, audit.rounds, audit.utility_margin, audit.min_count)
    asked = (wanted.retrains, wanted.rounds, wanted.utility_margin, wanted.min_count)
    return done != asked or audit.further != further or not (audit.site_answered or request.record.purged)


def with_leaving_site(job: JobName, settings: Settings, names: Sequence[str]) -> Settings:
    """Checks the sites that a new run names. In `run`, an experiment, the first one leaves by default."""
    for name in settings.marker_sites(names):
        if name not in names:
            raise InputError(f"marker.sites: {describe_unknown('site', name, [*names, '*'])}")
        if settings.model.checkpoint:
            raise InputError(
                "A marker is planted in training, so model.checkpoint has none. Drop marker.sites."
            )
    if job == "train":
        return settings
    if len(leaving := in_run_order(settings.leaving or names[:1], names)) == len(names):
        raise InputError("unlearn.site names every site, so nothing would remain. Name fewer.")
    return settings.with_leaving(leaving)


def settings_of_methods(todo: Plan) -> list[Settings]:
    """The settings of each method that the job will run."""
    return [todo.settings] * todo.unlearn + [trial.settings for trial in todo.trials if trial.pending()]


def training_edit_warning(run: RunFolder, settings: Settings) -> str | None:
    """An experiment is refused on this. A request must be served all the same, and only warns."""
    name = settings.train.strategy
    if not run.begun or registry.code_digest("strategy", name) == run.manifest().strategy_code:
        return None
    return f"The file of {short_name(name)} has changed since {run.path} began, so models would not match."


def _check_pool(settings: Settings) -> None:
    options, size = settings.unlearn, settings.data.image_size
    if mixup_source(settings) and options.pool_size > (most := MAX_POOL_BYTES // (3 * size**2)):
        raise InputError(
            f"unlearn.pool-size = {options.pool_size} is over the limit of 1 GiB of images. "
            f"At {size} px, use at most {most}."
        )


def _check_folder(job: JobName, run: RunFolder, settings: Settings) -> None:
    if run.begun:
        if changed := describe_changes(run.manifest().settings.of_training(), settings.of_training()):
            raise InputError(
                f"{run.path} belongs to other settings: it has {changed}. "
                "Use its settings to resume it, or another --out for a new run."
            )
        if settings.deployed and {*settings.sites.names} not in (set(), {*run.manifest().sites}):
            raise InputError(
                f"{run.path} began with the sites {abridged(list(run.manifest().sites))}. "
                "Drop sites.names to go on with it, or use another --out for a new run."
            )
        checkpoint = Path(settings.model.checkpoint)
        if (
            job in ("run", "train")
            and checkpoint.is_file()
            and file_digest(checkpoint) != run.manifest().checkpoint_digest
        ):
            raise InputError(f"{run.path} began with another version of {checkpoint}. Use another --out.")
        if job not in ("unlearn", "audit") and (edit := training_edit_warning(run, settings)):
            raise InputError(f"{edit} Restore the file, or start another run.")
        if run.requests():
            run.origin.result()  # raises if it is lost: training again would bring removed sites back
    elif run.path.exists() and not run.is_empty():
        raise InputError(f"{run.path} exists and is not a run folder. Name a new or empty folder.")


def _is_pending(settings: Settings, run: RunFolder) -> bool:
    leaving, site, past = settings.leaving, join_names(settings.leaving), run.timeline(settings.leaving)
    if done := next((request for request in run.served() if request.leaving == leaving), None):
        changed = describe_changes(
            registry.deciding_settings(done.record.settings), registry.deciding_settings(settings)
        )
        if not changed and done.record.code != registry.code_digest("method", settings.unlearn.method):
            changed = "another version of the method's file"
        if not changed and settings.unlearn.reference not in ("", done.record.reference):
            raise InputError(
                f"{site}'s removal is on record with the reference '{done.record.reference}'. "
                "A record cannot change: drop --reference."
            )
        if not changed:
            return False
        if since := run.why_final(done):
            raise InputError(
                f"{site} has already been removed, with {changed}. {since}, so that cannot be redone. "
                "To try other settings, start another run."
            )
    _check_nothing_waits(run, leaving)
    if not past.remaining().keys() - set(leaving):
        last = f"{site} {'is the last site' if len(leaving) == 1 else 'are the last sites'}"
        raise InputError(f"{last}, so nothing would remain. Delete the run folder instead.")
    if run.requests():
        past.latest_model().array_names()  # raises if the model to start from is lost
    return True


def _check_nothing_waits(run: RunFolder, leaving: Sequence[str]) -> None:
    requests = run.requests()
    if requests and (last := requests[-1]).leaving not in (leaving, *(r.leaving for r in run.served())):
        raise InputError(
            f"The request for {last.site} has not finished. Serve that one first or, if it was a mistake, "
            f"delete {abridged([r.checkpoint.folder for r in requests if r.leaving == last.leaving])}."
        )
