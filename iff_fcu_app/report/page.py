"""The report: one HTML file, from the run folder alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from iff_fcu_app import __version__
from iff_fcu_app.audit import wording
from iff_fcu_app.core.errors import InputError, printable
from iff_fcu_app.core.metrics import over_sites, scores
from iff_fcu_app.core.store.audit_record import Effect
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.files import read_record, write_bytes
from iff_fcu_app.core.store.request import Request
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.report import terminal
from iff_fcu_app.report.comparison import Comparison
from iff_fcu_app.report.export import Sheet
from iff_fcu_app.report.heatmaps import Heatmaps
from iff_fcu_app.report.summary import Summary, references, summarise
from iff_fcu_app.report.template import TEMPLATE

MOST_BARS = 25


def write_report(run: RunFolder, path: Path) -> None:
    import jinja2

    manifest, summary, request = run.manifest(), summarise(run), run.latest()
    leaving = request.leaving if request else ()
    audit, heatmaps = summary.audit, Heatmaps(manifest.classes, run.timeline().trained_on(), leaving)
    min_count = audit.min_count if audit else manifest.settings.audit.min_count
    before = "Origin" if len(run.served()) < 2 else "Before"
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(TEMPLATE).render(
        name=printable(run.path.name),
        version=__version__,
        summary=summary,
        record=request.record if request else None,
        audit=audit,
        before=before,
        min_count=min_count,
        # The closing table is pooled, but a small federation's pools are small too.
        scores=_large_enough(summary, leaving, min_count),
        comparisons=list(_comparisons(run, summary, min_count)),
        counts=heatmaps.counts(min_count),
        changes=heatmaps.changes(audit.effects) if audit else [],
        cut=heatmaps.cut,
        plots=_plots(run, summary, request, before, min_count),
        wording=wording,
        terminal=terminal,
    )
    write_bytes(path, page.encode())


def _large_enough(summary: Summary, leaving: Sequence[str], min_count: int) -> bool:
    sizes = [site.train for site in summary.sites if site.name in leaving]
    for name in leaving or [""]:
        present = [site for site in summary.sites if not site.removed and site.name != name]
        sizes += [sum(site.test for site in present), sum(site.train for site in present)]
    return min(sizes) >= min_count


def _comparisons(run: RunFolder, summary: Summary, min_count: int) -> Iterator[dict[str, Any]]:
    from iff_fcu_app.report import comparison_plots, plots

    for file in sorted(run.tables.glob("*.json")):
        try:
            comparison = read_record(file, Comparison)
        except InputError:  # the user's own file, or a damaged table, must not fail a request
            continue
        shown = _large_enough(summary, comparison.sites, min_count)
        draw = comparison_plots.ablations if comparison.varied else comparison_plots.trade_offs
        with plots.style():
            plot = draw(comparison) if shown else None
        yield {
            "name": comparison.name,
            "varied": comparison.varied,
            "sheet": shown and Sheet.of(comparison),
            "plot": plot,
        }


def _plots(
    run: RunFolder, summary: Summary, request: Request | None, before: str, min_count: int
) -> dict[str, str]:
    from iff_fcu_app.report import plots  # matplotlib is slow to import

    drawn, audit = {}, summary.audit
    retrains = (
        [_history(checkpoint, request.leaving) for checkpoint in references(run, run.timeline(), request)]
        if request
        else []
    )
    training, recovery = (
        _history(run.origin),
        _history(request.checkpoint, request.leaving) if request else [],
    )
    with plots.style():
        if training or recovery:
            validation = sum(site.validation for site in summary.sites if not site.removed)
            drawn["curves"] = plots.curves(training, retrains, recovery, validation >= min_count)
        if request:
            names = {
                "origin": "First training",
                "reference": "Retraining",
                "candidate": f"Removal by {request.method}",
            }
            seconds = {
                names[row.role]: row.seconds for row in summary.rows if row.role != "origin" or training
            }
            drawn["cost"] = plots.cost(seconds, names["origin"])
        if audit:
            deciding = {check.name for check in audit.checks if check.primary}
            for key, wanted in (("deciding", True), ("describing", False)):
                if shown := [check for check in audit.checks if (check.name in deciding) == wanted]:
                    drawn[key] = plots.checks(shown, before)
            if panels := _effect_panels(audit.effects):
                drawn["effects"] = plots.effects(panels)
    return drawn


def _history(checkpoint: CheckpointFolder, leaving: Sequence[str] = ()) -> list[dict[str, float]]:
    """With the finished model's validation score, as one more round would have logged it."""
    if (history := checkpoint.log()) and checkpoint.finished:
        evaluation = checkpoint.result().evaluation
        last = scores(over_sites(evaluation, evaluation.keys() - set(leaving), "validation"))
        history.append({"round": len(history) + 1} | {f"validation_{k}_before": v for k, v in last.items()})
    return history


def _effect_panels(effects: Sequence[Effect]) -> dict[str, Any]:
    panels = {
        "By site": {each.site: each for each in effects if each.site and not each.label},
        "By class, at the remaining sites": {
            each.label: each for each in effects if each.label and not each.site
        },
    }
    shown = {}
    for title, panel in panels.items():
        if len(panel) > MOST_BARS:
            worst = sorted(panel.items(), key=lambda item: item[1].after - item[1].before)[:MOST_BARS]
            shown[f"{title}: the {MOST_BARS} worst"] = dict(worst)
        elif panel:
            shown[title] = panel
    return shown
