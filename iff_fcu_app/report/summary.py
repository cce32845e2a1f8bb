"""The `Summary` of a run and its parts, which the API returns and `--json` prints."""

from datetime import date, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from iff_fcu_app.core.config import CLASSIFICATION
from iff_fcu_app.core.sites import Ticket
from iff_fcu_app.core.store.audit_record import Audit, Basis, Effect, Verdict
from iff_fcu_app.core.store.export_record import ExportRecord
from iff_fcu_app.core.store.purge_record import PurgeRecord
from iff_fcu_app.core.store.request import Filing

Role = Literal["origin", "reference", "candidate"]
RequestState = Literal["open", "held", "withheld", "served", "replaced"]


class Scores(BaseModel, frozen=True):
    """One model's scores, in percent. A score is None if there is nothing to measure it on.

    Outside classification, the accuracies and macro-F1 are None, and each error is 100 minus the task's
    score.

    Attributes:
        model: `origin`, `retrain`, or the name of the method that made the model.
        role: `origin` for the model from before the request, `reference` for the models that were retrained
            without the removed images, or `candidate` for an unlearned model.
        score: The task's headline score on the test images, such as macro-F1 or Dice.
        accuracy: The share of the test images that are classified rightly.
        macro_f1: The mean of the classes' F1 scores on the test images.
        balanced_accuracy: The mean of the classes' accuracies on the test images.
        error_test: The error rate on the test images (Error^t).
        error_retain: The error rate on the remaining sites' training images (Error^r).
        error_forget: The error rate on the removed training images (Error^f).
        deviation: `error_forget` minus the reference's, with its sign. None without retrains.
        accuracy_forgotten: If classes are removed, the accuracy on their test images, or the task's score.
        accuracy_retained: If classes are removed, the same for the other classes.
        basis: `exact` if the record proves that no removed image has reached this model's weights, or else
            `approximate`. It is None for Origin, from which nothing has been removed.
    """

    model: str
    role: Role
    score: float | None = None
    accuracy: float | None = None
    macro_f1: float | None = None
    balanced_accuracy: float | None = None
    error_test: float | None = None
    error_retain: float | None = None
    error_forget: float | None = None
    deviation: float | None = None
    accuracy_forgotten: float | None = None
    accuracy_retained: float | None = None
    basis: Basis | None = None


class Row(Scores, frozen=True):
    """One row of a summary's table: the `Scores` of one model, or the mean scores of the retrains.

    Attributes:
        seconds: The time that it took to make the model. Origin's is always that of the first training, and
            the candidate's leaves out any further training.
        verdict: The audit's verdict. Only the candidate has one, and only if it has been audited since its
            last further training.
    """

    seconds: float
    verdict: Verdict | None = None


class SiteStatus(BaseModel, frozen=True):
    """One site of a run, or a part that has been removed from a site.

    Attributes:
        name: The name of the site or the part.
        train: The number of training images.
        validation: The number of validation images.
        test: The number of test images.
        skipped: The number of unreadable images that were left out.
        removed: Whether a served request has removed it from the model.
    """

    name: str
    train: int
    validation: int
    test: int
    skipped: int
    removed: bool


class TrainingStatus(BaseModel, frozen=True):
    """How far a training has come.

    Attributes:
        finished: Whether its model is complete.
        rounds_done: The number of rounds that have been completed.
        rounds: The number of rounds in all. It is 0 for a model that was trained elsewhere.
        absent: By site, the rounds in which a quorum went on without that site.
    """

    finished: bool
    rounds_done: int
    rounds: int
    absent: dict[str, list[int]] = {}


class FurtherStatus(TrainingStatus, frozen=True):
    """How far one further training by `train-more` has come. `rounds` counts only the rounds that it adds.

    Attributes:
        to_round: The round at which it ends, counted from the start of the first training.
        after: The `site` of the request that it followed, or None if it came before any request.
        joined: The sites that joined the run with it.
        changed: The other sites whose new or changed data it accepted.
        held: Whether its model is complete, but has not become the current one.
    """

    to_round: int
    after: str | None
    joined: list[str] = []
    changed: list[str] = []
    held: bool = False


class HeldModel(BaseModel, frozen=True):
    """A finished model that waits for `approve`, because it was held or has collapsed.

    Attributes:
        path: Its file.
        score: The task's headline score on the validation images, in percent.
        score_before: That of the model that it was made from.
        losses: If it is a request's, the classes and sites that would fare worse.
    """

    path: Path
    score: float | None
    score_before: float | None
    losses: list[Effect] = []


