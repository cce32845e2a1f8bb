"""The images that the leaving site mixes into its own."""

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
    def __init__(
        self, client: SiteClient, config: Scalars, trained: FrozenModel, random: np.random.Generator
    ) -> None:
        self._client, self._trained, self._random = client, trained, random
        self._own_rows: Rows | None = None  # of the pool, if it is made of forget images
        self.pool = self._draw_pool(config)
        self._kept = client.batcher.keep_on_device(self.pool)
        self._order = shuffled_rows(len(self.pool), client.settings.train.batch_size, random)
        self._nearest = np.full(len(client.site.train), -1)
        self._embedded = self._embed(self.pool) if client.settings.unlearn.pairing == "nearest" else None

    def of(self, rows: Rows) -> Tensor:
        """One partner for each of these training images."""
        chosen = next(self._order) if self._embedded is None else self._nearest_to(rows, self._embedded)
        batcher, augment = self._client.batcher, self._client.settings.train.augment
        return batcher.augmented(batcher.take(self._kept, chosen), augment, self._random)

    def _draw_pool(self, config: Scalars) -> Pixels:
        client, site = self._client, self._client.site
        if config["mixup-source"] == "brokered":
            return client.arrays["pool"]["images"]
        if config["mixup-source"] == "public":
            from iff_fcu_app.data.public import public_images  # which imports every decoder

            images = public_images(client.settings, json.loads(str(config["digests"])))
        else:
            images = (site.host or site).train.images
        size = min(len(images), client.settings.unlearn.pool_size)
        rows = np.sort(self._random.choice(len(images), size, replace=False))
        if config["mixup-source"] == "local" and not site.host:  # a site that leaves whole retains nothing
            self._own_rows = rows
            return client.as_trained(rows)
        return images[rows]

    def _nearest_to(self, rows: Rows, pool: Tensor) -> Rows:
        if len(new := np.unique(rows[self._nearest[rows] < 0])):
            cosines = (self._embed(self._client.as_trained(new)) @ pool.T).cpu().numpy()
            if self._own_rows is not None:
                cosines[new[:, None] == self._own_rows] = -np.inf
            self._nearest[new] = cosines.argmax(axis=1)
        return self._nearest[rows]

    def _embed(self, images: Pixels) -> Tensor:
        z = torch.cat([self._trained.features(x) for x in self._client.batcher.in_order(images)])
        return functional.normalize(z.float())
