"""The leaving site's step of IFF-FCU: mixup, contrastive unlearning and FGMP."""

from flwr.common import NDArrays

from clients.mixup_pool import MixupSamples
from clients.site import SiteClient
from iff_fcu_app.core.config import AUTO
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.ml.training import adam
from iff_fcu_app.ml.unlearning.contrastive import mixup
from iff_fcu_app.ml.unlearning.fgmp import Fgmp
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from iff_fcu_app.ml.unlearning.step import Batches, LocalStage


class UnlearnClient(SiteClient):
    """Unlearns at the leaving site, by the contrastive loss.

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
        metrics["fgmp_share"] = local_stage.fgmp.share_of(model)
        return self.dump(model), len(self.site.train), {**metrics, **figures}

    def local_stage(self) -> LocalStage:
        """Return the unlearning loop, set up with the trained and the downgraded model of the call."""
        unlearn = self.settings.unlearn
        return LocalStage(
            trained=self._frozen(MODEL),
            downgraded=self._frozen("downgraded"),
            device=self.device,
            tau=unlearn.tau,
            fgmp=Fgmp(unlearn.fgmp, unlearn.fgmp_ratio, every_kernel=unlearn.learning_rate == AUTO),
        )

    def _frozen(self, name: str) -> FrozenModel:
        """Return the model that the call has brought under `name`, frozen."""
        return FrozenModel(self.load(self.arrays[name]), self.device, self.spec.image_size, self.spec.is_own)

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
                images = mixup(
                    images,
                    mixup_samples.of(rows),
                    alpha=float(config["alpha"]),
                    p=unlearn.p_mixup,
                    random=mixup_random,
                    strength=1 - (step - 1) / steps if unlearn.mix_schedule == "decay" else 1,
                )
            fgmp_is_due = step % unlearn.fgmp_every == 0 or step == steps
            yield images, fgmp_is_due
