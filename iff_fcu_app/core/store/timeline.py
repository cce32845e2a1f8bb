"""Where a run stands after some of its requests, and the further training between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from iff_fcu_app.core.sites import SiteRecord, SiteRegistry
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Result
from iff_fcu_app.core.store.manifest import Manifest
from iff_fcu_app.core.store.request import Request


@dataclass(frozen=True)
class Timeline:
    """A run from its first training up to some point, with the further training after each model.

    Attributes:
        manifest: What the run was begun with.
        origin: The checkpoint folder of the first training.
        served: The requests up to that point, in order.
    """

    manifest: Manifest
    origin: CheckpointFolder
    served: Sequence[Request]

    def before(self, leaving: Sequence[str]) -> "Timeline":
        """Return the timeline just before the request that removed `leaving`, or all of it if none did."""
        earlier = takewhile(lambda request: request.leaving != tuple(leaving), self.served)
        return replace(self, served=list(earlier))

    def then(self, request: Request) -> "Timeline":
        """Return the timeline with `request` added at its end."""
        return replace(self, served=[*self.served, request])

    def request_for(self, leaving: Sequence[str]) -> Request | None:
        """Return the request that removed exactly the names in `leaving`, if there is one."""
        return next((request for request in self.served if request.leaving == tuple(leaving)), None)

    def later_request(self, request: Request) -> int | None:
        """Return the number of the last request, or None if that is `request` itself."""
        last = self.served[-1]
        return None if last.number == request.number else last.number

    def has_current_audit(self, request: Request) -> bool:
        """Return whether `request` has an audit of the model at the end of the timeline."""
        audit = request.record.audit
        if audit is None or not self.served:
            return False
        return (audit.later_request, audit.further) == (self.later_request(request), self.further())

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

    def site_registry(self) -> SiteRegistry:
        """Return the run's classes, sites and forget sets, with all that has been removed marked as gone."""
        forget_sets = [record.part for request in self.served for record in request.record.parts]
        newest_first = []
        newer_at_site: Counter[str] = Counter()
        for part in reversed(forget_sets):
            # Every call carries the registry, and only a site's last two forget sets have their splits read.
            if newer_at_site[part.site] >= 2:
                part = part.model_copy(update={"rest": "", "splits": ""})
            newest_first.append(part)
            newer_at_site[part.site] += 1
        return SiteRegistry(
            classes=self.manifest.classes,
            sites=tuple(self.manifest.sites),
            parts=tuple(reversed(newest_first)),
            gone=self.removed(),
        )

    def trained_on(self) -> dict[str, SiteRecord]:
        """Return each site's data as the training had it, with each forget set listed apart from its site."""
        sites = dict(self.manifest.sites)
        for request in self.served:
            for forget_set in request.record.parts:
                sites[forget_set.part.name] = forget_set.removed
                if forget_set.part.site not in request.record.changed:
                    sites[forget_set.part.site] = forget_set.rest
        return sites

    def remaining(self) -> dict[str, str]:
        """Return the sites that are left, with the latest recorded digests of their data."""
        if self.served:
            return self.served[-1].record.remaining
        return {name: record.digest for name, record in self.manifest.sites.items()}
