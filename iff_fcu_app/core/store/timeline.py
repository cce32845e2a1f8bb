"""Where a run stands after some of its requests, and the further training between them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from iff_fcu_app.core.sites import Assignments, SiteRecord, SiteRegistry, with_joining
from iff_fcu_app.core.store.checkpoint_folder import Addition, CheckpointFolder, Result
from iff_fcu_app.core.store.manifest import Manifest
from iff_fcu_app.core.store.request import Request, RequestRecord

SITES = "sites"  # the folder in which a simulation's sites keep their assignment


@dataclass(frozen=True)
class Timeline:
    """A run from its first training up to some point, with the further training after each model.

    Attributes:
        manifest: What the run was begun with.
        origin: The checkpoint folder of the first training.
        served: The requests up to that point, in order.
        first_assignments: The assignments that the sites stored when they first took part in a job.
    """

    manifest: Manifest
    origin: CheckpointFolder
    served: Sequence[Request]
    first_assignments: Assignments = field(default_factory=Assignments)

    def before(self, leaving: Sequence[str]) -> "Timeline":
        """Return the timeline just before the request that removed `leaving`, or all of it if none did."""
        earlier = takewhile(lambda request: request.leaving != tuple(leaving), self.served)
        return replace(self, served=list(earlier))

    def served_from(self, leaving: Sequence[str]) -> Sequence[Request]:
        """Return the request that removed `leaving`, and all later ones."""
        return self.served[len(self.before(leaving).served) :]

    def then(self, request: Request) -> "Timeline":
        """Return the timeline with `request` added at its end."""
        return replace(self, served=[*self.served, request])

    def request_for(self, leaving: Sequence[str]) -> Request | None:
        """Return the request that removed exactly the names in `leaving`, if there is one."""
        return next((request for request in self.served if request.leaving == tuple(leaving)), None)

    def covering(self, names: Sequence[str]) -> list[Request]:
        """Return the requests that removed any of the sites or parts with these `names`."""
        return [request for request in self.served if not set(names).isdisjoint(request.leaving)]

    def later_request(self, request: Request) -> int | None:
        """Return the number of the last request, or None if that is `request` itself."""
        last = self.served[-1]
        return None if last.number == request.number else last.number

    def has_current_audit(self, request: Request) -> bool:
        """Return whether `request` has an audit of the model at the end of the timeline."""
        audit = request.record.audit
        if audit is None or not self.served:
            return False
        if (audit.later_request, audit.further) != (self.later_request(request), self.further()):
            return False
        # After a rollback, as many further rounds may have made another model.
        latest = self.latest_model()
        return not (audit.further and audit.model and latest.has_model) or audit.model == latest.digest()

    def checkpoints(self) -> list[CheckpointFolder]:
        """Return the checkpoint folders of Origin and of each request, in order."""
        return [self.origin, *(request.checkpoint for request in self.served)]

    def latest_model(self) -> CheckpointFolder:
        """Return the folder of the model at the end of the timeline, after any further training."""
        return self.checkpoints()[-1].latest_model()

    def scores_before(self, request: Request) -> Result:
        """Return the scores of the latest model, as the `request` that follows this timeline needs them.

        If the request removes a forget set, those images are scored apart from their site.
        """
        if request.record.part:
            return request.rescored.result()
        return self.latest_model().result()

    def further(self) -> tuple[int, ...]:
        """Return the number of rounds of each finished further training, in order."""
        rounds = []
        for checkpoint in self.checkpoints():
            rounds += [training.result().rounds for training in checkpoint.further() if training.finished]
        return tuple(rounds)

    def rounds(self) -> int:
        """Return the number of rounds of the first and all further training. Recovery does not count."""
        return self.manifest.settings.origin_rounds + sum(self.further())

    def removed(self) -> tuple[str, ...]:
        """Return the names of the removed sites and forget sets."""
        return tuple(name for request in self.served for name in request.leaving)

    def changes(self) -> Iterator[RequestRecord | Addition]:
        """Yield the records of the requests and of the data that further training has accepted, in order."""
        for request, checkpoint in zip([None, *self.served], self.checkpoints(), strict=True):
            if request:
                yield request.record
            for training in checkpoint.further():
                if training.finished and (addition := training.addition()):
                    yield addition

    def changes_after(self, leaving: Sequence[str]) -> list[RequestRecord | Addition]:
        """Return the `changes` that have followed the request that removed `leaving`."""
        return list(self.changes())[len(list(self.before(leaving).changes())) + 1 :]

    def site_names(self) -> tuple[str, ...]:
        """Return the names of all sites that the run has had, including removed ones."""
        additions = (change for change in self.changes() if isinstance(change, Addition))
        return with_joining(self.manifest.sites, (site for addition in additions for site in addition.sites))

    def assignments(self) -> Assignments:
        """Return the sites' assignments at the end of the timeline."""
        assignments = self.first_assignments
        for change in self.changes():
            assignments |= change.assignments
        return assignments

    def site_registry(self) -> SiteRegistry:
        """Return the run's classes, sites and forget sets, with all that has been removed marked as gone."""
        forget_sets = [record for request in self.served for record in request.record.parts]
        newest_first = []
        newer_at_site: Counter[str] = Counter()
        for record in reversed(forget_sets):
            part = record.part
            if part.is_format_1:
                part = part.model_copy(update={"whole_patients": "patient" in record.described})
                # Every call carries the registry, and only a site's last two have their splits read.
                if newer_at_site[part.site] >= 2:
                    part = part.model_copy(update={"rest": "", "splits": ""})
                newer_at_site[part.site] += 1
            newest_first.append(part)
        return SiteRegistry(
            classes=self.manifest.classes,
            sites=self.site_names(),
            parts=tuple(reversed(newest_first)),
            gone=self.removed(),
            run_id=self.manifest.run_id,
            folder=str(self.origin.folder.absolute().with_name(SITES)),
        ).with_assignments(self.assignments())

    def trained_on(self) -> dict[str, SiteRecord]:
        """Return each site's data as the run last accepted it, with each forget set apart from its site."""
        sites = dict(self.manifest.sites)
        for change in self.changes():
            for forget_set in change.parts if isinstance(change, RequestRecord) else ():
                assert isinstance(change, RequestRecord)
                sites[forget_set.part.name] = forget_set.removed
                if forget_set.part.site not in change.changed:  # format 1 did not record changed data
                    sites[forget_set.part.site] = forget_set.rest
            sites |= change.sites
        return sites

    def remaining(self) -> dict[str, str]:
        """Return the sites that are left, with the latest recorded digests of their data."""
        digests = {name: record.digest for name, record in self.manifest.sites.items()}
        for change in self.changes():
            if isinstance(change, RequestRecord):
                digests = dict(change.remaining)
            else:
                digests |= {name: record.digest for name, record in change.sites.items()}
        return {name: digests[name] for name in self.site_names() if name in digests}
