"""Gathers the trials of `compare` or `sweep` into one `Comparison`, with their means and spreads."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

from pydantic import BaseModel, Field

from iff_fcu_app.core.metrics import over_sites, paper_metrics
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import RULES, WORST_FIRST, Audit, Verdict
from iff_fcu_app.core.store.checkpoint_folder import Result
from iff_fcu_app.core.store.retrains import Retrains
from iff_fcu_app.core.store.trial import Trial, TrialRecord
from iff_fcu_app.core.tasks.lookup import recorded_task
from iff_fcu_app.report.summary import Scores

FIGURES = list(SCORE_NAMES)  # the numeric fields of a row, of which means are taken
PROBES = ("membership", "noise", "twins", "marker")  # the audit's checks that are columns too


class ComparisonRow(Scores, frozen=True):
    """What every row of a comparison holds beside its `Scores`. A figure is None if it was not measured.

    Attributes:
        validation_score: The task's headline score on the remaining sites' validation images.
        validation_accuracy: The accuracy on those images.
        validation_macro_f1: The macro-F1 on those images. Tune on these, and never on the test scores.
        membership: The AUC, in percent, with which confidence tells the removed training images from
            held-out ones.
        noise: The z score of the noise canaries in the removed images. It is near 0 if they are unknown.
        twins: The same for the twin canaries.
        marker: How often the leaving site's marker (its backdoor canary) fires, in percent.
        seconds: The time that it took to make the model, without its audit.
        bytes_sent: The size of the messages that made the model, in both directions.
        compute: The images that models processed for it. One without gradients counts a third.
        metrics: The values of the user's own metrics, by their columns' names.
        varied: The values of the settings that a sweep varied, by their keys.
        status: `done`, `diverged` if the method gave NaN or infinite values, or `skipped` if something that
            the method needs is missing.
        verdict: The audit's verdict. Only a finished candidate has one.
        note: The reason for the status, or a remark such as that the model collapsed. It may be empty.
    """

    validation_score: float | None = None
    validation_accuracy: float | None = None
    validation_macro_f1: float | None = None
    membership: float | None = None
    noise: float | None = None
    twins: float | None = None
    marker: float | None = None
    seconds: float | None = None
    bytes_sent: float | None = None
    compute: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    varied: dict[str, Any] = Field(default_factory=dict)
    status: Literal["done", "diverged", "skipped"] = "done"
    verdict: Verdict | None = None
    note: str = ""

    def figure(self, key: str) -> float | None:
        """Return the figure or the user's metric that has this `key`, or None if it was not measured."""
        value: float | None = getattr(self, key) if key in FIGURES else self.metrics.get(key)
        return value


class TrialRow(ComparisonRow, frozen=True):
    """The figures of one single model: a trial, the model that it started from, or a retrain.

    Attributes:
        site: The leaving site or, if parts leave, their description.
        seed: The trial's seed. It is None for a retrain, which has a seed of its own.
    """

    site: str
    seed: int | None


class MeanRow(ComparisonRow, frozen=True):
    """The mean over sites and seeds of the finished models of one method and one choice of settings.

    Origin and the retrains each have such a row too. `verdict` is the worst of the models' verdicts, and
    `status` is `done` only if every model was finished.

    Attributes:
        runs: The number of finished models that the means are taken over.
        spread: The standard deviation of each figure that at least two models have, by the figure's name.
        verdicts: The number of models with each verdict, worst first.
    """

    runs: int
    spread: dict[str, float]
    verdicts: dict[Verdict, int]


class Comparison(BaseModel, frozen=True):
    """The result of `compare` or `sweep`, which the API returns and `--json` prints.

    The stored copy in the run folder leaves out `run`, `files` and `report`, since a run folder may move.

    Attributes:
        name: What the table's files are named after.
        key: A hash that tells this comparison from others.
        score_name: Outside classification, the name of the task's `score`.
        sites: The leaving sites, or the descriptions of the parts that leave. Each trial removes one of them.
        vary_partition: Whether each seed has a partition of its own.
        central_test: Whether the test scores are on a central test set.
        forget_images: The fewest training images that any trial has removed.
        seeds: The seeds with which the trials were repeated.
        retrains: The number of retrains that each trial was audited against.
        rules: The version of the audit's rules that gave the verdicts.
        rows: The table of means: Origin, the retrains if there are any, and then each method or setting.
        trials: The single models behind those means, in the same order.
        run: The run folder.
        files: The table's files, as CSV, Markdown, LaTeX and JSON.
        report: The path of the HTML report.

    Example:
        comparison = api.compare("runs/demo", sites=["site-2"], methods=["fcu", "puf"])
        for row in comparison.rows:
            print(row.model, row.macro_f1, row.verdict)
    """

    name: str
    key: str = ""
    score_name: str = ""
    sites: list[str]
    vary_partition: bool = False
    central_test: bool = False
    forget_images: int | None = None
    seeds: list[int]
    retrains: int
    rules: int = 1
    rows: list[MeanRow]
    trials: list[TrialRow]
    run: Path | None = None
    files: list[Path] = []
    report: Path | None = None

    @property
    def varied(self) -> list[str]:
        """The keys of the settings that a sweep varied, in the order in which they first appear."""
        return list(dict.fromkeys(key for row in self.rows for key in row.varied))

    @property
    def metrics(self) -> list[str]:
        """The columns of the user's own metrics."""
        return list(dict.fromkeys(key for row in self.rows for key in row.metrics))


