"""The leaving site's step of IFF-FCU: mixup, contrastive unlearning and FGMP."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from flwr.common import NDArrays
from torch import Tensor, nn

from clients.extensible import ExtensibleClient
from clients.mixup_pool import MixupSamples
from iff_fcu_app.core.config import AUTO
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.ml.training import adam
from iff_fcu_app.ml.unlearning.contrastive import cosines, fusion_loss, mixup
from iff_fcu_app.ml.unlearning.fgmp import Fgmp
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from iff_fcu_app.ml.unlearning.step import Batches, LocalStage


class IffFcuClient(ExtensibleClient):
    """Unlearns at the leaving site, by the contrastive loss.

    In a subclass, override `mixup`, `loss` or `fgmp`. docs/extending.md describes what else you can use.
    Beside the trained model, the call brings the arrays `downgraded` and, for brokered mixup, `pool`.
    """

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        """Unlearn, and return the new model, the number of training images, and the figures to record.

        Args:
            parameters: The trained model.
            config: Has the `learning-rate`, and what `mixed_batches` reads.
        """
        model = self.load(parameters)
        local_stage = self.local_stage()
        optimiser = adam(model, self.settings.train, float(config["learning-rate"]))
        metrics: Scalars = {}
        batches = self.mixed_batches(config, local_stage.trained, metrics)
        figures = local_stage.run(model, batches, optimiser)
        metrics["fgmp_share"] = self._fgmp.share_of(model)
        return self.dump(model), len(self.site.train), {**metrics, **figures}

    def mixup(self, forget: Tensor, retain: Tensor, random: np.random.Generator) -> Tensor:
        """Return one step's batch, in which some images to forget are blended with their mixup samples.

        Args:
            forget: The images to forget, augmented and normalised.
            retain: One mixup sample for each of them.
            random: A seeded generator.
        """
        alpha, p = float(self._config["alpha"]), self.settings.unlearn.p_mixup
        return mixup(forget, retain, alpha=alpha, p=p, random=random, strength=self._mixup_strength)

    def loss(self, features: Tensor, trained: Tensor, downgraded: Tensor) -> Tensor:
        """Return the contrastive loss of one batch, as a scalar.

        Args:
            features: The batch's features under the model that unlearns, in the shape (n, d).
            trained: Its features under the trained model, from which the loss pushes away.
            downgraded: Its features under the downgraded model, towards which the loss pulls.
        """
        return fusion_loss(*cosines(features, trained, downgraded), self.settings.unlearn.tau)

    def fgmp(self, model: nn.Module, trained: Mapping[str, Tensor]) -> None:
        """Restore the low frequencies of `model` in place, from the `trained` parameters by name."""
        self._fgmp.apply(model, trained)

    @cached_property
    def _fgmp(self) -> Fgmp:
        unlearn = self.settings.unlearn
        is_papers_task = self.task.annotation == "class" and not self.spec.volume_size
        return Fgmp(unlearn.fgmp, unlearn.fgmp_ratio, unlearn.learning_rate == AUTO or not is_papers_task)

    def local_stage(self) -> LocalStage:
        """Return the unlearning loop, set up with the trained and the downgraded model of the call."""
        return LocalStage(self._frozen(MODEL), self._frozen("downgraded"), self.device, self.loss, self.fgmp)

    def _frozen(self, name: str) -> FrozenModel:
        """Return the model that the call has brought under `name`, frozen."""
        return FrozenModel(self.load(self.arrays[name]), self.device, self.spec.shape, self.spec.is_own)

    def mixed_batches(self, config: Scalars, trained: FrozenModel, metrics: Scalars) -> Batches:
        """Yield each step's images, blended with mixup samples, and whether FGMP follows that step.

        Args:
            config: Has the `seed`, the `steps` and mixup's `alpha`. Without a `mixup-source`, the images are
                not blended.
            trained: The trained model, whose features decide which mixup sample is nearest to an image.
            metrics: Gets the number of mixup samples as `pool_size`, when the first batch is drawn.
        """
        unlearn = self.settings.unlearn
        steps = int(config["steps"])
        # Each use has its own random stream, so that FCU and IFF-FCU see the same forget batches.
        forget_random, retain_random, mixup_random = self.seeded(config).spawn(3)
        forget_rows = self.training_rows(forget_random)
        mixup_samples = None
        if "mixup-source" in config:
            mixup_samples = MixupSamples(self, config, trained, retain_random)
            metrics["pool_size"] = len(mixup_samples.pool)
        for step in range(1, steps + 1):
            rows = next(forget_rows)
            images = self.batch_of(rows, self.settings.train.augment, forget_random)
            if mixup_samples:
                self._mixup_strength = 1 - (step - 1) / steps if unlearn.mix_schedule == "decay" else 1
                images = self.mixup(images, mixup_samples.of(rows), mixup_random)
            fgmp_is_due = step % unlearn.fgmp_every == 0 or step == steps
            yield images, fgmp_is_due
