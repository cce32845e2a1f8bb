"""A remaining site's share of the retain pool: the only images that ever leave a site."""

import logging

from clients.site import SiteClient
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import Scalars


class ShareImagesClient(SiteClient):
    def get_properties(self, config: Scalars) -> Scalars:
        """Training images as the cache holds them, with no label, file name or metadata."""
        data, count = self.site.train, int(config["count"])
        if (limit := self.site.share_limit) is not None:
            if count > limit:  # the server asks first, but the site's word is the one that counts
                raise InputError(f"It is asked for {count:,} images, and its share-images is {limit:,}.")
            logging.getLogger("flwr").info("Sharing %d images, for %s.", count, self.settings.unlearn.site)
        rows = self.seeded(config).choice(len(data), count, replace=False)
        return {"images": data.images[rows].tobytes()}
