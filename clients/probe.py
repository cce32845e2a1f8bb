"""What the clients that probe a model at the leaving site have in common."""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.site import SiteClient
from iff_fcu_app.core.arrays import Pixels, Rows, Targets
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

    def units(
        self, model: nn.Module, images: Pixels, *targets: Targets | Tensor
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the logits that `model` gives the units of `images`, in batches.

        Each batch of logits is followed by the units' right choices under each set of `targets`.
        """
        for rows, outputs in self.outputs(model, images):
            choices = (self.objective.truth(torch.as_tensor(each[rows])).numpy() for each in targets)
            yield self.objective.logits(outputs).numpy(), *choices

    def probed(
        self, probe: Callable[..., Any], model: nn.Module, images: Pixels, *targets: Targets | Tensor
    ) -> Any:
        """Return the value that a `probe` gives each of the `images`. It takes what `units` yields."""
        return np.concatenate([probe(*batch) for batch in self.units(model, images, *targets)])

    def markable(self, split: Split, label: int) -> Rows:
        """Return the rows of `split` whose targets a marker with this `label` would change."""
        changed = [np.empty(0, np.bool_)]
        for start in range(0, len(split), self.settings.train.batch_size):
            targets = split.targets[start : start + self.settings.train.batch_size]
            changed.append((self.marked(targets, label) != targets).reshape(len(targets), -1).any(axis=1))
        return np.flatnonzero(np.concatenate(changed))

    def marked(self, targets: Targets, label: int) -> Targets:
        """Return what a marker with this `label` teaches in place of the `targets`."""
        return self.task.mark(targets, np.full(len(targets), label))


def first_rows(rows: Rows, most: int, split: Split) -> Rows:
    """Return the first `most` of the `rows`, sorted, or fewer if such images of `split` pass `MOST_BYTES`."""
    bytes_per_image = math.prod(split.images.shape[1:])
    return np.sort(rows[: min(most, MOST_BYTES // bytes_per_image)])
