"""Checks a job against its run folder. The commands do so before Flower starts, and the server again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from iff_fcu_app.config import Settings, short_name
from iff_fcu_app.config_io import typed_path
from iff_fcu_app.core import catalogue
from iff_fcu_app.core.files import file_digest
from iff_fcu_app.core.request import Request
from iff_fcu_app.core.store import RunFolder
from iff_fcu_app.errors import InputError, abridged, unknown
from iff_fcu_app.needs import unmet_need
from iff_fcu_app.roster import Roster, SiteRecord
from iff_fcu_app.run_settings import changes, latest_request
from iff_fcu_app.trials import Trial, plan_trials

JobName = Literal["run", "train", "unlearn", "audit", "compare", "sweep"]
COMPARING = ("compare", "sweep")
DEFAULT_PRESET = "digits"
DEFAULT_PARENT = Path("runs")
MAX_POOL_BYTES = 2**30


@dataclass(frozen=True)
class Plan:
    """What is left to do."""

    train: bool = False
    unlearn: bool = False
    audit: bool = False
    retrains: bool = False  # the job may have to train some
    trials: Sequence[Trial] = ()
    roster: Roster | None = None  # of a run that has begun

    def __bool__(self) -> bool:
        return self.train or self.unlearn or self.audit or bool(self.trials)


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


def resolved(job: JobName, settings: Settings, run: RunFolder | None) -> Settings:
    """With the options of the training and of the method checked, and spelt out."""
    settings = catalogue.with_options(settings, "strategy", settings.train.strategy)
    if job in ("run", "unlearn"):
        settings = catalogue.with_options(settings, "method", settings.unlearn.method)
    stored = run.manifest().settings if run and run.begun else None
    if job != "audit":
        catalogue.check_tables(settings, stored.options if stored else None)
    if stored and "public_share" not in stored.sites.model_fields_set:
        return settings.changed("sites", public_share=0.0)  # the run is older than its preset's public split
    return settings


def plan(job: JobName, settings: Settings, run: RunFolder | None) -> Plan:
    """`settings` are resolved. `run` is None for a folder that is still to be chosen."""
    if job in ("run", "unlearn"):
        _check_pool(settings)
    if run is not None:
        _check_folder(job, run, settings)
    if job not in ("run", "train", "audit") and not (run and run.origin.finished):
        raise InputError("The run's training has not finished. Repeat its `iff-fcu train` command first.")
    todo = (
        _plan_comparison(job, settings, run) if run and job in COMPARING else _plan_stages(job, settings, run)
    )
    if todo.unlearn:
        trained = run if not todo.train else None
        first = not trained or trained.before(settings.unlearn.site) is trained.origin
        if reason := unmet_need(settings, trained, first):
            raise InputError(reason)
    return replace(todo, retrains=job not in ("train", "unlearn") and settings.audit.retrains > 0)


def _plan_comparison(job: JobName, settings: Settings, run: RunFolder) -> Plan:
    manifest, trials = run.manifest(), plan_trials(settings, run, sweep=job == "sweep")
    for trial in trials:
        _check_pool(trial.settings)
    needed = {site for trial in trials for site in (trial.site, *trial.remaining)}
    gone = tuple(site for site in manifest.sites if site not in needed)
    roster = Roster(classes=manifest.classes, sites=tuple(manifest.sites), gone=gone)
    return Plan(trials=trials if any(trial.pending() for trial in trials) else (), roster=roster)


def _plan_stages(job: JobName, settings: Settings, run: RunFolder | None) -> Plan:
    manifest = run.manifest() if run and run.begun else None
    names = tuple(manifest.sites) if manifest else settings.sites.generated_names
    if names:  # or else only the data can tell
        settings = with_leaving_site(job, settings, names)
    untrained, site = run is None or not run.origin.finished, settings.unlearn.site
    if not (run and manifest):
        return Plan(train=True, unlearn=job == "run", audit=job == "run")

    removed = tuple(request.site for request in run.served())
    roster = Roster(classes=manifest.classes, sites=names, gone=removed)
    if job == "train":
        return Plan(train=untrained, roster=roster)
    if job == "run" and (requested := {request.site: None for request in run.requests()}).keys() - {site}:
        raise InputError(
            f"The run folder has requests for {abridged(list(requested))}, but `run` stands for one, with "
            f"unlearn.site = {site}. Use `iff-fcu unlearn` for one more, or another --out for a new run."
        )
    with_site = roster.model_copy(update={"gone": tuple(name for name in removed if name != site)})
    if job != "audit" and _is_pending(settings, run, len(names)):
        return Plan(untrained, unlearn=True, audit=True, roster=with_site)
    request = latest_request(run)
    if mismatch := run.mismatch():
        raise InputError(mismatch)
    if request.site != site or not _needs_audit(job, settings, request):
        return Plan(roster=roster)
    if request.record.purged or not run.before(site).has_model:  # its images must stay out of the cache
        return Plan(audit=True, roster=roster)
    return Plan(audit=True, roster=with_site.model_copy(update={"audited": site}))


def _needs_audit(job: JobName, settings: Settings, request: Request) -> bool:
    audit, wanted = request.record.audit, settings.audit
    if audit is None or job == "unlearn":
        return audit is None
    if job == "run":
        return wanted.retrains > audit.retrains or wanted.rounds > audit.rounds
    done = (audit.retrains, audit.rounds, audit.utility_margin, audit.min_count)
    asked = (wanted.retrains, wanted.rounds, wanted.utility_margin, wanted.min_count)
    return done != asked or not (audit.site_answered or request.record.purged)


def with_leaving_site(job: JobName, settings: Settings, names: Sequence[str]) -> Settings:
    """Checks the sites that settings name. In `run`, an experiment, the first one leaves by default."""
    for name in settings.planting(names):
        if name not in names:
            raise InputError(f"marker.sites: {unknown('site', name, [*names, '*'])}")
        if settings.model.checkpoint:
            raise InputError(
                "A marker is planted in training, so model.checkpoint has none. Drop marker.sites."
            )
    if job == "train" or job in COMPARING:
        return settings
    site = settings.unlearn.site or (names[0] if job == "run" else "")
    if site not in names:
        raise InputError(unknown("site", site, names))
    return settings.changed("unlearn", site=site)


def requests_of(settings: Settings, todo: Plan) -> list[Settings]:
    """The settings of each method that the job will run."""
    return [settings] * todo.unlearn + [trial.settings for trial in todo.trials if trial.pending()]


def brokers_images(settings: Settings) -> bool:
    return settings.unlearn.method == "iff-fcu" and settings.unlearn.p_mixup > 0


def edited_training(run: RunFolder, settings: Settings) -> str | None:
    """An experiment is refused on this. A request must be served all the same, and only warns."""
    name = settings.train.strategy
    if not run.begun or catalogue.code_digest("strategy", name) == run.manifest().strategy_code:
        return None
    return f"The file of {short_name(name)} has changed since {run.path} began, so models would not match."


def changed_sites(
    run: RunFolder, settings: Settings, todo: Plan, sites: Mapping[str, SiteRecord]
) -> tuple[str, ...]:
    """The sites whose data is not what the run was trained on. Refuses them, unless they are accepted."""
    known = run.manifest().sites if run.begun else sites
    digests = {name: site.digest for name, site in known.items()}
    if (latest := run.latest()) and not todo.unlearn:  # retrains must see what the recovery saw
        digests = (digests if todo.trials else {}) | latest.record.remaining
    changed = tuple(name for name, site in sites.items() if site.digest != digests.get(name, site.digest))
    # Generated sites are dealt afresh from changed data, so the leaving site's images would move to others.
    acceptable = settings.sites.split == "column" and run.origin.finished and todo.unlearn
    if changed and not (acceptable and settings.unlearn.accept_changed_data):
        details = [f"{name}: {_difference(known[name], sites[name])}" for name in changed]
        accept = " To go on with the data as it is now, add --set unlearn.accept-changed-data=true."
        raise InputError(
            f"The images or labels of {abridged(changed)} are not those that {run.path} was trained on. "
            f"Restore them, or point data.path to the original data.{accept if acceptable else ''}\n  "
            + abridged(details, separator="\n  ")
        )
    return changed


def _difference(before: SiteRecord, now: SiteRecord) -> str:
    if before.size != now.size:
        return f"it had {before.size:,} images, and now has {now.size:,}"
    return "as many images, but other " + (
        "files or labels" if before.counts == now.counts else "labels or splits"
    )


def _check_pool(settings: Settings) -> None:
    options, size = settings.unlearn, settings.data.image_size
    if brokers_images(settings) and options.pool_size > (most := MAX_POOL_BYTES // (3 * size**2)):
        raise InputError(
            f"unlearn.pool-size = {options.pool_size} is over the limit of 1 GiB of images. "
            f"At {size} px, use at most {most}."
        )


def _check_folder(job: JobName, run: RunFolder, settings: Settings) -> None:
    if run.begun:
        if changed := changes(run.manifest().settings.of_training(), settings.of_training()):
            raise InputError(
                f"{run.path} belongs to other settings: it has {changed}. "
                "Use its settings to resume it, or another --out for a new run."
            )
        checkpoint = Path(settings.model.checkpoint)
        if (
            job in ("run", "train")
            and checkpoint.is_file()
            and file_digest(checkpoint) != run.manifest().checkpoint_digest
        ):
            raise InputError(f"{run.path} began with another version of {checkpoint}. Use another --out.")
        if job not in ("unlearn", "audit") and (edit := edited_training(run, settings)):
            raise InputError(f"{edit} Restore the file, or start another run.")
        if run.requests():
            run.origin.result()  # raises if it is lost: training again would bring removed sites back
    elif run.path.exists() and not run.is_empty():
        raise InputError(f"{run.path} exists and is not a run folder. Name a new or empty folder.")


def _is_pending(settings: Settings, run: RunFolder, sites: int) -> bool:
    site, requests = settings.unlearn.site, run.requests()
    served = {request.site: request for request in run.served()}
    if done := served.get(site):
        changed = changes(done.record.settings.of_request(), settings.of_request())
        if not changed and done.record.code != catalogue.code_digest("method", settings.unlearn.method):
            changed = "another version of the method's file"
        if not changed and settings.unlearn.reference not in ("", done.record.reference):
            raise InputError(
                f"{site}'s removal is on record with the reference '{done.record.reference}'. "
                "A record cannot change: drop --reference."
            )
        if not changed:
            return False
        if done.record.purged or site != list(served)[-1]:
            since = "The run has been purged" if done.record.purged else "Another site has been removed"
            raise InputError(
                f"{site} has already been removed, with {changed}. {since} since, so that cannot be redone. "
                "To try other settings, start another run."
            )
    if requests and (last := requests[-1]).site not in (site, *served):
        raise InputError(
            f"The request for {last.site} has not finished. Serve that one first or, if it was a mistake, "
            f"delete {abridged([r.stage.folder for r in requests if r.site == last.site])}."
        )
    if not done and len(served) == sites - 1:
        raise InputError(f"{site} is the last site, so nothing would remain. Delete the run folder instead.")
    if requests:
        run.before(site).array_names()  # raises if the model to start from is lost
    return True
