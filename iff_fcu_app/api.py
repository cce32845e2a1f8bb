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
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import tomli_w

from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.config_io import load_settings, locate_class, typed_path
from iff_fcu_app.core.errors import IffFcuError, InputError, JobError, printable
from iff_fcu_app.core.store.audit_record import Audit, Check
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.jobs import prediction, purging, verifying
from iff_fcu_app.jobs.comparison_files import write_comparison_files
from iff_fcu_app.jobs.inspection import inspect_data
from iff_fcu_app.jobs.listing import AssignedImage, list_partition
from iff_fcu_app.jobs.planning import run_settings
from iff_fcu_app.jobs.planning.forget_set import covering_request
from iff_fcu_app.jobs.planning.plan import DEFAULT_PRESET, JobName, resolve_settings, run_folder
from iff_fcu_app.jobs.prediction import Prediction
from iff_fcu_app.jobs.verifying import Verification
from iff_fcu_app.report.comparison import Comparison
from iff_fcu_app.report.inspection import Inspection
from iff_fcu_app.report.page import write_report
from iff_fcu_app.report.progress import display
from iff_fcu_app.report.summary import Row, Summary, summarise
from iff_fcu_app.runtime.launcher import launch

__all__ = [
    "AssignedImage",
    "Audit",
    "Check",
    "Comparison",
    "IffFcuError",
    "InputError",
    "Inspection",
    "JobError",
    "Prediction",
    "Row",
    "Summary",
    "Verification",
    "audit",
    "compare",
    "inspect",
    "kit",
    "partition",
    "predict",
    "purge",
    "report",
    "run",
    "server",
    "site",
    "status",
    "sweep",
    "train",
    "train_more",
    "unlearn",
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
    conf: str | Path = DEFAULT_PRESET, *, overrides: Sequence[str] = (), progress: bool = True
) -> Inspection:
    """Decode the data into the cache and describe it, without training.

    Args:
        conf: A preset's name, or the path of a TOML file of settings.
        overrides: Changes to the settings, each as for `--set`, such as "data.path=images".
        progress: Whether to show progress on stderr.

    Returns:
        Each site's classes, and any copies and unreadable images. Unreadable images raise no error here.
        If a job would refuse the decoded data, the field `refusal` says why.

    Raises:
        InputError: The settings are not valid, or the data cannot be listed or assigned to sites.
    """
    with display(progress) as screen:
        return inspect_data(load_settings(conf, overrides), screen.show)