def tabulate(trials: Sequence[Trial], name: str, key: str) -> Comparison:
    """Read the trials' stored results, and return their comparison.

    Args:
        trials: The trials. Each must have been audited, have diverged or have been skipped.
        name: The comparison's name.
        key: What tells it from other comparisons.
    """
    origins: dict[object, list[TrialRow]] = {}  # by scenario and seed
    retrains: dict[object, list[TrialRow]] = {}  # by scenario
    candidates: dict[int, list[TrialRow]] = defaultdict(list)  # by the id of their variant
    forget_images = []
    for trial in trials:
        record = None if trial.skipped else trial.record()
        if not (record and record.audit):
            candidates[id(trial.variant)].append(_unfinished_row(trial, record))
            continue
        audited = _AuditedTrial(trial, record, record.audit)
        candidates[id(trial.variant)].append(audited.candidate)
        forget_images.append(audited.forget_images)
        if not trial.variant.own_training:
            _keep_fullest(origins, (trial.scenario, trial.settings.seed), [audited.origin])
        _keep_fullest(retrains, trial.scenario, audited.retrains)

    groups = [list(chain(*origins.values())), list(chain(*retrains.values())), *candidates.values()]
    settings = trials[0].settings
    return Comparison(
        name=name,
        key=key,
        score_name=recorded_task(settings.data.task, ()).score_name,
        sites=list(dict.fromkeys(trial.removal.name for trial in trials)),
        vary_partition=settings.compare.vary_partition,
        central_test=settings.sites.central_test,
        forget_images=min(forget_images, default=None),
        seeds=list(dict.fromkeys(trial.settings.seed for trial in trials)),
        retrains=settings.audit.retrains,
        rules=RULES,
        rows=[_mean_row(group) for group in groups if group],
        trials=list(chain(*groups)),
    )


def _keep_fullest(kept: dict[object, list[TrialRow]], key: object, rows: list[TrialRow]) -> None:
    """Keep `rows` under `key`, unless the rows that are kept there have as many probes.

    Trials share their Origin and their retrains, but a collapsed model can leave too few images to measure
    any model's marker on.
    """

    def probes(rows: list[TrialRow]) -> int:
        return sum(row.figure(name) is not None for row in rows for name in PROBES)

    if key not in kept or probes(rows) > probes(kept[key]):
        kept[key] = rows


def _unfinished_row(trial: Trial, record: TrialRecord | None) -> TrialRow:
    """Return the row of a `trial` that was skipped or has diverged. It has a note, but no figures."""
    return TrialRow(
        model=trial.method,
        role="candidate",
        site=trial.removal.name,
        seed=trial.settings.seed,
        varied=trial.variant.varied,
        status="skipped" if trial.skipped else "diverged",
        note=str(record.diverged if record else trial.skipped),
    )


