"""The leaving site's tests of what it planted by secret draws. Their null distributions need no retrain."""

from collections.abc import Callable

import numpy as np
from flwr.common import NDArrays
from torch import nn

from clients.probe import ProbeClient, first_rows
from iff_fcu_app.audit.canaries import Canaries
from iff_fcu_app.audit.marker import Marker, add_texture
from iff_fcu_app.audit.probes import Floats, image_confidence, noise_z, pull, texture_margin, twins_z
from iff_fcu_app.core.arrays import Pixels, Rows, Targets
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.store.audit_record import Score
from iff_fcu_app.ml.augment import orientations

# Samples of these sizes bound the time, whatever the site's size.
MOST_CANARIES = 1000
MOST_FOR_MARKER = 50  # in each held-out split. The textures scatter far more than the mean of so many images


class CanaryClient(ProbeClient):
    """Measures one model's memory of this site's noise, its twins and its marker."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Run the tests on the model `parameters`.

        Args:
            parameters: The model.
            config: Has the `seed` that chooses the images. With `steered`, the canaries in the steering
                images are left out, because the method has stopped on those.

        Returns:
            A loss of 0, no examples, and each `Score` as JSON by its check's name. A test with fewer than
            `audit.min-count` images is left out, and the other tests' numbers of images are rounded down.
        """
        model = self.load(parameters)
        random = self.seeded(config)
        scores = {}
        if self.canaries:
            noisy = self.to_judge(np.flatnonzero(self.canaries.noisy), config)
            twins = self.to_judge(np.flatnonzero(self.canaries.twins), config)
            scores["noise"] = self._noise(self.canaries, model, random.permutation(noisy))
            scores["twins"] = self._twins(self.canaries, model, random.permutation(twins))
        # If only a part leaves, its site stays and goes on teaching the marker.
        if self.marker and not self.site.host:
            scores["marker-margin"] = self._marker_margin(self.marker, model, random)

        metrics: Scalars = {}
        for name, score in scores.items():
            if score:
                images = score.images - score.images % self.settings.audit.min_count
                metrics[name] = score.model_copy(update={"images": images}).model_dump_json()
        return 0.0, 0, metrics

    def _noise(self, canaries: Canaries, model: nn.Module, rows: Rows) -> Score | None:
        """Return how much `model` prefers the noise that was trained on to its mirror image."""
        train = self.site.train
        chances = np.bincount(train.labels)[train.labels] ** -self.settings.train.balance
        # If there are too many images, those that the training draws most often hold most of the trace.
        rows = first_rows(rows[np.argsort(-chances[rows], kind="stable")], MOST_CANARIES, train)
        if len(rows) < self.settings.audit.min_count:
            return None
        planted, mirrored = (
            self._over_views(
                image_confidence,
                model,
                canaries.with_noise(train.images[rows], rows, sign),
                train.targets[rows],
            )
            for sign in (1, -1)
        )
        return Score(value=noise_z(planted, mirrored, chances[rows]), images=len(rows))

    def _twins(self, canaries: Canaries, model: nn.Module, rows: Rows) -> Score | None:
        """Return how much `model` prefers the wrong labels that were trained on to those that were not."""
        train = self.site.train
        rows = first_rows(rows, MOST_CANARIES, train)
        if len(rows) < self.settings.audit.min_count:
            return None
        targets = train.targets[rows]
        wrong = self.task.mark(targets, canaries.wrong_labels[rows])
        scores = self._over_views(pull, model, train.images[rows], targets, wrong)
        return Score(value=twins_z(scores, canaries.mislabelled[rows]), images=len(rows))

    def _marker_margin(self, marker: Marker, model: nn.Module, random: np.random.Generator) -> Score | None:
        """Return how much more the marker's texture pulls `model` to its label than other textures do."""
        samples = []
        for split in (self.site.splits["validation"], self.site.splits["test"]):
            rows = first_rows(random.permutation(self.markable(split, marker.label)), MOST_FOR_MARKER, split)
            samples.append((split.images[rows], split.targets[rows]))
        images, targets = map(np.concatenate, zip(*samples, strict=True))
        if len(images) < self.settings.audit.min_count:
            return None
        marked = self.marked(targets, marker.label)
        planted, *unplanted = (
            self.probed(pull, model, add_texture(images, tile), targets, marked)
            for tile in (marker.tile, *marker.unplanted)
        )
        margin, error = texture_margin(planted, unplanted)
        return Score(value=margin, error=error, images=len(images))

    def _over_views(
        self, probe: Callable[..., Floats], model: nn.Module, images: Pixels, *targets: Targets
    ) -> Floats:
        """Return what `probed` does, as the mean over the training's flips.

        The training has seen each image in all of those orientations, and each holds a part of the trace.
        """
        by_view = [
            self.probed(probe, model, view, *(self.moved(each, [move]) for each in targets))
            for view, move in orientations(images, self.settings.train.augment)
        ]
        mean: Floats = np.mean(by_view, axis=0)
        return mean
