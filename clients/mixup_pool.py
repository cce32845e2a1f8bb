"""The mixup samples: the images that the leaving site blends into its own."""

import json

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clients.site import SiteClient
from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.ml.batches import shuffled_rows
from iff_fcu_app.ml.unlearning.frozen import FrozenModel


class MixupSamples:
    """Holds a request's mixup samples, and pairs them with the leaving site's training images.

    Args:
        client: The leaving site's client.
        config: Has the `mixup-source`. For public images, it also has the `digests` of the sites' data.
        trained: The trained model, whose features decide which sample is nearest to an image.
        random: Draws the samples, their order and their augmentations.

    Attributes:
        pool: All the mixup samples.
    """

    def __init__(
        self, client: SiteClient, config: Scalars, trained: FrozenModel, random: np.random.Generator
    ) -> None:
        self._client = client
        self._trained = trained
        self._random = random
        # If the samples are themselves images to forget, this has their rows among the training images.
        self._forget_rows: Rows | None = None
        self.pool = self._draw_pool(config)
        self._pool_on_device = client.batcher.keep_on_device(self.pool)
        self._random_order = shuffled_rows(len(self.pool), client.settings.train.batch_size, random)
        # For each training image, the row of its nearest sample, or -1 until that is first needed.
        self._nearest = np.full(len(client.site.train), -1)
        self._pool_features: Tensor | None = None
        if client.settings.unlearn.pairing == "nearest":
            self._pool_features = self._unit_features(self.pool)

    def of(self, rows: Rows) -> Tensor:
        """Return a batch with one augmented mixup sample for each of the training images at `rows`."""
        if self._pool_features is None:
            chosen = next(self._random_order)
        else:
            chosen = self._nearest_to(rows, self._pool_features)
        batcher = self._client.batcher
        samples = batcher.take(self._pool_on_device, chosen)
        return batcher.augmented(samples, self._client.settings.train.augment, self._random)

    def _draw_pool(self, config: Scalars) -> Pixels:
        """Return the mixup samples, from the source that `config` names."""
        client = self._client
        site = client.site
        source = config["mixup-source"]
        if source == "brokered":
            return client.arrays["pool"]["images"]
        if source == "public":
            from iff_fcu_app.data.public import public_images  # only now, because it imports every decoder

            images = public_images(client.settings, json.loads(str(config["digests"])), client.site_registry)
        elif site.host:  # only a part leaves, so the rest of its site gives the samples
            images = site.host.train.images
        else:
            images = site.train.images
        size = min(len(images), client.settings.unlearn.pool_size)
        rows = np.sort(self._random.choice(len(images), size, replace=False))
        if source == "local" and not site.host:
            # A site that leaves whole retains nothing, so its images are blended with each other.
            self._forget_rows = rows
            return client.as_trained(rows)
        return images[rows]

    def _nearest_to(self, rows: Rows, pool_features: Tensor) -> Rows:
        """Return the row of the sample that is nearest, by cosine, to each training image at `rows`."""
        unpaired = np.unique(rows[self._nearest[rows] < 0])
        if len(unpaired):
            image_features = self._unit_features(self._client.as_trained(unpaired))
            cosines = (image_features @ pool_features.T).cpu().numpy()
            if self._forget_rows is not None:  # an image is never paired with itself
                cosines[unpaired[:, None] == self._forget_rows] = -np.inf
            self._nearest[unpaired] = cosines.argmax(axis=1)
        return self._nearest[rows]

    def _unit_features(self, images: Pixels) -> Tensor:
        """Return the trained model's features of `images`, each scaled to a length of 1."""
        batches = self._client.batcher.in_order(images)
        features = torch.cat([self._trained.features(batch) for batch in batches])
        return functional.normalize(features.float())
