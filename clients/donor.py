"""A remaining site's share of the retain pool: the only images that ever leave a site."""

from clients.site import SiteClient
from iff_fcu_app.core.messages import Scalars


class DonorClient(SiteClient):
    def get_properties(self, config: Scalars) -> Scalars:
        """Training images as the cache holds them, with no label, file name or metadata."""
        data = self.site.train
        rows = self.seeded(config).choice(len(data), int(config["count"]), replace=False)
        return {"images": data.images[rows].tobytes()}
