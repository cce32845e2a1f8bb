"""Turns tallies into an evaluation of the current model, beside the model from before the latest request."""

from collections.abc import Mapping
from pathlib import Path

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import abridged
from iff_fcu_app.core.sites import in_natural_order
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.subgroups import NOT_GIVEN, divisions
from iff_fcu_app.core.tallies import EVERYONE, Sums, Tally
from iff_fcu_app.report.evaluation import (
    Evaluation,
    GroupFigures,
    ModelFigures,
    group_figures,
    reliability,
    roc_curves,
)
from iff_fcu_app.report.evaluation_page import write_evaluation

CURRENT, BEFORE = "model", "before"
# A site's tallies, by the model, and then by the column and the name of a subgroup.
Tallies = Mapping[str, Mapping[tuple[str, str], Sums]]


def models_to_score(run: RunFolder) -> dict[str, CheckpointFolder]:
    """Return the current model of `run` and, unless it is purged, the one from before the latest request."""
    models = {CURRENT: run.timeline().latest_model()}
    if (latest := run.latest()) and (before := run.timeline(latest.leaving).latest_model()).has_model:
        models[BEFORE] = before
    return models


class Pool:
    """Adds up the sites' tallies, and keeps only the figures of each single site.

    Args:
        run: The run folder.
        settings: The job's settings.
    """

    def __init__(self, run: RunFolder, settings: Settings) -> None:
        self._run, self._settings, self._task = run, settings, run.task()
        self._models = models_to_score(run)
        self._tallies: dict[str, dict[tuple[str, str], Sums]] = {model: {} for model in self._models}
        self._sites: dict[str, dict[str, GroupFigures]] = {model: {} for model in self._models}

    def add(self, site: str, tallies: Tallies) -> None:
        """Add the `tallies` of a `site`. One without a name gets no figures of its own."""
        for model, pooled in self._tallies.items():
            for key, tally in tallies[model].items():
                pooled[key] = pooled[key] + tally if key in pooled else tally
            if site:
                self._sites[model][site] = self._figures(tallies, model, EVERYONE)

    def write(self, page: Path, table: Path | None, warnings: list[str]) -> Evaluation:
        """Write the evaluation's `page` and return it. `table` and `warnings` are as in `Evaluation`."""
        latest = self._run.latest()
        before = self._of_model(BEFORE) if BEFORE in self._models else None
        if latest and not before:
            events.note(f"The model from before request {latest.number} is purged, so it is not compared.")
        current = self._of_model(CURRENT)
        if absent := [name for name, figures in current.classes.items() if not figures.images]:
            warnings = [*warnings, f"No image has the class {abridged(absent)}, so the means leave it out."]
        request = latest.number if latest and before else None
        result = Evaluation(
            **dict(current),
            table=table,
            before=before,
            request=request,
            warnings=warnings,
            page=page,
            titles=dict(self._task.titles) if self._task.score_name else {},
        )
        write_evaluation(result, page, self._run.path.name, self._settings.audit.min_count)
        return result

    def _figures(self, tallies: Tallies, model: str, key: tuple[str, str]) -> GroupFigures:
        before = tallies[BEFORE][key] if model == CURRENT and BEFORE in tallies else None
        return group_figures(self._task, tallies[model][key], before)

    def _of_model(self, model: str) -> ModelFigures:
        tallies = self._tallies[model]
        subgroups = {}
        for division in divisions(self._settings):
            names = {name for column, name in tallies if column == division.column}
            in_order = [*(division.bands or in_natural_order(names - {NOT_GIVEN})), NOT_GIVEN]
            subgroups[division.column] = {
                name: self._figures(self._tallies, model, (division.column, name))
                for name in in_order
                if name in names
            }
        everyone = tallies[EVERYONE]
        return ModelFigures(
            **dict(self._figures(self._tallies, model, EVERYONE)),
            model=self._models[model].digest(),
            sites=self._sites[model],
            subgroups=subgroups,
            roc=roc_curves(self._task, everyone),
            reliability=reliability(everyone) if isinstance(everyone, Tally) else [],
        )
