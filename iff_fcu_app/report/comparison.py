"""A comparison's trials as one value, with means and spreads. Its JSON is what `--json` prints."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, starmap, zip_longest
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

from pydantic import BaseModel, Field

from iff_fcu_app.core.metrics import paper_metrics
from iff_fcu_app.core.score_names import SCORE_NAMES
from iff_fcu_app.core.store.audit_record import WORST_FIRST, Audit, Verdict
from iff_fcu_app.core.store.checkpoint_folder import Result
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.core.store.trial import Trial, TrialRecord
from iff_fcu_app.report.summary import Scores


class Compared(Scores, frozen=True):
    marker: float | None = None  # how often the leaving site's marker fires
    seconds: float | None = None
    bytes_sent: float | None = None
    varied: dict[str, Any] = Field(default_factory=dict)  # a sweep's settings
    status: Literal["done", "diverged", "skipped"] = "done"
    verdict: Verdict | None = None
    note: str = ""


class TrialRow(Compared, frozen=True):
    """One model."""

    site: str
    seed: int | None  # None for a retrain, which has a seed of its own


class MeanRow(Compared, frozen=True):
    """The mean of a method's finished models, with the worst of their verdicts."""

    runs: int
    spread: dict[str, float]  # standard deviations, from two runs up
    verdicts: dict[Verdict, int]


class Comparison(BaseModel, frozen=True):
    name: str
    sites: list[str]
    seeds: list[int]
    retrains: int
    rows: list[MeanRow]
    trials: list[TrialRow]
    run: Path | None = None  # this and the next two are not stored, since a run folder may move
    files: list[Path] = []
    report: Path | None = None

    @property
    def varied(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.varied))


FIGURES = list(SCORE_NAMES)


def tabulate(run: RunFolder, trials: Sequence[Trial], sweep: bool) -> Comparison:
    """None of `trials` is pending."""
    origins, retrains = dict[tuple[str, int], TrialRow](), dict[str, list[TrialRow]]()
    candidates = defaultdict(list)
    for trial in trials:
        record = None if trial.skipped else trial.record()
        if not (record and record.audit):
            candidates[id(trial.variant)].append(_unfinished(trial, record))
            continue
        rows = _Audited(run, trial, record.audit, record.collapse)
        candidates[id(trial.variant)].append(rows.candidate)
        # A collapsed model can leave too few images to measure any model's marker on.
        if not trial.variant.own_training and (rows.marker or (trial.site, rows.seed) not in origins):
            origins[trial.site, rows.seed] = rows.origin
        if rows.marker or trial.site not in retrains:
            retrains[trial.site] = rows.retrains

    groups = [list(origins.values()), list(chain(*retrains.values())), *candidates.values()]
    keys = dict.fromkeys(key.partition(".")[2] for trial in trials for key in trial.variant.varied)
    return Comparison(
        name="-".join(["sweep", *keys])[:150] if sweep else "compare",
        sites=list(dict.fromkeys(trial.site for trial in trials)),
        seeds=list(dict.fromkeys(trial.settings.seed for trial in trials)),
        retrains=trials[0].settings.audit.retrains,
        rows=[_mean(group) for group in groups if group],
        trials=list(chain(*groups)),
    )


def _unfinished(trial: Trial, record: TrialRecord | None) -> TrialRow:
    return TrialRow(
        model=trial.method,
        role="candidate",
        site=trial.site,
        seed=trial.settings.seed,
        varied=trial.variant.varied,
        status="skipped" if trial.skipped else "diverged",
        note=str(record.diverged if record else trial.skipped),
    )


class _Audited:
    """The rows of one trial's models: what it began with, the retrains, and what it made."""

    def __init__(self, run: RunFolder, trial: Trial, audit: Audit, collapse: str | None) -> None:
        self.trial, self.seed = trial, trial.settings.seed
        self.marker = next((c for c in audit.checks if (c.name, c.state) == ("marker", "served")), None)
        references = run.retrains(trial.remaining, audit.further).finished()[: audit.retrains]
        results = [checkpoint.result() for checkpoint in (trial.before, trial.checkpoint, *references)]
        errors = [self._scores(result).get("error_forget") for result in results[2:]]
        self._baseline = fmean(e for e in errors if e is not None) if set(errors) - {None} else None
        rates = [self.marker.before, self.marker.candidate, *self.marker.retrains] if self.marker else []
        self.origin, candidate, *retrains = starmap(self._row, zip_longest(results, rates))

        notes = [f"Collapsed. {collapse}"] if collapse else []
        if trial.variant.own_training:
            notes.append(f"From an Origin of its own, with macro-F1 {self.origin.macro_f1:.1f}.")
        about = {"model": trial.method, "role": "candidate", "varied": trial.variant.varied}
        self.candidate = candidate.model_copy(
            update=about | {"verdict": audit.verdict, "note": " ".join(notes)}
        )
        reference = {"model": "retrain", "role": "reference", "seed": None}
        self.retrains = [row.model_copy(update=reference) for row in retrains]

    def _scores(self, result: Result) -> dict[str, float]:
        """On the same sites for every model, whichever others have scored it."""
        sites = result.evaluation.keys() & {self.trial.site, *self.trial.remaining}
        return paper_metrics(result.evaluation, sites, [self.trial.site])

    def _row(self, result: Result, marker: float | None) -> TrialRow:
        scores = self._scores(result)
        if self._baseline is not None and "error_forget" in scores:
            scores["deviation"] = scores["error_forget"] - self._baseline
        about = {"model": "origin", "role": "origin", "site": self.trial.site, "seed": self.seed}
        cost = {"seconds": result.seconds, "bytes_sent": result.bytes_sent}
        return TrialRow.model_validate({**about, **scores, **cost, "marker": marker})


def _mean(rows: Sequence[TrialRow]) -> MeanRow:
    done = [row for row in rows if row.status == "done"]
    figures = {name: v for name in FIGURES if (v := [x for r in done if (x := getattr(r, name)) is not None])}
    verdicts = Counter(row.verdict for row in done if row.verdict)
    # The row that most needs telling speaks for all.
    told = min(rows, key=lambda row: (row.status == "done", -len(row.note)))
    note = told.note
    if len(rows) > 1 and note and any(row.note != note for row in rows):
        note = f"Without {told.site}, seed {told.seed}: {note}"
    if 0 < len(done) < len(rows):
        note += f" The figures are of the {len(done)} of {len(rows)} runs that finished."
    return MeanRow.model_validate(
        told.model_dump(include={"model", "role", "varied", "status"})
        | {name: fmean(values) for name, values in figures.items()}
        | {
            "verdict": next((verdict for verdict in WORST_FIRST if verdict in verdicts), None),
            "note": note,
            "runs": len(done),
            "spread": {name: stdev(values) for name, values in figures.items() if len(values) > 1},
            "verdicts": {verdict: verdicts[verdict] for verdict in WORST_FIRST if verdict in verdicts},
        }
    )
