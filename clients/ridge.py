"""A site's side of a run with a frozen backbone: it computes its features once, and returns sums."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from flwr.common import NDArrays

from clients.site import SiteClient
from iff_fcu_app.core.arrays import Pixels, Rows, Targets
from iff_fcu_app.core.frozen import WEIGHT, sums_source
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.ml import ridge

STEP = 32  # the images for each thread between two looks at the clock


class RidgeClient(SiteClient):
    """Sums over the site's images for a ridge head. No single image's features leave the site."""

    names_in_reply = ("cross", "gram", "source")

    def get_properties(self, config: Scalars) -> Scalars:
        """Compute features for a while, so that the server can show progress and no call takes long.

        Args:
            config: Has the number of images that are `done`, and the `seconds` after which to answer.

        Returns:
            The number of images that are `done`, and their `total`. The answer is empty if the site has to be
            sent the backbone first.
        """
        if not self.frozen_backbone.is_here:
            return {}
        sources: list[tuple[int, Callable[[Rows], Pixels]]] = [
            (len(split), split.images.__getitem__) for split in self.site.splits.values()
        ]
        if self.marker or self.canaries:
            sources.append((len(self.site.train), self.as_trained))
        total = sum(size for size, _ in sources)
        # A count is enough, since any image that is missing after all is computed when it is needed.
        if self.spec.dense or len(self.frozen_backbone.feature_cache()) >= total:
            return {"done": total, "total": total}

        done, step = int(config["done"]), STEP * torch.get_num_threads()
        deadline = time.monotonic() + float(config["seconds"])

        def steps(skipped: int) -> Iterator[Pixels]:
            for size, images_at in sources:
                for start in range(max(0, skipped), size, step):
                    if time.monotonic() > deadline and done > int(config["done"]):
                        return
                    yield images_at(np.arange(start, min(start + step, size)))
                skipped -= size

        if float(config["seconds"]):
            for features in self.frozen_backbone.features(steps(done)):
                done += len(features)
        return {"done": done, "total": total}

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """Return the sums over the training images, the number of those images, and no metrics.

        The `parameters` give only the head's shape, and `config` is not used.
        """
        size = len(self.site.train)
        chunks = self._chunks(size, self.as_trained, self.targets_as_trained)
        shape = self.arrays[MODEL][WEIGHT].shape
        sums = ridge.site_sums(chunks, self._training_labels, shape, self.settings.train.balance)
        source = sums_source(self.site.record.digest, self.spec.frozen_digest)
        return [sums["cross"], sums["gram"], np.frombuffer(source, np.uint8)], size, {}

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Return a loss of 0, a number of validation images, and the `sums` for the temperature as JSON.

        The `parameters` have the solved head, and `config` is not used.
        """
        split = self.site.splits["validation"]
        chunks = self._chunks(len(split), split.images.__getitem__, split.targets.__getitem__)
        sums = ridge.validation_sums(chunks, self.arrays[MODEL], self.task.annotation == "findings")
        return 0.0, sums.images, {"sums": sums.model_dump_json()}

    def _chunks(
        self, size: int, images_at: Callable[[Rows], Pixels], targets_at: Callable[[Rows], Targets]
    ) -> Iterator[tuple[ridge.Inputs, ridge.Inputs]]:
        """Yield the head's inputs and its wanted outputs, for `size` images and their targets."""
        chunks = list(self.frozen_backbone.in_chunks(np.arange(size)))
        for rows, inputs in zip(
            chunks, self.frozen_backbone.head_inputs(map(images_at, chunks)), strict=True
        ):
            yield inputs, self.objective.wanted_outputs(torch.tensor(targets_at(rows))).numpy()
