"""The leaving site's signal of forgetting, on which IFF-FCU's automatic strength stops."""

import numpy as np
from flwr.common import NDArrays

from clients.probe import ProbeClient, first_rows
from iff_fcu_app.audit.probes import MembershipAttack, image_confidence
from iff_fcu_app.core.messages import Scalars

MOST_IMAGES = 500  # on each side of the comparison


class MembershipClient(ProbeClient):
    """Compares the steering images, which are some of the training images, with the validation images."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Measure how well the confidence of the model `parameters` tells the two kinds of image apart.

        Args:
            parameters: The model.
            config: Has the `seed` that chooses the images.

        Returns:
            A loss of 0, the number of images that were scored, and the `auc` with its standard `error`. There
            are no metrics if either kind has fewer than `audit.min-count` patients.
        """
        random = self.seeded(config)
        train = self.site.train
        validation = (self.site.host or self.site).splits["validation"]  # a part has few of its own
        members = first_rows(
            random.permutation(np.intersect1d(self.members, self.steering)), MOST_IMAGES, train
        )
        unseen = first_rows(random.permutation(len(validation)), MOST_IMAGES, validation)
        if min(len(members), len(unseen)) < self.settings.audit.min_count:
            return 0.0, 0, {}

        labels = np.concatenate([train.labels[members], validation.labels[unseen]])
        groups = np.concatenate([train.groups[members], validation.groups[unseen]])
        attack = MembershipAttack(labels, np.arange(len(labels)) < len(members), groups)
        if attack.patients < self.settings.audit.min_count:
            return 0.0, 0, {}
        images = np.concatenate([train.images[members], validation.images[unseen]])
        targets = np.concatenate([train.targets[members], validation.targets[unseen]])
        scores = self.probed(image_confidence, self.load(parameters), images, targets)
        return 0.0, len(labels), {"auc": attack.auc(scores), "error": attack.error}
