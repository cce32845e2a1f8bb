"""The leaving site's step of IFF-FCU: mixup, contrastive unlearning and FGMP."""

from collections.abc import Iterator

import torch
from flwr.common import NDArrays
from torch import Tensor, nn

from clients.partners import Partners
from clients.site import SiteClient
from iff_fcu_app.core import fgmp
from iff_fcu_app.core.contrastive import cosines, denial_loss, fusion_loss, mixup
from iff_fcu_app.core.guard import filtered
from iff_fcu_app.core.messages import Scalars
from iff_fcu_app.core.models import features, features_and_logits
from iff_fcu_app.core.training import adam

FGMP_RULES = {"paper": fgmp.preserve_memory, "released": fgmp.preserve_memory_as_released}
DENIAL = 0.2  # its weight in the guarded step's loss


class UnlearnClient(SiteClient):
    """As in the paper."""

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model = self.load(parameters).train()
        trained, downgraded = self.load(parameters).eval(), self.load(self.arrays["downgraded"]).eval()
        optimiser = adam(model, self.settings.train, float(config["learning-rate"]))
        metrics = Scalars()
        for images, fgmp_is_due in self.mixed_batches(config, trained, metrics):
            with self.device.autocast():
                with torch.no_grad():
                    anchors = features(trained, images), features(downgraded, images)
                z = features(model, images)
            similarities = cosines(z, *anchors)
            loss = fusion_loss(*similarities, self.settings.unlearn.tau)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if fgmp_is_due:
                self.preserve_memory(model, trained)

        # BatchNorm's running statistics now describe this site's images, so they stay here.
        for buffer, original in zip(model.buffers(), trained.buffers(), strict=True):
            buffer.copy_(original)
        return self.dump(model), len(self.site.train), metrics | _of_last_batch(loss, *similarities)

    def mixed_batches(
        self, config: Scalars, trained: nn.Module, metrics: Scalars
    ) -> Iterator[tuple[Tensor, bool]]:
        """Each step's images, and whether FGMP follows it."""
        options, augment, steps = self.settings.unlearn, self.settings.train.augment, int(config["steps"])
        # One stream each, so that FCU and IFF-FCU see the same forget batches.
        for_forget, for_retain, for_mixup = self.seeded(config).spawn(3)
        forget = self.training_rows(for_forget)
        if partners := Partners(self, config, trained, for_retain) if "partners" in config else None:
            metrics["pool_size"] = len(partners.pool)
        for step in range(1, steps + 1):
            images = self.batcher.augmented(self.as_trained(rows := next(forget)), augment, for_forget)
            if partners:
                images = mixup(
                    images,
                    partners.of(rows),
                    alpha=float(config["alpha"]),
                    p=options.p_mixup,
                    random=for_mixup,
                    strength=1 - (step - 1) / steps if options.mix_schedule == "decay" else 1,
                )
            yield images, step % options.fgmp_every == 0 or step == steps

    def preserve_memory(self, model: nn.Module, trained: nn.Module) -> None:
        FGMP_RULES[self.settings.unlearn.fgmp](model, trained, self.settings.unlearn.fgmp_ratio)


class GuardedUnlearnClient(UnlearnClient):
    """Adam and FGMP work on a free copy. The model takes only what the filters pass of its change."""

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        model, free, trained = (self.load(parameters).eval() for _ in range(3))
        downgraded = self.load(self.arrays["downgraded"]).eval()
        kernels = [
            (
                torch.from_numpy(array).to(self.device.target),
                *(each.get_parameter(name) for each in (model, free, trained)),
            )
            for name, _ in model.named_parameters()  # which names a shared one only once
            if (array := self.arrays["filters"].get(name)) is not None
        ]
        optimiser = torch.optim.Adam([kernel[2] for kernel in kernels], float(config["learning-rate"]))
        metrics = Scalars()
        for images, fgmp_is_due in self.mixed_batches(config, trained, metrics):
            with self.device.autocast():
                with torch.no_grad():
                    z_trained, answers = features_and_logits(trained, images)
                    z_downgraded = features(downgraded, images)
                z, logits = features_and_logits(model, images)
            similarities = cosines(z, z_trained, z_downgraded)
            loss = fusion_loss(*similarities, self.settings.unlearn.tau)
            loss = loss + DENIAL * denial_loss(logits.float(), answers.argmax(1))
            gradients = torch.autograd.grad(loss, [kernel[1] for kernel in kernels], materialize_grads=True)
            with torch.no_grad():
                for (matrix, _, own, _), gradient in zip(kernels, gradients, strict=True):
                    own.grad = filtered(gradient, matrix)
                optimiser.step()
                if fgmp_is_due:
                    self.preserve_memory(free, trained)
                for matrix, weight, own, start in kernels:
                    weight.copy_(start + filtered(own - start, matrix))
        return self.dump(model), len(self.site.train), metrics | _of_last_batch(loss, *similarities)


def _of_last_batch(loss: Tensor, to_trained: Tensor, to_downgraded: Tensor) -> Scalars:
    return {
        "loss": loss.item(),
        "cosine_to_trained": to_trained.mean().item(),
        "cosine_to_downgraded": to_downgraded.mean().item(),
    }
