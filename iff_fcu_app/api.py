"""Offers each `iff-fcu` command as a Python function. This module is part of the public interface.

Bad input raises InputError, and a job that fails raises JobError. Both are kinds of IffFcuError. It is safe
to repeat a call: an interrupted job resumes, and a finished one is left alone. docs/reference.md describes
the settings and the results.

Example:
    from iff_fcu_app import api

    api.train("digits", out="runs/mine", overrides=["train.rounds=5"])
    api.unlearn("runs/mine", site="site-2")
    print(api.audit("runs/mine", retrains=3).audit.verdict)
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import NoReturn

import tomli_w

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import apply_overrides, load_settings, locate_class, typed_path
from iff_fcu_app.core.errors import IffFcuError, InputError, JobError, printable
from iff_fcu_app.core.events import listening
from iff_fcu_app.core.sites import FILED, Ticket
from iff_fcu_app.core.store import signing
from iff_fcu_app.core.store.audit_record import Audit, Check
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.core.store.files import read_record
from iff_fcu_app.core.store.purge_record import Receipt
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.upgrade import upgrade as give_chain
from iff_fcu_app.data.cache import CONTACT_SHEET, cache_folder
from iff_fcu_app.jobs import certifying, exporting, prediction, promotion, purging, verifying
from iff_fcu_app.jobs.comparison_files import write_comparison_files
from iff_fcu_app.jobs.evaluation.of_table import evaluate_table
from iff_fcu_app.jobs.inspection import inspect_data
from iff_fcu_app.jobs.listing import AssignedImage, list_partition
from iff_fcu_app.jobs.planning import run_settings
from iff_fcu_app.jobs.planning.folders import is_site_folder, run_folder
from iff_fcu_app.jobs.planning.forget_set import covering_request, who_leaves
from iff_fcu_app.jobs.planning.plan import DEFAULT_PRESET, JobName, resolve_settings
from iff_fcu_app.jobs.prediction import Prediction
from iff_fcu_app.jobs.verifying import Verification
from iff_fcu_app.report.certificate_page import certificate_fault
from iff_fcu_app.report.comparison import Comparison
from iff_fcu_app.report.evaluation import Evaluation
from iff_fcu_app.report.evaluation_page import write_evaluation
from iff_fcu_app.report.inspection import Inspection
from iff_fcu_app.report.page import refresh_report, write_report
from iff_fcu_app.report.progress import display
from iff_fcu_app.report.summarising import summarise
from iff_fcu_app.report.summary import Row, Summary
from iff_fcu_app.runtime.launcher import launch
from iff_fcu_app.runtime.workspace import delete_abandoned

__all__ = [
    "AssignedImage",
    "Audit",
    "Check",
    "Comparison",
    "Evaluation",
    "ExportRecord",
    "IffFcuError",
    "InputError",
    "Inspection",
    "JobError",
    "Prediction",
    "Receipt",
    "Row",
    "Summary",
    "Ticket",
    "Verification",
    "approve",
    "audit",
    "certificate",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "kit",
    "partition",
    "predict",
    "purge",
    "purge_site",
    "recall",
    "report",
    "request",
    "rollback",
    "run",
    "server",
    "site",
    "status",
    "sweep",
    "train",
    "train_more",
    "unlearn",
    "upgrade",
    "verify",
]


def run(
    conf: str | Path = DEFAULT_PRESET,
    *,
    out: str | Path | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train a model, remove the site `unlearn.site` from it, audit the result, and write the report.

    Args:
        conf: A preset's name, or the path of a TOML file of settings.
        out: The run folder. An interrupted run in it resumes. By default, a new folder is made under runs/.
        connection: The Flower connection of a deployment, whose real sites then do the job. The run
            remembers it. By default, the sites are simulated.
        overrides: Changes to the settings, each as for `--set`, such as "train.rounds=3".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run, with the scores from before and after the removal, and the audit.

    Raises:
        InputError: The settings or the data are not valid, or `out` holds something else.
        JobError: The job failed, or the unlearned model collapsed.

    Example:
        summary = api.run("digits", overrides=["unlearn.site=site-2"])
        print(summary.audit.verdict, summary.report)
    """
    folder = None if out is None else run_folder(out)
    settings = load_settings(conf, _with_connection(connection, overrides))
    return _summary(launch("run", settings, folder, progress, conf))


