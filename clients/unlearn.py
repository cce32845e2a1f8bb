"""The leaving site's step of IFF-FCU: mixup, contrastive unlearning and FGMP."""

import torch
from flwr.common import NDArrays

from clients.partners import Partners
from clients.site import SiteClient
from iff_fcu_app.core import fgmp
from iff_fcu_app.core.contrastive import cosines, fusion_loss, mixup
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.models import features
from iff_fcu_app.core.training import adam

FGMP_RULES = {"paper": fgmp.preserve_memory, "released": fgmp.preserve_memory_as_released}


class UnlearnClient(SiteClient):
    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        options, augment = self.settings.unlearn, self.settings.train.augment
        model = self.load(parameters).train()
        trained, downgraded = self.load(parameters).eval(), self.load(self.arrays["downgraded"]).eval()
        optimiser = adam(model, self.settings.train, options.learning_rate)

        # One stream each, so that FCU and IFF-FCU see the same forget batches.
        for_forget, for_retain, for_mixup = self.seeded(config).spawn(3)
        forget = self.training_rows(for_forget)
        partners = Partners(self, config, trained, for_retain) if "partners" in config else None

        for step in range(1, options.steps + 1):
            images = self.batcher.augmented(self.as_trained(rows := next(forget)), augment, for_forget)
            if partners:
                strength = 1 - (step - 1) / options.steps if options.mix_schedule == "decay" else 1
                images = mixup(
                    images,
                    partners.of(rows),
                    alpha=options.alpha,
                    p=options.p_mixup,
                    random=for_mixup,
                    strength=strength,
                )
            with self.device.autocast():
                with torch.no_grad():
                    anchors = features(trained, images), features(downgraded, images)
                z = features(model, images)
            to_trained, to_downgraded = cosines(z, *anchors)
            loss = fusion_loss(to_trained, to_downgraded, options.tau)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if step % options.fgmp_every == 0 or step == options.steps:
                FGMP_RULES[options.fgmp](model, trained, options.fgmp_ratio)

        # BatchNorm's running statistics now describe this site's images, so they stay here.
        for buffer, original in zip(model.buffers(), trained.buffers(), strict=True):
            buffer.copy_(original)
        metrics: Scalars = {
            "loss": loss.item(),
            "cosine_to_trained": to_trained.mean().item(),
            "cosine_to_downgraded": to_downgraded.mean().item(),
        }
        if partners:
            metrics["pool_size"] = len(partners.pool)
        return self.dump(model), len(self.site.train), metrics