class RequestStatus(TrainingStatus, frozen=True):
    """One attempt at a request to remove some sites, or a part of one site.

    Attributes:
        number: The attempt's place among all attempts, from 1, by which commands name it.
        finished: Whether the request was served, even if it has since been replaced.
        rounds: The number of rounds that it took or, until its model is complete, the most that it can take.
        site: What leaves, in words, such as "Graz and Leeds".
        sites: The name of each site that leaves, or the part's name.
        part: A description of the images that leave, or None if the request names whole sites.
        classes: The classes that the request removes from every site, if that is what it does.
        method: The name of the unlearning method.
        choice: Why `auto` chose that method, or None if the operator chose it.
        reference: The operator's own text from `--reference`, which may be empty.
        state: `open` until it finishes, `held` while its model waits for approval, `withheld` if that model
            collapsed, `served` once it has become the current one, or `replaced` if the request was redone.
        received: When the request was received, in UTC. By default, that is the time of its first attempt.
        retrain_by: The day by which a retrain is due, as long as the removal is approximate.
        overdue: Whether that day has passed.
        filings: The single requests, if they have come from a table or from the sites.
        unconfirmed: After a purge, the sites that may still hold its images, having given no receipt.
        collapse: A description of the model's collapse, if it collapsed. If the request was served all the
            same, the operator insisted.
        basis: Whether the removal is `exact` or `approximate`: in the current model if it is `served`, or
            else in its own.
        verdict: The verdict of its latest audit, if it has been audited.
        rules: The version of the rules that gave that verdict.
        current: Whether that verdict is about the run's current model.
        purged: Whether a purge has been run since it was served.
        record: The path of its `request.json`.
        retrains: The number of retrains that serve as the reference in its table and its audit.
        copies: The remaining sites that also held some of the removed images.
        changed: The sites whose data was no longer that of the training.
    """

    number: int
    site: str
    sites: list[str]
    part: str | None
    classes: list[str] = []
    method: str
    choice: str | None
    reference: str
    state: RequestState
    received: datetime
    retrain_by: date | None = None
    overdue: bool = False
    filings: list[Filing] = []
    unconfirmed: list[str] = []
    collapse: str | None
    basis: Basis
    verdict: Verdict | None
    rules: int | None
    current: bool
    purged: bool
    record: Path
    retrains: int
    copies: list[str]
    changed: list[str]


class StaleFile(BaseModel, frozen=True):
    """A file or a folder that still holds a removed site.

    Attributes:
        path: Where it is.
        kind: `model` for an earlier model or history in the run folder, `sums` for sums that have outlasted
            their request, `log` for logs and evaluations, or `cache` for cached data. `purge` deletes those.
            A `checkpoint` is the user's own imported file, which is never deleted.
        bytes: Its size.
    """

    path: Path
    kind: Literal["model", "sums", "log", "cache", "checkpoint"]
    bytes: int


class Summary(BaseModel, frozen=True):
    """The state of a run, with the scores and the audit of one removal, which is usually the latest.

    Attributes:
        run: The run folder.
        task: The name of its task.
        headline: The name of that task's `score`.
        busy: Whether a job is working in that folder.
        training: The progress of the first training.
        further: The progress of each further training, in order.
        sites: Every site, and every part that has been removed from one.
        requests: Every attempt at a request, in the order of arrival.
        forgotten: The `site` of the request that `rows` and `audit` describe, or None if no request has been
            served. This is a name, and not a verdict.
        rows: The table of scores: the model from before the request, the mean of the retrains if there are
            any, and last the unlearned model. Before any removal, Origin has the only row. The table is
            empty until the first training has finished.
        audit: The latest audit of that request, with its verdict, reasons and checks, if there is one.
        losses: The classes and sites whose test images fare worse after that request, beyond chance.
        next_step: If the verdict is `inconclusive`, a sentence with the command that would settle it.
        warning: A warning if the verdict is not about the current `model.safetensors`.
        history_bytes: The size of what the first training has kept of the sites' updates.
        central_test: Whether the test scores in `rows` are on a central test set, and not at the sites.
        sums_bytes: The size of the sites' sums if the backbone is frozen, or else None.
        removed_sums: With a frozen backbone and a served request, whether the sums of the removed data are
            `deleted`, or are still `stored` because a request was cut short.
        leftovers: The stale files on this machine, which still hold a removed site.
        purge: The record of the latest purge, with the sites' receipts.
        exports: Every export of a model.
        recall: Those of them that may hold removed data, and have not been recalled.
        held: The model that waits for approval, if one does.
        filed: The requests that real sites have filed, and that have not been served.
        report: The path of the HTML report, if it has been written.

    Example:
        summary = api.unlearn("runs/demo", site="site-2")
        print(summary.rows[-1].macro_f1, summary.audit.verdict)
    """

    run: Path
    task: str = CLASSIFICATION
    headline: str = "Macro-F1"
    busy: bool
    training: TrainingStatus
    further: list[FurtherStatus]
    sites: list[SiteStatus]
    requests: list[RequestStatus]
    forgotten: str | None
    rows: list[Row]
    audit: Audit | None
    losses: list[Effect] = []
    next_step: str | None = None
    warning: str | None
    history_bytes: int
    central_test: bool = False
    sums_bytes: int | None = None
    removed_sums: Literal["deleted", "stored"] | None = None
    leftovers: list[StaleFile] = []
    purge: PurgeRecord | None = None
    exports: list[ExportRecord] = []
    recall: list[ExportRecord] = []
    held: HeldModel | None = None
    filed: list[Ticket] = []
    report: Path | None

    @property
    def score_name(self) -> str:
        """The `headline`, or nothing in classification, whose tables have other scores."""
        return "" if self.task == CLASSIFICATION else self.headline

    @property
    def shown(self) -> RequestStatus | None:
        """The request that `rows` describe, or None if no request has been served."""
        for request in self.requests:
            if request.site == self.forgotten and request.state == "served":
                return request
        return None
