"""The leaving site's step of IFF-FCU: mixup, contrastive unlearning and FGMP."""

import torch
from flwr.common import NDArrays

from clients.mixup_pool import MixupSamples
from clients.site import SiteClient
from iff_fcu_app.core.messages import MODEL, Scalars
from iff_fcu_app.ml.training import adam
from iff_fcu_app.ml.unlearning import fgmp
from iff_fcu_app.ml.unlearning.contrastive import mixup
from iff_fcu_app.ml.unlearning.frozen import FrozenModel
from iff_fcu_app.ml.unlearning.step import Batches, LocalStage

FGMP_RULES = {"paper": fgmp.preserve_memory, "released": fgmp.preserve_memory_as_released}


class UnlearnClient(SiteClient):
    """As in the paper."""

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model, local_stage, metrics = self.load(parameters), self.local_stage(), Scalars()
        optimiser = adam(model, self.settings.train, float(config["learning-rate"]))
        figures = local_stage.run_as_published(
            model, self.mixed_batches(config, local_stage.trained, metrics), optimiser
        )
        return self.dump(model), len(self.site.train), {**metrics, **figures}

    def local_stage(self) -> LocalStage:
        trained, downgraded = (
            FrozenModel(self.load(self.arrays[name]), self.device, self.spec.image_size, self.spec.is_own)
            for name in (MODEL, "downgraded")
        )
        options = self.settings.unlearn
        return LocalStage(
            trained, downgraded, self.device, options.tau, FGMP_RULES[options.fgmp], options.fgmp_ratio
        )

    def mixed_batches(self, config: Scalars, trained: FrozenModel, metrics: Scalars) -> Batches:
        options, augment, steps = self.settings.unlearn, self.settings.train.augment, int(config["steps"])
        # One stream each, so that FCU and IFF-FCU see the same forget batches.
        for_forget, for_retain, for_mixup = self.seeded(config).spawn(3)
        forget = self.training_rows(for_forget)
        if (
            mixup_samples := MixupSamples(self, config, trained, for_retain)
            if "mixup-source" in config
            else None
        ):
            metrics["pool_size"] = len(mixup_samples.pool)
        for step in range(1, steps + 1):
            images = self.batch_of(rows := next(forget), augment, for_forget)
            if mixup_samples:
                images = mixup(
                    images,
                    mixup_samples.of(rows),
                    alpha=float(config["alpha"]),
                    p=options.p_mixup,
                    random=for_mixup,
                    strength=1 - (step - 1) / steps if options.mix_schedule == "decay" else 1,
                )
            yield images, step % options.fgmp_every == 0 or step == steps


class ProjectedUnlearnClient(UnlearnClient):
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model, free, local_stage, metrics = (
            self.load(parameters),
            self.load(parameters),
            self.local_stage(),
            Scalars(),
        )
        projections = {
            n: torch.from_numpy(a).to(self.device.target) for n, a in self.arrays["projections"].items()
        }
        batches = self.mixed_batches(config, local_stage.trained, metrics)
        figures = local_stage.run_projected(model, free, batches, projections, float(config["learning-rate"]))
        return self.dump(model), len(self.site.train), {**metrics, **figures}
