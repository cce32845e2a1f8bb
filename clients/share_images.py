"""A remaining site's share of the brokered mixup samples, which are the only images that leave a site."""

import logging

from clients.site import SiteClient
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import Scalars


class ShareImagesClient(SiteClient):
    """Sends the server some of this site's training images, if the site consents."""

    def get_properties(self, config: Scalars) -> Scalars:
        """Return random training `images` as the cache's raw bytes, with no file name or metadata.

        Args:
            config: Has the `seed`, and the `count` of images. Only with `labelled` are their `labels` sent.

        Raises:
            InputError: The count is over the site's `share-images`, or the site shares no labels.
        """
        train = self.site.train
        count = int(config["count"])
        limit = self.site.share_limit
        if config.get("labelled") and not self.site.share_labels:
            raise InputError("It is asked for labelled images, and its share-labels is false.")
        if limit is not None:
            if count > limit:  # the server checks this first, but the site has the last word
                raise InputError(f"It is asked for {count:,} images, and its share-images is {limit:,}.")
            what = "labelled images" if config.get("labelled") else "images"
            logging.getLogger("flwr").info("Sharing %d %s, for %s.", count, what, self.settings.unlearn.site)
        rows = self.seeded(config).choice(len(train), count, replace=False)
        answer: Scalars = {"images": train.images[rows].tobytes()}
        if config.get("labelled"):
            answer["labels"] = train.targets[rows].tobytes()
        return answer
