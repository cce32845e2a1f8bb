"""Erases from a run's records whatever could tell a removed patient's ID, files or diagnosis.

A diagnosis would show in the classes of a part. It would also show as the difference between a site's counts
from before and after the part left, so the earlier counts go too.
"""

from collections.abc import Collection, Iterator

import numpy as np

from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.chain import RESULT
from iff_fcu_app.core.store.checkpoint_folder import Addition, CheckpointFolder
from iff_fcu_app.core.store.request import ForgetSetRecord, Request, RequestRecord
from iff_fcu_app.core.store.run_folder import RunFolder

EVENT = "redacted by a purge"


def redact(run: RunFolder) -> None:
    """Rewrite those records of `run` that tell of what has been removed. The caller must hold its lock."""
    _Redaction(run).apply()


def _waiting_sites(run: RunFolder) -> Iterator[dict[str, SiteRecord]]:
    """Yield the sites' records in a request or a further training that may still become the current model."""
    timeline = run.timeline()
    for request in run.requests()[-1:]:
        if not timeline.request_for(request.leaving):
            yield {each.part.site: each.rest for each in request.record.parts} | request.record.sites
    for checkpoint in timeline.checkpoints()[-1].further():
        if not checkpoint.finished and (addition := checkpoint.addition()):
            yield addition.sites


def _counts_in(record: SiteRecord) -> dict[str, tuple[int, list[int]]]:
    """Return for each split of a site's `record` the number of its images, and of those with each class."""
    return {split: (sum(counts), record.by_class[split]) for split, counts in record.counts.items()}


class _Redaction:
    """What has to be erased from one run.

    Args:
        run: The run folder.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        timeline = run.timeline()
        self._task = run.task()
        self._markers = timeline.manifest.markers
        self._gone = set(timeline.removed())
        self._touched = self._gone | {each.site for each in timeline.site_registry().parts}
        self._personal: set[str] = set()  # the parts of patients and of listed images
        self._since: dict[str, list[SiteRecord]] = {}  # their sites' records, since the last such part left
        for change in timeline.changes():
            later = dict(change.sites)
            if isinstance(change, RequestRecord):
                later = {each.part.site: each.rest for each in change.parts} | later
                if personal := [each for each in change.parts if each.is_personal]:
                    self._personal.update(each.part.name for each in personal)
                    hosts = [each.part.site for each in personal if each.removed.size or each.unverified]
                    self._since |= {site: [] for site in (*hosts, *change.assignments.left_out)}
            for site in later.keys() & self._since.keys():
                self._since[site].append(later[site])
        for later in _waiting_sites(run):
            for site in later.keys() & self._since.keys():
                self._since[site].append(later[site])

    def apply(self) -> None:
        """Rewrite each file that changes."""
        run = self._run
        # The scores go first, since they are told apart by the counts that the other records lose.
        for file in sorted(run.chain.files_to_cover()):
            if file.name == RESULT:
                self._redact_scores(CheckpointFolder(file.parent))
        sites = run.manifest().sites
        if (redacted := self._sites(sites)) != sites:
            run.update_manifest(f"manifest {EVENT}", sites=redacted)
        for start in (run.origin, *(request.checkpoint for request in run.requests())):
            for checkpoint in start.further():
                addition = checkpoint.addition()
                if addition and (redacted := self._sites(addition.sites)) != addition.sites:
                    checkpoint.save_addition(
                        Addition(sites=redacted, assignments=addition.assignments), f"new data {EVENT}"
                    )
        for request in run.requests():
            self._redact_request(request)

    def _site(self, name: str, record: SiteRecord) -> SiteRecord:
        is_earlier = name in self._since and record.digest not in [each.digest for each in self._since[name]]
        if name in self._personal or is_earlier:
            return record.without_classes()
        return record.redacted() if name in self._touched else record

    def _sites(self, records: dict[str, SiteRecord]) -> dict[str, SiteRecord]:
        return {name: self._site(name, record) for name, record in records.items()}

    def _redact_request(self, request: Request) -> None:
        record = request.record
        parts = [self._part(each) for each in record.parts]
        changes: dict[str, object] = {"sites": self._sites(record.sites)}
        if parts:
            changes |= {"part": parts[0], "further_parts": tuple(parts[1:])}
        if record.audit:
            # An accuracy by class gives away how many images it rests on.
            told = self._personal | self._earlier_sites(record.remaining.items())
            effects = [each for each in record.audit.effects if not (each.label and each.site in told)]
            changes["audit"] = record.audit.model_copy(update={"effects": effects})
        if record.model_copy(update=changes) != record:
            request.update_record(EVENT, False, **changes)

    def _earlier_sites(self, versions: Collection[tuple[str, str]]) -> set[str]:
        """Return the sites whose digests in `versions` are from before a patient left."""
        return {
            site
            for site, digest in versions
            if site in self._since and digest not in [each.digest for each in self._since[site]]
        }

    def _part(self, record: ForgetSetRecord) -> ForgetSetRecord:
        part = record.part
        changes: dict[str, object] = {"rest": self._site(part.site, record.rest)}
        if part.name in self._personal:
            # A site's marker is drawn among the images that lack its label, so that much must stay known.
            marker = self._markers.get(part.site)
            gaps = tuple((position, label if label == marker else -1) for position, label in part.gaps)
            changes |= {
                "selection": "",
                "removed": record.removed.without_classes(),
                "part": part.model_copy(update={"gaps": gaps}),
            }
        return record.model_copy(update=changes)

    def _redact_scores(self, checkpoint: CheckpointFolder) -> None:
        result = checkpoint.result()
        kept = {}
        for site, matrices in result.evaluation.items():
            stats = {split: np.array(matrix) for split, matrix in matrices.items()}
            counts = {
                split: (self._task.images(each), self._task.cases(each).tolist())
                for split, each in stats.items()
            }
            is_earlier = site in self._since and counts not in map(_counts_in, self._since[site])
            if not (is_earlier or site in self._personal):
                kept[site] = matrices
        if kept != result.evaluation:
            checkpoint.save_result(result.model_copy(update={"evaluation": kept}), f"scores {EVENT}")
