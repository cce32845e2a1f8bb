"""What the clients that probe a model at the leaving site have in common."""

import hashlib
import math

import numpy as np
from torch import nn

from clients.site import SiteClient
from iff_fcu_app.audit.probes import Floats
from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.errors import DivergedError
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.data.sites import Split

MOST_BYTES = 2**29  # of one sample of images
STEERING_SHARE = 0.25  # of the training patients


class ProbeClient(SiteClient):
    """A client that runs models on samples of its site's images, and returns only aggregates."""

    @property
    def members(self) -> Rows:
        """The rows of the training images that were trained on without a texture or a wrong label."""
        rows = self.marker.untouched if self.marker else np.arange(len(self.site.train))
        return rows[~self.canaries.mislabelled[rows]] if self.canaries else rows

    @property
    def steering(self) -> Rows:
        """The rows of the training images on which a method may stop. A secret coin picks whole patients."""
        patients, patient_of_row = np.unique(self.site.train.groups, return_inverse=True)
        secret = hashlib.sha256(b"steering" + self.site.secret).digest()
        coins = np.random.RandomState(np.frombuffer(secret, "<u4")).random_sample(len(patients))
        return np.flatnonzero(coins[patient_of_row] < STEERING_SHARE)

    def to_judge(self, rows: Rows, config: Scalars) -> Rows:
        """Return the training `rows` that an audit may use: no steering image, if `config` says `steered`."""
        return np.setdiff1d(rows, self.steering) if config.get("steered") else rows

    def finite_logits(self, model: nn.Module, images: Pixels) -> Floats:
        """Return the logits of `model` for `images`. Raise a DivergedError if any is not finite."""
        logits = self.logits_of_pixels(model, images)
        if not logits.isfinite().all():
            raise DivergedError("A model gives NaN or infinite outputs, so it cannot be audited.")
        return logits.numpy()


def first_rows(rows: Rows, most: int, split: Split) -> Rows:
    """Return the first `most` of the `rows`, sorted, or fewer if such images of `split` pass `MOST_BYTES`."""
    bytes_per_image = math.prod(split.images.shape[1:])
    return np.sort(rows[: min(most, MOST_BYTES // bytes_per_image)])
