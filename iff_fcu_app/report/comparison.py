"""Gathers the trials of `compare` or `sweep` into one `Comparison`, with their means and spreads."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

from pydantic import BaseModel, Field

from iff_fcu_app.audit import basis
from iff_fcu_app.core.metrics import paper_metrics
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import RULES, WORST_FIRST, Audit, Check, Verdict
from iff_fcu_app.core.store.checkpoint_folder import Result
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Trial, TrialRecord
from iff_fcu_app.report.summary import Scores

FIGURES = list(SCORE_NAMES)  # the numeric fields of a row, of which means are taken
MAX_NAME_LENGTH = 150  # a comparison's name becomes the name of its files


class ComparisonRow(Scores, frozen=True):
    """What every row of a comparison holds beside its `Scores`. A figure is None if it was not measured.

    Attributes:
        marker: How often the leaving site's marker (its backdoor canary) fires, in percent.
        seconds: The time that it took to make the model, without its audit.
        bytes_sent: The size of the messages that made the model, in both directions.
        varied: The values of the settings that a sweep varied, by their keys.
        status: `done`, `diverged` if the method gave NaN or infinite values, or `skipped` if something that
            the method needs is missing.
        verdict: The audit's verdict. Only a finished candidate has one.
        note: The reason for the status, or a remark such as that the model collapsed. It may be empty.
    """

    marker: float | None = None
    seconds: float | None = None
    bytes_sent: float | None = None
    varied: dict[str, Any] = Field(default_factory=dict)
    status: Literal["done", "diverged", "skipped"] = "done"
    verdict: Verdict | None = None
    note: str = ""


class TrialRow(ComparisonRow, frozen=True):
    """The figures of one single model: a trial, the model that it started from, or a retrain.

    Attributes:
        site: The leaving site.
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
        name: `compare`, or `sweep` followed by the varied keys. The table's files are named after it.
        sites: The leaving sites. Each trial removes one of them.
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
    sites: list[str]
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


def tabulate(run: RunFolder, trials: Sequence[Trial], sweep: bool) -> Comparison:
    """Read the trials' stored results, and return their comparison.

    Args:
        run: The run folder, which holds the retrains.
        trials: The trials. Each must have been audited, have diverged or have been skipped.
        sweep: Whether they belong to `sweep` and not to `compare`. This decides only the name.
    """
    origins: dict[tuple[str, int], TrialRow] = {}  # by site and seed
    retrains: dict[str, list[TrialRow]] = {}  # by site
    candidates: dict[int, list[TrialRow]] = defaultdict(list)  # by the id of their variant
    for trial in trials:
        record = None if trial.skipped else trial.record()
        if not (record and record.audit):
            candidates[id(trial.variant)].append(_unfinished_row(trial, record))
            continue
        audited = _AuditedTrial(run, trial, record.audit, record.collapse)
        candidates[id(trial.variant)].append(audited.candidate)
        # Trials share their Origin and their retrains. A trial that has measured the marker is preferred,
        # because a collapsed model can leave too few images to measure any model's marker on.
        site_and_seed = (trial.site, trial.settings.seed)
        if not trial.variant.own_training and (audited.marker or site_and_seed not in origins):
            origins[site_and_seed] = audited.origin
        if audited.marker or trial.site not in retrains:
            retrains[trial.site] = audited.retrains

    groups = [list(origins.values()), list(chain(*retrains.values())), *candidates.values()]
    return Comparison(
        name=_sweep_name(trials) if sweep else "compare",
        sites=list(dict.fromkeys(trial.site for trial in trials)),
        seeds=list(dict.fromkeys(trial.settings.seed for trial in trials)),
        retrains=trials[0].settings.audit.retrains,
        rules=RULES,
        rows=[_mean_row(group) for group in groups if group],
        trials=list(chain(*groups)),
    )


def _sweep_name(trials: Sequence[Trial]) -> str:
    """Return "sweep" followed by the keys that the `trials` vary, each without its section."""
    keys = [key for trial in trials for key in trial.variant.varied]
    short_keys = dict.fromkeys(key.partition(".")[2] for key in keys)
    return "-".join(["sweep", *short_keys])[:MAX_NAME_LENGTH]