class _AuditedTrial:
    """The rows of the models in one trial's audit.

    Args:
        trial: The trial.
        record: Its record.
        audit: The audit in that record.

    Attributes:
        origin: The row of the model that the trial started from.
        candidate: The row of the model that it made.
        retrains: The rows of the retrains that it was audited against.
        forget_images: The number of training images that it removed.
    """

    def __init__(self, trial: Trial, record: TrialRecord, audit: Audit) -> None:
        self._trial, self._record = trial, record
        self._task = trial.reference.task()
        collapse = record.collapse
        references = Retrains(trial.retrains_folder, record.remaining, audit.further).finished()
        retrain_results = [checkpoint.result() for checkpoint in references[: audit.retrains]]
        self._baseline_error = self._mean_forget_error(retrain_results)

        rescored = trial.rescored.result().model_dump(include={"evaluation", "central"})
        before = trial.before.result().model_copy(update=rescored)
        self.forget_images = self._task.images(
            over_sites(before.evaluation, record.settings.leaving, "train")
        )
        probes = {name: _probe_values(audit, name) for name in PROBES}
        rows = []
        for position, result in enumerate([before, trial.checkpoint.result(), *retrain_results]):
            measured = {name: values[position] for name, values in probes.items() if position < len(values)}
            rows.append(self._row(result, measured, record.metrics[position] if record.metrics else {}))
        self.origin = rows[0]

        notes = []
        if collapse:
            notes.append(f"Collapsed. {collapse}")
        if trial.variant.own_training:
            notes.append(
                f"From an Origin of its own, with {self._task.score_name or 'macro-F1'} "
                f"{self.origin.score or 0:.1f}."
            )
        as_candidate = {
            "model": trial.method,
            "role": "candidate",
            "varied": trial.variant.varied,
            "basis": audit.basis,
            "verdict": audit.verdict,
            "note": " ".join(notes),
        }
        self.candidate = rows[1].model_copy(update=as_candidate)
        as_reference = {"model": "retrain", "role": "reference", "seed": None, "basis": record.retrains_basis}
        self.retrains = [row.model_copy(update=as_reference) for row in rows[2:]]

    def _scores(self, result: Result) -> dict[str, float]:
        """Return the scores of `result` at the trial's sites, whichever other sites have scored it."""
        leaving, remaining = self._record.settings.leaving, self._record.remaining
        sites = result.evaluation.keys() & {*leaving, *remaining}
        query = self._trial.removal.query
        classes = (
            [self._trial.reference.spec().classes.index(name) for name in query.classes] if query else []
        )
        figures = paper_metrics(self._task, result.evaluation, sites, leaving, result.central, classes)
        validation = self._task.scores(over_sites(result.evaluation, sites & remaining.keys(), "validation"))
        return figures | {f"validation_{name}": value for name, value in validation.items()}

    def _mean_forget_error(self, results: Sequence[Result]) -> float | None:
        """Return the mean Error^f of those `results` that have one, or None if none has."""
        all_scores = [self._scores(result) for result in results]
        errors = [scores["error_forget"] for scores in all_scores if "error_forget" in scores]
        return fmean(errors) if errors else None

    def _row(self, result: Result, probes: dict[str, float], metrics: dict[str, float]) -> TrialRow:
        """Return one model's row, labelled as Origin's. The caller relabels the other models' rows."""
        scores = self._scores(result)
        if self._baseline_error is not None and "error_forget" in scores:
            scores["deviation"] = scores["error_forget"] - self._baseline_error
        return TrialRow.model_validate(
            {
                "model": "origin",
                "role": "origin",
                "site": self._trial.removal.name,
                "seed": self._trial.settings.seed,
                **scores,
                "seconds": result.seconds,
                "bytes_sent": result.bytes_sent,
                "compute": result.compute or None,  # a frozen backbone's is not counted
                "metrics": metrics,
                **probes,
            }
        )


def _probe_values(audit: Audit, name: str) -> list[float]:
    """Return the check `name` for the model from before, for the candidate, and for any retrains.

    If several sites or parts left, z scores are combined as Stouffer's, and other values by their images.
    """
    checks = [check for check in audit.checks if check.name == name and check.state == "served"]
    by_model = zip(*([check.before, check.candidate, *check.retrains] for check in checks), strict=False)
    if SCORE_NAMES[name].in_percent:
        return [fmean(values, [check.images for check in checks]) for values in by_model]
    return [sum(values) / math.sqrt(len(values)) for values in by_model]


def _mean_row(rows: Sequence[TrialRow]) -> MeanRow:
    """Return the mean of the finished ones among `rows`, which differ only in their site and seed."""
    finished = [row for row in rows if row.status == "done"]
    means = {}
    spread = {}
    metrics = dict.fromkeys(name for row in finished for name in row.metrics)
    for name in (*FIGURES, *metrics):
        values = [value for row in finished if (value := row.figure(name)) is not None]
        if values:
            means[name] = fmean(values)
        if len(values) > 1:
            spread[name] = stdev(values)

    counts = Counter(row.verdict for row in finished)
    verdicts = {verdict: counts[verdict] for verdict in WORST_FIRST if verdict in counts}
    bases = {row.basis for row in finished}
    worst_verdict = next(iter(verdicts), None)

    # One row gives the status and the note for all. Unfinished rows come first, and then the longest note.
    notable = min(rows, key=lambda row: (row.status == "done", -len(row.note)))
    note = notable.note
    if len(rows) > 1 and note and any(row.note != note for row in rows):
        note = f"Without {notable.site}, seed {notable.seed}: {note}"
    if 0 < len(finished) < len(rows):
        note += f" The figures are of the {len(finished)} of {len(rows)} runs that finished."

    return MeanRow.model_validate(
        {
            **notable.model_dump(include={"model", "role", "varied", "status"}),
            "metrics": {name: means.pop(name) for name in metrics},
            **means,
            "basis": "approximate" if "approximate" in bases else next(iter(bases), None),
            "verdict": worst_verdict,
            "note": note,
            "runs": len(finished),
            "spread": spread,
            "verdicts": verdicts,
        }
    )