def train(
    conf: str | Path = DEFAULT_PRESET,
    *,
    out: str | Path,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train a model on all sites, by FedAvg unless `train.strategy` names another Strategy.

    Args:
        conf: A preset's name, or the path of a TOML file of settings.
        out: The run folder. An interrupted training in it resumes, and a finished one is left alone.
        connection: The Flower connection of a deployment, whose real sites then do the job. The run
            remembers it. By default, the sites are simulated.
        overrides: Changes to the settings, each as for `--set`, such as "train.rounds=3".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run, with the model's scores.

    Raises:
        InputError: The settings or the data are not valid, or `out` holds something else.
        JobError: The training failed.

    Example:
        summary = api.train("digits", out="runs/mine", overrides=["train.rounds=5"])
        print(summary.rows[0].macro_f1)
    """
    settings = load_settings(conf, _with_connection(connection, overrides))
    return _summary(launch("train", settings, run_folder(out), progress))


def unlearn(
    run: str | Path,
    *,
    site: str | Sequence[str] = (),
    patients: str | Sequence[str] | None = None,
    images: str | Path | None = None,
    classes: str | Sequence[str] | None = None,
    method: str | None = None,
    reference: str | None = None,
    insist: bool = False,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Remove the influence of sites, of a part of one site, or of whole classes from the run's current model.

    The unlearned model becomes the current one. It is then audited, with only the retrains that exist
    already. With `patients`, `images` or `classes`, only those images leave, and their one site stays.
    With `classes` and no `site`, those classes leave every site.

    Args:
        run: The run folder.
        site: The name of the leaving site, or the names of several sites that leave together.
        patients: The IDs of the patients whose images leave the site.
        images: A text file that lists the images that leave the site, with one path on each line.
        classes: The classes whose images leave the site or, if no site is named, every site.
        method: A method's name, or your own method as "FILE.py:CLASS". By default it is the run's method
            or, for a repeated request, the method of the earlier attempt.
        reference: Your own reference for the request, which goes into its record.
        insist: Whether to accept the unlearned model even if its validation score has collapsed.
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
    if not sites and (classes, patients, images) == (None, None, None):
        raise InputError("Name what leaves: a site with --site, or a class at every site with --class.")
    if method:
        method = locate_class(method, Path.cwd())
    named = {
        "unlearn.site": sites if len(sites) > 1 else "".join(sites),
        "unlearn.patients": None if patients is None else _listed(patients),
        "unlearn.classes": None if classes is None else _listed(classes),
        "unlearn.method": method,
        "unlearn.reference": reference,
        "unlearn.insist": insist or None,
        "compute.connection": connection,
    }
    settings = _with_arguments(run_settings.request_settings, folder, named, _with_images(images, overrides))
    launch("unlearn", settings, folder, progress)
    return _summary(folder, covering_request(settings, folder))


def train_more(
    run: str | Path,
    *,
    to_round: int,
    connection: str | None = None,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> Summary:
    """Train the run's current model further, without the sites and images that have been removed.

    Args:
        run: The run folder.
        to_round: The total number of rounds to reach, including those so far. Recovery does not count.
        connection: The Flower connection of a deployment. By default it is the run's, if it has one.
        overrides: Changes to the run's settings, each as for `--set`, such as "compute.quorum=3".
        progress: Whether to show progress on stderr.

    Returns:
        The state of the run.

    Raises:
        InputError: The model is past `to_round`, the training or a request has not finished, or the data has
            changed.
        JobError: The training failed.
    """
    folder = run_folder(run)
    named = {"train-more.to-round": to_round, "compute.connection": connection}
    settings = _with_arguments(run_settings.stored_settings, folder, named, overrides)
    return _summary(launch("train-more", settings, folder, progress))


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
    path = folder.report if out is None else typed_path(out).absolute()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{path} is not the name of an HTML file. Give one that ends in .html.")
    write_report(folder, path)
    return path


def purge(run: str | Path, *, overrides: Sequence[str] = ()) -> Summary:
    """Delete the earlier models and the cached images that still hold something that has been removed.

    Unlike the command, this does not ask for confirmation. `status` lists the files as `leftovers`. The
    records, the current model and any imported checkpoint stay. No served request can be redone afterwards.

    Args:
        run: The run folder.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Returns:
        The state of the run after the purge.

    Raises:
        InputError: Nothing has been removed, a job is working in the run folder, or the current model is not
            the one on record.
    """
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    run_settings.latest_request(folder)
    with folder.locked():
        purging.purge(folder)
        write_report(folder, folder.report)
    return _summary(folder)


def predict(
    run: str | Path,
    paths: str | Path | Iterable[str | Path],
    *,
    overrides: Sequence[str] = (),
    progress: bool = True,
) -> list[Prediction]:
    """Classify image files, and the images in folders, with the run's current model.

    Args:
        run: The run folder.
        paths: One or several image files or folders. A folder is searched at any depth.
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
        files = prediction.find_images([paths] if isinstance(paths, str | Path) else paths, screen.show)
        return prediction.classify(folder, settings, files, screen.show)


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


def verify(run: str | Path, *, overrides: Sequence[str] = ()) -> Verification:
    """Solve the head of a run with a frozen backbone again, and compare it with the current model.

    This reads only the run folder, and changes nothing.

    Args:
        run: The run folder.
        overrides: Changes to the run's settings, each as for `--set`. They are checked, and have no effect.

    Returns:
        The result. A failed check raises no error, but makes the result false and gives it a `failure`.

    Raises:
        InputError: `run` is no finished run with a frozen backbone, or a job is working in it.

    Example:
        result = api.verify("runs/exact")
        assert result.verified, result.failure
    """
    folder = run_folder(run)
    run_settings.stored_settings(folder, overrides)
    return verifying.verify(folder)


def kit(
    out: str | Path,
    *,
    host: str,
    sites: Sequence[str],
    keys: Mapping[str, str | Path] | None = None,
    port: int = 8443,
    control_port: int = 8000,
    connection: str = "consortium",
) -> dict[str, Path]:
    """Write a starter kit for real machines, with a folder for the server and one for each site.

    Args:
        out: A new or empty folder for the kit.
        host: The name or address by which the sites reach the server.
        sites: The names of two sites or more.
        keys: The file of a site's own public key, by the site's name. The other sites get new keys.
        port: The port that the sites connect to.
        control_port: The SuperLink's port, on loopback.
        connection: The name that jobs will give as their `connection`.

    Returns:
        Each site's folder, by the site's name. Give each site its own folder, and no other.

    Raises:
        InputError: `out` is in use, or another argument is not valid.

    Example:
        folders = api.kit("kit", host="fl.example.org", sites=["Graz", "Vienna"])
    """
    from iff_fcu_app.runtime.deployment.kit import write_kit

    folder = typed_path(out).absolute()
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
    text = [str(item) for item in value] if isinstance(value, list) else str(value)
    # TOML would quote a key that has dots, so the line is written with a stand-in for the key.
    line = tomli_w.dumps({"v": text})
    return key + line.removeprefix("v")


def _summary(folder: RunFolder, leaving: Sequence[str] = ()) -> Summary:
    return summarise(folder, leaving, purging.find_stale_files(folder))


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
