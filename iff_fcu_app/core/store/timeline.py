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
    manifest: Manifest
    origin: CheckpointFolder
    served: Sequence[Request]

    def before(self, leaving: Sequence[str]) -> "Timeline":
        return replace(self, served=list(takewhile(lambda r: r.leaving != tuple(leaving), self.served)))

    def then(self, request: Request) -> "Timeline":
        return replace(self, served=[*self.served, request])

    def checkpoints(self) -> list[CheckpointFolder]:
        return [self.origin, *(request.checkpoint for request in self.served)]

    def latest_model(self) -> CheckpointFolder:
        """The model at this point."""
        return self.checkpoints()[-1].latest_model()

    def scores_before(self, request: Request) -> Result:
        """Of that model, for the `request` that follows."""
        return (request.rescored if request.record.part else self.latest_model()).result()

    def further(self) -> tuple[int, ...]:
        """The rounds of each further training."""
        return tuple(
            s.result().rounds for checkpoint in self.checkpoints() for s in checkpoint.further() if s.finished
        )

    def rounds(self) -> int:
        """Of training. Recovery does not count."""
        return self.manifest.settings.origin_rounds + sum(self.further())

    def removed(self) -> tuple[str, ...]:
        """Sites and parts."""
        return tuple(name for request in self.served for name in request.leaving)

    def site_registry(self) -> SiteRegistry:
        parts, later = [], Counter[str]()
        for part in reversed([request.record.part.part for request in self.served if request.record.part]):
            # Every message carries these, and only a site's last two are read.
            parts.append(part if later[part.site] < 2 else part.model_copy(update={"rest": "", "splits": ""}))
            later[part.site] += 1
        classes, sites = self.manifest.classes, tuple(self.manifest.sites)
        return SiteRegistry(classes=classes, sites=sites, parts=tuple(reversed(parts)), gone=self.removed())

    def trained_on(self) -> dict[str, SiteRecord]:
        """Each site's data as the training had it, with the parts told apart."""
        sites = dict(self.manifest.sites)
        for record in (request.record for request in self.served):
            if divided := record.part:
                sites[divided.part.name] = divided.removed
                if divided.part.site not in record.changed:
                    sites[divided.part.site] = divided.rest
        return sites

    def remaining(self) -> dict[str, str]:
        """The sites that are left, with the digests of their data as it last was."""
        if self.served:
            return self.served[-1].record.remaining
        return {name: record.digest for name, record in self.manifest.sites.items()}
