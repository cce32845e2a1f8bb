"""Works out from a run's records which versions of the sites' data hold something removed."""

from iff_fcu_app.core.config import CLASSIFICATION
from iff_fcu_app.core.store.purge_record import PurgeOrder
from iff_fcu_app.core.store.request import RequestRecord
from iff_fcu_app.core.store.run_folder import RunFolder

# A version of a site's data is the name of the site, or of a part, with the digest of its data.
Versions = set[tuple[str, str]]


def data_versions(run: RunFolder) -> tuple[Versions, Versions]:
    """Return the versions of the sites' data that hold something removed, and the versions that do not."""
    timeline = run.timeline()
    known = {(site, record.digest) for site, record in timeline.manifest.sites.items()}
    removed: Versions = set()
    for change in timeline.changes():
        if isinstance(change, RequestRecord):
            known.update((each.part.name, each.removed.digest) for each in change.parts)
            hosts = [each.part.site for each in change.parts if each.removed.size or each.unverified]
            for site in (*hosts, *change.assignments.left_out):
                # Every version of the site so far holds those images, unless they had been deleted already.
                removed |= {version for version in known if version[0] == site} - change.remaining.items()
            known.update(change.remaining.items())
        known.update((site, record.digest) for site, record in change.sites.items())
    removed |= {(site, digest) for site, digest in known if site in timeline.removed()}
    return removed, known - removed


def purge_order(run: RunFolder, site: str = "") -> PurgeOrder:
    """Return what a real `site` of `run` is to delete or, without one, what a simulation's machine is."""
    timeline = run.timeline()
    site_registry = timeline.site_registry()
    names = {*site_registry.sites, *site_registry.gone}
    if site:
        has_left = site in site_registry.gone
        site_registry = site_registry.seen_by(site).without([site] if has_left else [])
        names = {site, *site_registry.gone}
    removed, kept = (
        tuple(sorted(digest for name, digest in versions if name in names and digest))
        for versions in data_versions(run)
    )
    markers = {name: label for name, label in timeline.manifest.markers.items() if name in names}
    if timeline.manifest.settings.data.task != CLASSIFICATION:  # no label then has a say in a marker's images
        markers = {}
    return PurgeOrder(site_registry=site_registry, removed=removed, kept=kept, markers=markers)
