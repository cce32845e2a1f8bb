"""Writes the report, which is one HTML file that is made from the run folder alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from iff_fcu_app import __version__
from iff_fcu_app.audit import wording
from iff_fcu_app.core import events
from iff_fcu_app.core.errors import InputError, printable
from iff_fcu_app.core.metrics import over_sites
from iff_fcu_app.core.store.audit_record import Audit, Effect
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import read_record, write_bytes
from iff_fcu_app.core.store.request import Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.report import terminal
from iff_fcu_app.report.comparison import Comparison
from iff_fcu_app.report.export import MOST_COLUMNS, TextTable
from iff_fcu_app.report.heatmaps import Heatmaps
from iff_fcu_app.report.next_step import next_step
from iff_fcu_app.report.summarising import references, summarise
from iff_fcu_app.report.summary import Summary
from iff_fcu_app.report.template import TEMPLATE

MOST_BARS = 25  # in one panel of the plot of who is affected


def write_report(run: RunFolder, path: Path) -> None:
    """Write the report on `run` to `path`. It covers the latest request and the stored comparisons."""
    import jinja2

    manifest = run.manifest()
    summary = summarise(run)
    request = run.latest()
    leaving = request.leaving if request else ()
    audit = summary.audit
    # The classes of a patient's images are that patient's diagnosis, and a purge has erased some counts.
    hidden = [
        each.part.name
        for served in run.served()
        for each in served.record.parts
        if each.is_personal or not each.removed.size
    ]
    sites = {
        name: site
        for name, site in run.timeline().trained_on().items()
        if name not in hidden
        and len(site.counts["train"]) == len(manifest.classes)
        and bool(site.cases) == bool(summary.score_name)
    }
    heatmaps = Heatmaps(manifest.classes, sites, leaving)
    min_count = audit.min_count if audit else manifest.settings.audit.min_count
    before_label = "Origin" if len(run.served()) < 2 else "Before"
    task, score_heatmaps = run.task(), []
    if summary.score_name and summary.rows:
        scored = run.timeline().latest_model().result().evaluation
        remaining = {site: scored[site] for site in run.timeline().remaining() if site in scored}
        score_heatmaps = heatmaps.scores(task, remaining, min_count)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(TEMPLATE).render(
        name=printable(run.path.name),
        version=__version__,
        summary=summary,
        task=task,
        score_heatmaps=score_heatmaps,
        record=request.record if request else None,
        audit=audit,
        next_step=next_step(run, request, "RUN") if request else None,  # a report names no path
        before=before_label,
        min_count=min_count,
        # The table of scores pools the sites' images, but a small federation's pools are small too.
        show_scores=_has_enough_images(summary, leaving, min_count),
        comparisons=list(_comparison_sections(run, summary, min_count)),
        most_columns=MOST_COLUMNS,
        count_heatmaps=heatmaps.counts(min_count),
        change_heatmaps=heatmaps.changes(audit.effects) if audit else [],
        heatmaps_truncated=heatmaps.truncated,
        plots=_draw_plots(run, summary, request, before_label, min_count),
        wording=wording,
        terminal=terminal,
    )
    write_bytes(path, page.encode())


def refresh_report(run: RunFolder) -> None:
    """Write the run's own report after a job. If that fails, the job's work stands, and the user is told."""
    try:
        write_report(run, run.report)
    except InputError as error:
        run.report.unlink(missing_ok=True)  # it would describe a model that is no longer current
        events.note(f"Warning: the report could not be written. {error}")


def _has_enough_images(summary: Summary, leaving: Sequence[str], min_count: int) -> bool:
    """Return whether every score rests on at least `min_count` images, whichever of `leaving` is removed."""
    sizes = [site.train for site in summary.sites if site.name in leaving]
    if summary.shown and summary.shown.classes and list(leaving) == summary.shown.sites:
        sizes = [sum(sizes)]  # a class's images are scored together
    for name in leaving or [""]:  # no site is named "", so that stands for no removal
        remaining = [site for site in summary.sites if not site.removed and site.name != name]
        sizes.append(sum(site.test for site in remaining))
        sizes.append(sum(site.train for site in remaining))
    return min(sizes) >= min_count


def _comparison_sections(run: RunFolder, summary: Summary, min_count: int) -> Iterator[dict[str, Any]]:
    """Yield what the template shows of each stored comparison. With too few images, it has no figures."""
    from iff_fcu_app.report import comparison_plots, plots  # matplotlib is slow to import

    for file in sorted(run.tables.glob("*.json")):
        try:
            comparison = read_record(file, Comparison)
        except InputError:  # the user's own file, or a damaged table, must not fail a request
            continue
        table = None
        plot = None
        if (
            _has_enough_images(summary, comparison.sites, min_count)
            and (comparison.forget_images or min_count) >= min_count
        ):
            table = TextTable.of(comparison)
            draw = comparison_plots.ablations if comparison.varied else comparison_plots.trade_offs
            with plots.style():
                plot = draw(comparison)
        yield {"name": comparison.name, "varied": comparison.varied, "table": table, "plot": plot}


def _draw_plots(
    run: RunFolder, summary: Summary, request: Request | None, before_label: str, min_count: int
) -> dict[str, str]:
    """Return the data URL of each plot that the run has the figures for, by its key in the template."""
    from iff_fcu_app.report import plots  # matplotlib is slow to import

    task = run.task()
    training = _round_log(task, run.origin)
    retrains = []
    recovery = []
    if request:
        for checkpoint in references(run, run.timeline(), request):
            retrains.append(_round_log(task, checkpoint, request.leaving))
        recovery = _round_log(task, request.checkpoint, request.leaving)

    drawn = {}
    with plots.style():
        if training or recovery:
            validation_images = sum(site.validation for site in summary.sites if not site.removed)
            drawn["curves"] = plots.curves(
                training, retrains, recovery, summary.score_name if validation_images >= min_count else None
            )
        if request:
            # A model that was trained elsewhere has no rounds here, and no time to show.
            rows = [row for row in summary.rows if row.role != "origin" or summary.training.rounds]
            seconds = {row.role: row.seconds for row in rows}
            drawn["cost"] = plots.cost(seconds, request.method)
        if summary.audit:
            drawn |= _draw_audit_plots(summary.audit, before_label)
    return drawn


def _draw_audit_plots(audit: Audit, before_label: str) -> dict[str, str]:
    """Return the plots of the deciding checks, the describing checks and the effects, where there are any."""
    from iff_fcu_app.report import plots  # matplotlib is slow to import

    # A check that decides in any state of the models is plotted among the deciding ones in every state.
    deciding_names = {check.name for check in audit.checks if check.primary}
    deciding = [check for check in audit.checks if check.name in deciding_names]
    describing = [check for check in audit.checks if check.name not in deciding_names]
    drawn = {}
    if deciding:
        drawn["deciding"] = plots.checks(deciding, before_label)
    if describing:
        drawn["describing"] = plots.checks(describing, before_label)
    if panels := _effect_panels(audit.effects):
        drawn["effects"] = plots.effects(panels)
    return drawn


def _round_log(
    task: Task, checkpoint: CheckpointFolder, leaving: Sequence[str] = ()
) -> list[dict[str, float]]:
    """Return the log of a model's rounds, with the finished model's scores as one more entry.

    A round logs the validation scores of the model that it starts from, so no round has logged the last
    model's. They are taken from the result in `checkpoint`, without the `leaving` sites.
    """
    try:
        log = checkpoint.log()
    except InputError:  # a damaged log costs only its curve
        return []
    if log and checkpoint.finished:
        evaluation = checkpoint.result().evaluation
        final_scores = task.scores(over_sites(evaluation, evaluation.keys() - set(leaving), "validation"))
        entry = {f"validation_{name}_before": value for name, value in final_scores.items()}
        log.append({"round": len(log) + 1, **entry})
    return log


def _effect_panels(effects: Sequence[Effect]) -> dict[str, dict[str, Effect]]:
    """Sort `effects` into a panel of sites and a panel of classes, and return the panels by their titles.

    An empty panel is left out, and a long one keeps only its worst effects.
    """
    by_site = {effect.site: effect for effect in effects if effect.site and not effect.label}
    by_class = {effect.label: effect for effect in effects if effect.label and not effect.site}
    panels = {}
    for title, panel in (("By site", by_site), ("By class, at the remaining sites", by_class)):
        if len(panel) > MOST_BARS:
            worst = sorted(panel.items(), key=lambda item: item[1].after - item[1].before)[:MOST_BARS]
            panels[f"{title}: the {MOST_BARS} worst"] = dict(worst)
        elif panel:
            panels[title] = panel
    return panels