def _unfinished_row(trial: Trial, record: TrialRecord | None) -> TrialRow:
    """Return the row of a `trial` that was skipped or has diverged. It has a note, but no figures."""
    return TrialRow(
        model=trial.method,
        role="candidate",
        site=trial.site,
        seed=trial.settings.seed,
        varied=trial.variant.varied,
        status="skipped" if trial.skipped else "diverged",
        note=str(record.diverged if record else trial.skipped),
    )


class _AuditedTrial:
    """The rows of the models in one trial's audit.

    Args:
        run: The run folder, which holds the retrains.
        trial: The trial.
        audit: Its audit.
        collapse: A description of its model's collapse, if it collapsed.

    Attributes:
        origin: The row of the model that the trial started from.
        candidate: The row of the model that it made.
        retrains: The rows of the retrains that it was audited against.
        marker: The marker's check on the model as served, if that was made.
    """

    def __init__(self, run: RunFolder, trial: Trial, audit: Audit, collapse: str | None) -> None:
        self._trial = trial
        self.marker = _marker_check(audit)
        references = run.retrains(trial.remaining, audit.further).finished()[: audit.retrains]
        retrain_results = [checkpoint.result() for checkpoint in references]
        self._baseline_error = self._mean_forget_error(retrain_results)

        results = [trial.before.result(), trial.checkpoint.result(), *retrain_results]
        rates = [self.marker.before, self.marker.candidate, *self.marker.retrains] if self.marker else []
        rows = [self._row(result, rate) for result, rate in zip_longest(results, rates)]
        self.origin = rows[0]

        notes = []
        if collapse:
            notes.append(f"Collapsed. {collapse}")
        if trial.variant.own_training:
            notes.append(f"From an Origin of its own, with macro-F1 {self.origin.macro_f1:.1f}.")
        as_candidate = {
            "model": trial.method,
            "role": "candidate",
            "varied": trial.variant.varied,
            "basis": audit.basis,
            "verdict": audit.verdict,
            "note": " ".join(notes),
        }
        self.candidate = rows[1].model_copy(update=as_candidate)
        proof = basis.of_retrains(*basis.doubts_of_trial(trial.site, run.timeline()))
        as_reference = {"model": "retrain", "role": "reference", "seed": None, "basis": proof.basis}
        self.retrains = [row.model_copy(update=as_reference) for row in rows[2:]]

    def _scores(self, result: Result) -> dict[str, float]:
        """Return the scores of `result` at the trial's sites, whichever other sites have scored it."""
        sites = result.evaluation.keys() & {self._trial.site, *self._trial.remaining}
        return paper_metrics(result.evaluation, sites, [self._trial.site])

    def _mean_forget_error(self, results: Sequence[Result]) -> float | None:
        """Return the mean Error^f of those `results` that have one, or None if none has."""
        all_scores = [self._scores(result) for result in results]
        errors = [scores["error_forget"] for scores in all_scores if "error_forget" in scores]
        return fmean(errors) if errors else None

    def _row(self, result: Result, marker_rate: float | None) -> TrialRow:
        """Return one model's row, labelled as Origin's. The caller relabels the other models' rows."""
        scores = self._scores(result)
        if self._baseline_error is not None and "error_forget" in scores:
            scores["deviation"] = scores["error_forget"] - self._baseline_error
        return TrialRow.model_validate(
            {
                "model": "origin",
                "role": "origin",
                "site": self._trial.site,
                "seed": self._trial.settings.seed,
                **scores,
                "seconds": result.seconds,
                "bytes_sent": result.bytes_sent,
                "marker": marker_rate,
            }
        )


def _marker_check(audit: Audit) -> Check | None:
    """Return the marker's check on the model as served, if the `audit` made one."""
    for check in audit.checks:
        if check.name == "marker" and check.state == "served":
            return check
    return None


def _mean_row(rows: Sequence[TrialRow]) -> MeanRow:
    """Return the mean of the finished ones among `rows`, which differ only in their site and seed."""
    finished = [row for row in rows if row.status == "done"]
    means = {}
    spread = {}
    for name in FIGURES:
        values = [getattr(row, name) for row in finished if getattr(row, name) is not None]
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
            **means,
            "basis": "approximate" if "approximate" in bases else next(iter(bases), None),
            "verdict": worst_verdict,
            "note": note,
            "runs": len(finished),
            "spread": spread,
            "verdicts": verdicts,
        }
    )
