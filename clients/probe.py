"""What the clients that probe a model at the leaving site have in common."""

import math

import numpy as np
from torch import nn

from clients.site import SiteClient
from iff_fcu_app.audit.probes import Floats
from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.errors import DivergedError
from iff_fcu_app.data.sites import Split
from iff_fcu_app.ml.training import infer

MOST_BYTES = 2**29  # of one sample of images


class ProbeClient(SiteClient):
    """A client that runs models on samples of its site's images, and returns only aggregates."""

    def finite_logits(self, model: nn.Module, images: Pixels) -> Floats:
        """Return the logits of `model` for `images`. Raise a DivergedError if any is not finite."""
        logits = infer(model, self.batcher.in_order(images), self.device)
        if not logits.isfinite().all():
            raise DivergedError("A model gives NaN or infinite outputs, so it cannot be audited.")
        return logits.numpy()


def first_rows(rows: Rows, most: int, split: Split) -> Rows:
    """Return the first `most` of the `rows`, sorted, or fewer if such images of `split` pass `MOST_BYTES`."""
    bytes_per_image = math.prod(split.images.shape[1:])
    return np.sort(rows[: min(most, MOST_BYTES // bytes_per_image)])