def inspect(
    conf: str | Path = DEFAULT_PRESET,
    *,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Inspection:
    """Decode the data into the cache and describe it, without training.

    Args:
        conf: A preset's name, the path of a TOML file of settings, or a real site's folder of a kit.
        out: The PNG file for the contact sheet. By default it lies in the cache, where a purge finds it.
        overrides: Changes to the settings, each as for `--set`, such as "data.path=images".
        progress: Whether to show progress on stderr.

    Returns:
        Each site's classes, the warnings, and any copies and unreadable images. Unreadable images raise no
        error here. If a job would refuse the decoded data, the field `refusal` says why.

    Raises:
        InputError: The settings are not valid, or the data cannot be listed or assigned to sites.
    """
    sheet = None if out is None else _file_to_write(out, "a PNG file", ".png")
    with display(progress) as screen:
        if is_site_folder(conf):
            from iff_fcu_app.runtime.deployment.site_commands import inspect_site

            return inspect_site(typed_path(conf).absolute(), overrides, sheet, screen.show)
        return inspect_data(
            load_settings(conf, overrides), sheet or cache_folder() / CONTACT_SHEET, screen.show
        )


def train(
    conf: str | Path = DEFAULT_PRESET,
    *,
    out: str | Path,
    insist: bool = False,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train a model on all sites, by FedAvg unless `train.strategy` names another Strategy.

    Args:
        conf: A preset's name, or the path of a TOML file of settings.
        out: The run folder. An interrupted training in it resumes, and a finished one is left alone.
        insist: Whether to accept the model even if its validation score has collapsed in the training.
        connection: The Flower connection of a deployment, whose real sites then do the job. The run
            remembers it. By default, the sites are simulated.
        overrides: Changes to the settings, each as for `--set`, such as "train.rounds=3".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run, with the model's scores.

    Raises:
        InputError: The settings or the data are not valid, or `out` holds something else.
        JobError: The training failed, or its model collapsed.

    Example:
        summary = api.train("digits", out="runs/mine", overrides=["train.rounds=5"])
        print(summary.rows[0].macro_f1)
    """
    settings = load_settings(
        conf, _with_connection(connection, [*overrides, *_flags("train", insist=insist)])
    )
    return _summary(launch("train", settings, run_folder(out), progress))


def unlearn(
    run: str | Path,
    *,
    site: str | Sequence[str] = (),
    patients: str | Sequence[str] | None = None,
    images: str | Path | None = None,
    classes: str | Sequence[str] | None = None,
    requests: str | Path | None = None,
    filed: bool = False,
    request: int | None = None,
    method: str | None = None,
    reference: str | None = None,
    received: str | date | None = None,
    retrain_by: str | date | None = None,
    insist: bool = False,
    hold: bool = False,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Remove the influence of sites, of patients, of images or of classes from the run's current model.

    The unlearned model becomes the current one. It is then audited, with only the retrains that exist
    already. With `patients`, `images` or `classes`, only those images leave, and their site stays.
    With `classes` and no `site`, those classes leave every site.

    Args:
        run: The run folder.
        site: The name of the leaving site, or the names of several sites that leave together.
        patients: The IDs of the patients whose images leave the site. With no `site`, each is "SITE=ID".
        images: A text file that lists the images that leave the site, with one path on each line.
        classes: The classes whose images leave the site or, if no site is named, every site.
        requests: A table of requests to serve together, with the columns site, patient, reference and
            received.
        filed: Whether to serve the requests that real sites have filed on their own machines.
        request: The number of a served request that a retraining is to make exact.
        method: A method's name, or your own method as "FILE.py:CLASS". By default it is the run's method
            or, for a repeated request, the method of the earlier attempt.
        reference: Your own reference for the request, which goes into its record.
        received: The day on which the request was received, as YYYY-MM-DD. By default it is today.
        retrain_by: The day by which a retrain is due, if the removal is approximate.
        insist: Whether to accept the unlearned model even if its validation score has collapsed.
        hold: Whether the unlearned model is to wait for `approve`.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "recover.rounds=3".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run, with this request's scores and audit.

    Raises:
        InputError: An argument or the data is not valid, the method cannot work on this run, or the request
            conflicts with an earlier one.
        JobError: The job failed, or the unlearned model collapsed and was withheld.

    Example:
        summary = api.unlearn("runs/mine", site="site-2", method="auto", reference="Letter of 3 May")
        print(summary.rows[-1].macro_f1, summary.audit.verdict)
    """
    folder = run_folder(run)
    sites = _listed(site)
    if not (sites or filed) and (classes, patients, images, requests, request) == (None,) * 5:
        raise InputError("Name what leaves: a site with --site, or a class at every site with --class.")
    names_method = method or any(each.partition("=")[0].strip() == "unlearn.method" for each in overrides)
    if request and not names_method:
        method = "retrain"
    named = {
        "unlearn.site": sites if len(sites) > 1 else "".join(sites),
        "unlearn.patients": None if patients is None else _listed(patients),
        "unlearn.classes": None if classes is None else _listed(classes),
        "unlearn.request": request,
        "unlearn.method": locate_class(method, Path.cwd()) if method else None,
        "unlearn.reference": reference,
        "unlearn.insist": insist or None,
        "compute.connection": connection,
    }
    overrides = [*_with_images(images, overrides), *_dates(received, retrain_by)]
    overrides += _flags("unlearn", hold=hold, fall_back=not names_method)
    rows = []
    if requests is not None:
        from iff_fcu_app.data.request_table import read_requests  # which imports pandas

        rows = read_requests(typed_path(requests))
    if filed:
        rows += _filed_requests(folder, connection, progress)
    if rows:
        overrides.append(_override("unlearn.requests", rows))
    settings = _with_arguments(run_settings.request_settings, folder, named, overrides)
    launch("unlearn", settings, folder, progress)
    served = folder.timeline().request_for(who_leaves(settings, folder)[0].leaving)
    if served and not served.record.filings and (received or retrain_by):  # as when the command is repeated
        with _changing(folder, progress):
            certifying.amend_dates(folder.request(served.number), None, settings.unlearn)
    return _summary(folder, covering_request(settings, folder))


def _filed_requests(folder: RunFolder, connection: str | None, progress: bool) -> list[list[str]]:
    """Ask the sites for the requests that they have filed, and return the rows of those to serve."""
    settings = run_settings.contact_settings(folder, _with_connection(connection, ()))
    if not settings.deployed:
        raise InputError(
            "Only real sites file requests, and this run's are simulated. Use --patient or --requests."
        )
    launch("collect", settings, folder, progress)
    tickets = run_settings.tickets_to_serve(folder)
    return [[each.site, FILED + each.id, each.reference, each.received] for each in tickets]


def train_more(
    run: str | Path,
    *,
    to_round: int | None = None,
    accept_new_data: bool = False,
    insist: bool = False,
    hold: bool = False,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train the run's current model further, without the sites and images that have been removed.

    Args:
        run: The run folder.
        to_round: The total number of rounds to reach, including those so far. Recovery does not count. A
            run with a frozen backbone needs none.
        accept_new_data: Whether to take in new sites and new images, and to go on without deleted ones.
        insist: Whether to accept the new model even if its validation score has collapsed.
        hold: Whether the new model is to wait for `approve`.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "compute.quorum=3".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run.

    Raises:
        InputError: The model is past `to_round`, the training or a request has not finished, or the data has
            changed and is not accepted.
        JobError: The training failed, or its model collapsed and was withheld.
    """
    folder = run_folder(run)
    named = {"train-more.to-round": to_round, "compute.connection": connection}
    flags = _flags("train-more", accept_new_data=accept_new_data, insist=insist, hold=hold)
    settings = _with_arguments(run_settings.stored_settings, folder, named, [*overrides, *flags])
    return _summary(launch("train-more", settings, folder, progress))


def approve(run: str | Path, *, insist: bool = False, overrides: Sequence[str] = ()) -> Summary:
    """Make the model that waits the run's current one. For a request's model, call `audit` next.

    Args:
        run: The run folder.
        insist: Whether to accept the model even if its validation score has collapsed.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Raises:
        InputError: No model waits, or a job is working in the run folder.
        JobError: The model has collapsed.
    """
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    with _changing(folder):
        promotion.approve(folder, insist)
    return _summary(folder)


def rollback(
    run: str | Path, *, to_round: int | None = None, request: int | None = None, overrides: Sequence[str] = ()
) -> Summary:
    """Go back to an earlier model, but never to one that holds removed data. The later models are deleted.

    By default, this discards a further training that is unfinished or held, or else undoes the last one.

    Args:
        run: The run folder.
        to_round: The round of the model to go back to.
        request: The number of an unserved request to withdraw instead.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Raises:
        InputError: There is no such model, it holds removed data, or a job is working in the run folder.
    """
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    if request is not None and to_round is not None:
        raise InputError(
            "A rollback either withdraws a request or goes back to a round. Give one of the two."
        )
    with _changing(folder):
        if request is None:
            promotion.roll_back(folder, to_round)
        else:
            promotion.withdraw(folder, request)
    return _summary(folder)


def upgrade(
    run: str | Path, *, connection: str | None = None, overrides: Sequence[str] = (), progress: bool = True
) -> Summary:
    """Bring a run folder of format 1 to today's format. Call this before its data changes in any way.

    The folder gets its chain, and the sites store their images' splits. Any other job does the same first.

    Args:
        run: The run folder.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "data.path=images".
        progress: Whether to show progress on stderr.

    Raises:
        InputError: The folder contradicts its own records, or the data has changed.
    """
    folder = run_folder(run)
    settings = run_settings.contact_settings(folder, _with_connection(connection, overrides))
    return _summary(launch("upgrade", settings, folder, progress))


def audit(
    run: str | Path,
    *,
    site: str | None = None,
    retrains: int | None = None,
    rounds: int | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Search the current model for traces of what a request removed, and give a verdict.

    Args:
        run: The run folder.
        site: The name of a removed site or part, such as "Graz (part 1)". By default it is the latest.
        retrains: The number of retrained models to compare with. Missing ones are trained. By default it is
            `audit.retrains`, or the number that exist or that the last audit used if that is more.
        rounds: The number of further rounds after which copies of the models are checked again. By default
            it is the last audit's.
        connection: The Flower connection of a deployment. By default it is the request's, if it has one.
        overrides: Changes to the request's settings, each as for `--set`, such as "audit.min-count=20".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run. Its field `audit` has the verdict, the reasons and the checks.

    Raises:
        InputError: No such request has been served, the current model is not the one on record, the data has
            changed, or an override would change the request's model.
        JobError: The job failed.

    Example:
        summary = api.audit("runs/mine", retrains=3)
        print(summary.audit.verdict, summary.audit.reasons)
    """
    folder = run_folder(run)
    named = {"audit.retrains": retrains, "audit.rounds": rounds, "compute.connection": connection}
    # This is not in `named`, because the setting becomes all the sites that left together with this one.
    if site is not None:
        overrides = [*overrides, _override("unlearn.site", site)]
    settings = _with_arguments(run_settings.audit_settings, folder, named, overrides)
    return _summary(launch("audit", settings, folder, progress), settings.leaving)


def compare(
    run: str | Path,
    *,
    sites: str | Sequence[str] = (),
    methods: str | Sequence[str] = (),
    seeds: Sequence[int] = (),
    patients: str | Sequence[str] | None = None,
    images: str | Path | None = None,
    classes: str | Sequence[str] | None = None,
    share: float | None = None,
    vary_partition: bool = False,
    metrics: str | Sequence[str] = (),
    name: str | None = None,
    retrains: int | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Comparison:
    """Try unlearning methods side by side, and write their table. The current model stays as it is.

    Args:
        run: The run folder.
        sites: The leaving sites, each of which is tried by itself. By default it is `unlearn.site`.
        methods: The methods' names, or your own methods as "FILE.py:CLASS". By default they are all the
            built-in methods that suit the run's kind of model, except `auto`.
        seeds: The seeds to repeat each trial with. By default it is the run's. Any other seed trains an
            Origin of its own, unless the model was imported or has changed since its first training.
        patients: The IDs of the patients who leave each of `sites`, in place of the whole site.
        images: A text file that lists the images that leave it, as in `unlearn`.
        classes: The classes that leave each of `sites` or, if there is none, every site at once.
        share: The share of the training patients, drawn at random, that leaves in the same way.
        vary_partition: Whether each seed other than the run's also draws the sites and the splits anew.
        metrics: Your own metrics, each as "FILE.py:FUNCTION". Each becomes a column.
        name: The name of the table's files. By default it is the first of compare, compare-2 and so on that
            no other comparison has.
        retrains: The number of retrained models to audit against. By default it is `audit.retrains` or the
            number that exist, and at least one for each seed.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "recover.rounds=3".
        progress: Whether to show progress on stderr.

    Returns:
        The table, with the paths of its files in the run folder. A method that diverges, or whose needs are
        not met, gets a row that says so and raises no error.

    Raises:
        InputError: An argument is not valid, the training has not finished, or the data has changed.
        JobError: A trial failed. The same call resumes from that trial.

    Example:
        comparison = api.compare("runs/mine", sites="site-2", methods=["fcu", "puf"], seeds=[0, 1])
        for row in comparison.rows:
            print(row.model, row.macro_f1)
    """
    named = _what_leaves(sites, patients, classes, share)
    named |= _how_to_compare(methods, seeds, vary_partition, metrics, name, retrains, connection)
    return _run_comparison("compare", run, named, _with_images(images, overrides), progress)


def sweep(
    run: str | Path,
    *,
    sites: str | Sequence[str] = (),
    vary: str | Sequence[str] = (),
    methods: str | Sequence[str] = (),
    seeds: Sequence[int] = (),
    patients: str | Sequence[str] | None = None,
    images: str | Path | None = None,
    classes: str | Sequence[str] | None = None,
    share: float | None = None,
    vary_partition: bool = False,
    metrics: str | Sequence[str] = (),
    name: str | None = None,
    retrains: int | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Comparison:
    """Try values of a method's settings side by side, and write their table. The current model stays.

    Args:
        run: The run folder.
        sites: The leaving sites, each of which is tried by itself. By default it is `unlearn.site`.
        vary: The settings and their values, each as "KEY=A,B,C". Several settings make a grid. By default
            they are the paper's two ablations.
        methods: The methods' names, or your own methods as "FILE.py:CLASS". By default it is the run's.
        seeds: The seeds to repeat each trial with, as in `compare`.
        patients: The patients who leave, as in `compare`.
        images: The file that lists the images that leave, as in `compare`.
        classes: The classes that leave, as in `compare`.
        share: The random share that leaves, as in `compare`.
        vary_partition: Whether the seeds vary the partition, as in `compare`.
        metrics: Your own metrics, as in `compare`.
        name: The name of the table's files. By default it is sweep, followed by the varied keys.
        retrains: The number of retrained models to audit against, as in `compare`.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "recover.rounds=3".
        progress: Whether to show progress on stderr.

    Returns:
        The table, with a row for each combination of values, and the paths of its files in the run folder.

    Raises:
        InputError: A setting cannot vary or changes nothing, no trial can run, or `compare` would refuse.
        JobError: A trial failed. The same call resumes from that trial.

    Example:
        api.sweep("runs/mine", sites="site-2", vary=["unlearn.alpha=0.2,2"])
    """
    named = _what_leaves(sites, patients, classes, share) | {"compare.vary": _listed(vary) or None}
    named |= _how_to_compare(methods, seeds, vary_partition, metrics, name, retrains, connection)
    return _run_comparison("sweep", run, named, _with_images(images, overrides), progress)


def report(run: str | Path, *, out: str | Path | None = None, overrides: Sequence[str] = ()) -> Path:
    """Write the run's report as one HTML file.

    Args:
        run: The run folder.
        out: The file to write, which must end in .html or .htm. By default it is report.html in `run`.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Returns:
        The absolute path of the report.

    Raises:
        InputError: `run` is no run folder, or `out` is not the name of an HTML file.
    """
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    path = folder.report if out is None else _html_file(out)
    write_report(folder, path)
    return path


def purge(
    run: str | Path, *, connection: str | None = None, overrides: Sequence[str] = (), progress: bool = True
) -> Summary:
    """Delete the earlier models, the logs and the cached images that still hold something removed.

    Real sites that are online delete theirs too, and return receipts. Unlike the command, this does not ask
    for confirmation. The current model, the records of the requests and any imported checkpoint stay. No
    served request can be redone afterwards.

    Args:
        run: The run folder.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "compute.timeout=60".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run. Its field `purge` has the receipts, and names any site that was not reached.

    Raises:
        InputError: Nothing has been removed, a job is working in the run folder, or the folder or its current
            model is not as it is on record.
    """
    folder = run_folder(run)
    settings = run_settings.contact_settings(folder, _with_connection(connection, overrides))
    run_settings.latest_request(folder)
    with folder.locked():
        delete_abandoned()
        purging.purge(folder)
    if settings.deployed:
        try:
            launch("purge", settings, folder, progress)
        except IffFcuError as error:  # the server's own purge stands
            with folder.locked():
                purging.record_unreached(folder, str(error).partition("\n")[0])
    with _changing(folder, progress):
        pass  # which writes the report
    return _summary(folder)


def certificate(
    run: str | Path,
    *,
    request: int,
    out: str | Path,
    reference: str | None = None,
    received: str | date | None = None,
    retrain_by: str | date | None = None,
    overrides: Sequence[str] = (),
) -> Path:
    """Write the signed page that tells a hospital or a patient what has come of one request.

    Args:
        run: The run folder.
        request: The request's number, as `status` shows it.
        out: The file to write, which must end in .html or .htm.
        reference: The reference of one request, if several were served together under that number.
        received: The day on which the request was received, as YYYY-MM-DD. It goes on record.
        retrain_by: The day by which a retrain is due. It goes on record.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Returns:
        The absolute path of the page.

    Raises:
        InputError: An argument is not valid, or the folder is not as it is on record.

    Example:
        page = api.certificate("runs/mine", request=1, out="certificate.html")
        assert api.verify(page, key="runs/mine/public-key.pem")
    """
    folder, path = run_folder(run), _html_file(out)
    run_settings.stored_settings(folder, overrides)
    dates = apply_overrides({}, _dates(received, retrain_by)).unlearn
    folder.check_record(models=False)
    folder.request(request)  # which raises before a run of format 1 is upgraded for nothing
    with _changing(folder, changes_report=bool(received or retrain_by)):
        certifying.certify(folder, request, reference, dates, path)
    return path


def predict(
    run: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    out: str | Path | None = None,
    overlays: bool = False,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> list[Prediction]:
    """Return the current model's answers for image files, and for the images in folders.

    Args:
        run: The run folder.
        paths: One or several image files or folders. A folder is searched at any depth.
        out: The folder for the files of masks or boxes. A model that gives masks needs one.
        overlays: Whether that folder also gets each image with its mask or its boxes drawn on it.
        overrides: Changes to the run's settings, each as for `--set`, such as "compute.device=cpu".
        progress: Whether to show progress on stderr.

    Returns:
        A prediction for each image, in the order of `paths`. The images of a folder are sorted.

    Raises:
        InputError: The run has no model yet, a path leads to no image, or an image is unreadable.

    Example:
        for result in api.predict("runs/mine", "new-images"):
            print(result.path, result.prediction)
    """
    folder = run_folder(run)
    settings = run_settings.stored_settings(folder, overrides)
    with display(progress) as screen:
        paths = [paths] if isinstance(paths, str | Path) else paths
        files = prediction.find_images(paths, bool(settings.data.volume_size), screen.show)
        out = None if out is None else typed_path(out).absolute()
        return prediction.predict(folder, settings, files, out, overlays, screen.show)


def evaluate(
    run: str | Path,
    table: str | Path | None = None,
    *,
    by: str | Sequence[str] = (),
    out: str | Path | None = None,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Evaluation:
    """Score the current model on the sites' test images or on outside images, and write a page.

    The model from before the latest request is scored beside it, unless that has been purged.

    Args:
        run: The run folder.
        table: A table of outside images with their labels or masks, a folder with one folder for each class,
            or boxes or volumes in the layout of Pascal VOC, COCO or the Decathlon.
        by: Columns of the table that form subgroups. "age=40,60" cuts a column of numbers into bands.
        out: The page to write. By default it lies in the run folder.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "data.label-column=dx".
        progress: Whether to show progress on stderr.

    Raises:
        InputError: The run has no model yet, the data cannot be read, or a column cannot form subgroups.
        JobError: A site has failed, or the model's outputs are not finite.

    Example:
        result = api.evaluate("runs/mine", "other-hospital.csv", by="sex")
        print(result.auroc, result.subgroups["sex"]["female"].sensitivity)
    """
    folder, page = run_folder(run), None if out is None else _html_file(out)
    overrides = [*overrides, _override("evaluate.by", _listed(by))] if by else overrides
    if table is not None:
        path = typed_path(table).absolute()
        if not path.exists():
            raise InputError(f"{path} does not exist. Name a table of images, or a folder of classes.")
        settings = run_settings.outside_settings(folder, path, overrides)
        with display(progress) as screen, listening(screen.show):
            return evaluate_table(
                folder, settings, page or folder.path / "evaluation-outside.html", screen.show
            )
    settings = run_settings.contact_settings(folder, _with_connection(connection, overrides))
    result = read_record(launch("evaluate", settings, folder, progress).evaluation, Evaluation)
    if page:
        write_evaluation(result, page, folder.path.name, settings.audit.min_count)
    return result.model_copy(update={"page": page or result.page})


def export(
    run: str | Path, *, out: str | Path, to: str = "", overrides: Sequence[str] = (), progress: bool = True
) -> ExportRecord:
    """Write the current model as an ONNX file with a model card beside it, and put that on the run's record.

    Args:
        run: The run folder.
        out: The file to write, which must end in .onnx.
        to: Who gets the file. It goes on record, so that you know where to recall it from.
        overrides: Changes to the run's settings, each as for `--set`, such as "model.path=code".
        progress: Whether to show notes on stderr.

    Raises:
        InputError: The extra `onnx` is not installed, or the folder is not as it is on record.
        JobError: The model cannot be written in ONNX, or the file does not answer as `predict` does.
    """
    folder, path = run_folder(run), _file_to_write(out, "an ONNX file", ".onnx")
    settings = run_settings.contact_settings(folder, overrides)
    exporting.check_export(to)
    with _changing(folder, progress, changes_report=False):
        return exporting.export(folder, settings, path, to)


def recall(run: str | Path, *, export: int, overrides: Sequence[str] = ()) -> Summary:
    """Record that an exported model has been deleted, with all its copies.

    Args:
        run: The run folder.
        export: The export's number, as `status` shows it.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Raises:
        InputError: There is no such export, or its file is still where it was written.
    """
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    with _changing(folder):
        exporting.recall(folder, export)
    return _summary(folder)


def status(run: str | Path, *, overrides: Sequence[str] = ()) -> Summary:
    """Return what has happened in a run folder. Nothing is changed, and a job may be working in it.

    Args:
        run: The run folder.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Returns:
        The state of the run: its sites, its requests, the latest scores and audit, and its leftovers.

    Raises:
        InputError: `run` is no run folder.
    """
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    return _summary(folder)


def partition(
    run: str | Path, *, overrides: Sequence[str] = (), progress: bool = True
) -> list[AssignedImage]:
    """Return which image of a simulation belongs to which site and split, and whether it has been removed.

    Public images, and images that the run has left out, are not listed.

    Args:
        run: The run folder.
        overrides: Changes to the run's settings, each as for `--set`, such as "data.path=images".
        progress: Whether to show progress on stderr.

    Raises:
        InputError: `run` is no run folder, its sites are real, or the data is not that of the run.

    Example:
        removed = [image.path for image in api.partition("runs/mine") if image.removed]
    """
    folder = run_folder(run)
    with display(progress) as screen:
        return list_partition(folder, run_settings.stored_settings(folder, overrides), screen.show)


def verify(run: str | Path, *, key: str | Path | None = None, overrides: Sequence[str] = ()) -> Verification:
    """Check a run folder's chain with every record and model on it, or check a certificate's signature.

    With a frozen backbone, this also solves the head again. It needs no site, and changes nothing.

    Args:
        run: The run folder, or a certificate's file.
        key: The file of the public key that must have signed. For a certificate, the default is your own.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Returns:
        The result. A failed check raises no error, but makes the result false and gives it a `failure`.

    Raises:
        InputError: `run` is neither a finished run nor a file, `key` is no public key, or a job is working.

    Example:
        result = api.verify("runs/mine")
        assert result.verified, result.failure
    """
    folder = run_folder(run)
    public_key = None if key is None else signing.read_public_key(typed_path(key))
    if folder.path.is_file():
        public_key = public_key or signing.own_public_key()
        if not public_key:
            raise InputError(
                "A certificate is checked against the operator's public key. Give it with --key FILE."
            )
        fault = certificate_fault(folder.path, public_key)
        keys = [] if fault else [signing.key_fingerprint(public_key)]
        return Verification(run=folder.path, verified=not fault, failure=fault, keys=keys)
    if overrides:
        run_settings.stored_settings(folder, overrides)
    return verifying.verify(folder, public_key)


def kit(
    out: str | Path,
    *,
    host: str = "",
    sites: Sequence[str] = (),
    add: str | Sequence[str] = (),
    revoke: str | Sequence[str] = (),
    keys: Mapping[str, str | Path] | None = None,
    port: int = 8443,
    control_port: int = 8000,
    connection: str = "consortium",
) -> dict[str, Path]:
    """Write a starter kit for real machines, with a folder for the server and one for each site.

    With `add` or `revoke`, change the sites of an existing kit instead.

    Args:
        out: A new or empty folder for the kit, or the folder of the kit to change, or of its server.
        host: The name or address by which the sites reach the server.
        sites: The names of two sites or more.
        add: The names of sites to add.
        revoke: The names of sites whose keys the server is no longer to accept.
        keys: The file of a site's own public key, by the site's name. The other sites get new keys.
        port: The port that the sites connect to.
        control_port: The SuperLink's port, on loopback.
        connection: The name that jobs will give as their `connection`.

    Returns:
        Each new site's folder, by the site's name. Give each site its own folder, and no other.

    Raises:
        InputError: `out` is in use, or another argument is not valid.

    Example:
        folders = api.kit("kit", host="fl.example.org", sites=["Graz", "Vienna"])
    """
    from iff_fcu_app.runtime.deployment.kit import change_kit, write_kit

    folder = typed_path(out).absolute()
    if add or revoke:
        if host or sites:
            raise InputError(
                "--add and --revoke change a kit, which has its host and its sites. Drop --host and --site."
            )
        return change_kit(folder, _listed(add), _listed(revoke), keys or {})
    if not host:
        raise InputError(
            "A new kit needs --host, and --site for each site. To change one, use --add or --revoke."
        )
    return write_kit(folder, host, _listed(sites), keys or {}, port, control_port, connection)


def server(folder: str | Path) -> NoReturn:
    """Run a deployment's server until it is interrupted. This function never returns.

    Args:
        folder: The server's folder of a kit.

    Raises:
        InputError: The folder is not valid, nginx is not installed, or the control port is taken.
        JobError: The SuperLink has not started, or it or nginx has ended.
    """
    from iff_fcu_app.runtime.deployment.server import run_server

    run_server(typed_path(folder).absolute(), _tell)


def site(folder: str | Path) -> NoReturn:
    """Run one site of a deployment until it is interrupted. This function never returns.

    Args:
        folder: The site's folder of a kit.

    Raises:
        InputError: The folder is not valid, or a path in its node.toml does not exist.
        JobError: The server keeps refusing the site, or the process that runs the site's tasks has ended.
    """
    from iff_fcu_app.runtime.deployment.site import run_site

    run_site(typed_path(folder).absolute(), _tell)


def request(
    folder: str | Path,
    *,
    patients: str | Sequence[str],
    reference: str = "",
    received: str | date | None = None,
) -> Ticket:
    """File a request on a real site's own machine, so that the operator never learns the patients' IDs.

    The operator serves it with `unlearn(run, filed=True)`.

    Args:
        folder: The site's folder of a kit.
        patients: The IDs of the patients who are to be erased.
        reference: The site's own reference for the request, which the operator sees.
        received: The day on which the site received the request, as YYYY-MM-DD. By default it is today.

    Returns:
        All that the operator will be told.

    Raises:
        InputError: The folder is not valid, or no run has had one of the patients.
    """
    from iff_fcu_app.runtime.deployment.site_commands import file_request

    return file_request(typed_path(folder).absolute(), _listed(patients), reference, str(received or ""))


def purge_site(folder: str | Path, *, leave: bool = False) -> Receipt:
    """Delete all decoded images on a real site's own machine. The next job decodes those that it needs.

    Args:
        folder: The site's folder of a kit.
        leave: Whether to delete the site's assignments too. It can then take no further part in its runs.

    Raises:
        InputError: The folder is not valid.
    """
    from iff_fcu_app.runtime.deployment.site_commands import purge_at_site

    return purge_at_site(typed_path(folder).absolute(), leave)


@contextmanager
def _changing(folder: RunFolder, progress: bool = True, changes_report: bool = True) -> Iterator[None]:
    """Lock a run folder and check its chain for a change that needs no site, and then write its report."""
    folder.check_has_model()
    with folder.locked(), display(progress) as screen, listening(screen.show):
        folder.check_record()
        give_chain(folder)
        yield
        if changes_report and (folder.latest() or folder.report.exists()):
            refresh_report(folder)


def _html_file(out: str | Path) -> Path:
    return _file_to_write(out, "an HTML file", ".html", ".htm")


def _file_to_write(out: str | Path, kind: str, *suffixes: str) -> Path:
    path = typed_path(out).absolute()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path} is not the name of {kind}. Give one that ends in {suffixes[0]}.")
    return path


def _flags(section: str, **flags: bool) -> list[str]:
    """Return the overrides that switch on those of the `flags` of a `section` that are true."""
    return [f"{section}.{name.replace('_', '-')}=true" for name, is_on in flags.items() if is_on]


def _dates(received: str | date | None, retrain_by: str | date | None) -> list[str]:
    days = {"unlearn.received": received, "unlearn.retrain-by": retrain_by}
    return [_override(key, day) for key, day in days.items() if day]


def _what_leaves(
    sites: str | Sequence[str],
    patients: str | Sequence[str] | None,
    classes: str | Sequence[str] | None,
    share: float | None,
) -> dict[str, object]:
    """Return those arguments of a comparison under the keys of their settings."""
    if share == 0:
        raise InputError("A share of 0 removes nothing. Give one such as 0.1, or leave it out.")
    return {
        "compare.sites": _listed(sites) or None,
        "unlearn.patients": None if patients is None else _listed(patients),
        "unlearn.classes": None if classes is None else _listed(classes),
        "compare.share": share,
    }


def _how_to_compare(
    methods: str | Sequence[str],
    seeds: Sequence[int],
    vary_partition: bool,
    metrics: str | Sequence[str],
    name: str | None,
    retrains: int | None,
    connection: str | None,
) -> dict[str, object]:
    """Return those arguments of a comparison under the keys of their settings."""
    return {
        "compare.methods": [locate_class(each, Path.cwd()) for each in _listed(methods)] or None,
        "compare.seeds": list(seeds) or None,
        "compare.vary-partition": vary_partition or None,
        "compare.metrics": [locate_class(each, Path.cwd()) for each in _listed(metrics)] or None,
        "compare.name": name,
        "audit.retrains": retrains,
        "compute.connection": connection,
    }


def _with_images(images: str | Path | None, overrides: Sequence[str]) -> Sequence[str]:
    """Add the list of `images` to `overrides`. As an argument, it would contradict its absolute path."""
    return overrides if images is None else [*overrides, _override("unlearn.images", images)]


def _run_comparison(
    job: JobName, run: str | Path, named: Mapping[str, object], overrides: Sequence[str], progress: bool
) -> Comparison:
    folder = run_folder(run)
    settings = _with_arguments(run_settings.comparison_settings, folder, named, overrides)
    launch(job, settings, folder, progress)
    return write_comparison_files(folder, resolve_settings(job, settings, folder), sweep=job == "sweep")


def _with_connection(connection: str | None, overrides: Sequence[str]) -> Sequence[str]:
    return overrides if connection is None else [*overrides, _override("compute.connection", connection)]


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _listed(given: str | Sequence[str]) -> list[str]:
    """Return one name, or several, as a list. A number, such as a patient's ID, becomes text."""
    if isinstance(given, str | int):
        return [str(given)]
    return [str(item) for item in given]


def _override(key: str, value: object) -> str:
    """Return the override that sets `key` to `value`, with the value quoted as in TOML."""
    text = (
        [item if isinstance(item, list) else str(item) for item in value]
        if isinstance(value, list)
        else str(value)
    )
    # TOML would quote a key that has dots, so the line is written with a stand-in for the key.
    line = tomli_w.dumps({"v": text})
    return key + line.removeprefix("v")


def _summary(folder: RunFolder, leaving: Sequence[str] = ()) -> Summary:
    summary = summarise(folder, leaving)  # which checks the records before anything else reads them
    return summary.model_copy(update={"leftovers": purging.find_stale_files(folder)})


def _with_arguments(
    load: Callable[[RunFolder, Sequence[str]], Settings],
    folder: RunFolder,
    arguments: Mapping[str, object],
    overrides: Sequence[str],
) -> Settings:
    """Load a run's settings with a function's `arguments`, and refuse `overrides` that contradict those.

    Each argument stands under the key of its setting, and is None if it was not given.
    """
    given = {key: value for key, value in arguments.items() if value is not None}
    from_arguments = [_override(key, value) for key, value in given.items()]
    settings = load(folder, [*from_arguments, *overrides])
    for key, value in given.items():
        loaded = settings.flat()[key]
        if loaded != value:
            raise InputError(f"The override {key}={loaded} contradicts '{value}'. Drop the override.")
    return settings
