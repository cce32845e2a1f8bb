"""The server's side of IFF-FCU (arXiv 2605.26715). docs/methods.md gives the formulas."""

import json
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from iff_fcu_app.core import events
from iff_fcu_app.core.config import AUTO, Settings
from iff_fcu_app.core.messages import Scalars, to_record, view_of
from iff_fcu_app.core.weights import Weights, add_scaled
from strategies.projected import ProjectedMethod
from strategies.recovery_budget import FORWARD
from strategies.transport.consent import pool_counts

UNLEARN_CLIENT = "clients.iff_fcu:UnlearnClient"
PROJECTED_UNLEARN_CLIENT = "clients.iff_fcu:ProjectedUnlearnClient"
SHARE_IMAGES_CLIENT = "clients.share_images:ShareImagesClient"

# What unlearn.alpha = auto tries: the paper's default, the paper's best value, and its largest.
ALPHAS = (0.2, 0.7, 2)

# With an automatic strength, the leaving site's projected steps only find a direction.
PROJECTED_RATE = 0.01  # the learning rate of those steps
PROJECTED_SHARE = 0.01  # their number, as a share of the steps that retraining would take
FEWEST_STEPS = 10
STRENGTHS = (1 / 4, 1, 4, 16)  # the factors on that direction that the search then tries


class IffFcu(ProjectedMethod):
    """Has the leaving site unlearn by a contrastive loss, on blends of its images and mixup samples.

    If `unlearn.learning-rate` is a number, this is the paper's form of the method. If it is `auto`, the
    site's change goes through the null-space projection, and a search finds its strength. The method has no
    `Options`, because its settings are under `unlearn`.
    """

    needs = ("leaving-site",)
    ablations: ClassVar[Sequence[str]] = ("unlearn.alpha=0.2,0.5,0.7,2", "unlearn.p-mixup=0.25,0.5,0.75,1")

    @classmethod
    def needs_under(cls, settings: Settings) -> set[str]:
        """Return the usual needs, and also public images if `settings` take the mixup samples from them."""
        # A deployed site names its own folder of public images.
        if cls.mixup_source(settings) == "public" and not settings.deployed:
            return {*cls.needs, "public-data"}
        return set(cls.needs)

    @classmethod
    def depends_on(cls, key: str, settings: Settings) -> bool:
        """Count the `key` unlearn.drift only if `settings` ask for the search for a strength."""
        if key == "unlearn.drift":
            return settings.unlearn.learning_rate == AUTO
        return super().depends_on(key, settings)

    @classmethod
    def mixup_source(cls, settings: Settings) -> str | None:
        """Return `unlearn.retain-source`, or None if `settings` turn mixup off."""
        return settings.unlearn.retain_source if settings.unlearn.p_mixup > 0 else None

    @property
    def gentle_recovery(self) -> bool:
        """Whether the strength is automatic, which leaves the remaining sites' answers nearly unchanged."""
        return self.settings.unlearn.learning_rate == AUTO

    def forget(self, weights: Weights) -> Weights:
        """Have the leaving site unlearn from `weights` once for each alpha, and return the best model."""
        self.report(0, 1)
        unlearn = self.settings.unlearn
        arrays = {"downgraded": to_record(self.initial)}
        config = self.seed("unlearn", self.leaving) | {
            "learning-rate": unlearn.learning_rate,
            "steps": unlearn.steps,
        }
        if unlearn.learning_rate == AUTO:
            # BatchNorm's statistics are about to lose the leaving site, so its steps must not rely on them.
            weights = self.recalibrate(weights)
            arrays["projections"] = to_record(self.projections(weights))
            config |= {"learning-rate": PROJECTED_RATE, "steps": self._projected_steps()}
        if self.mixes():
            config["mixup-source"] = unlearn.retain_source
            if unlearn.retain_source == "brokered":
                arrays["pool"] = to_record({"images": self.collect_mixup_samples()})
            elif unlearn.retain_source == "public":
                config["digests"] = json.dumps(sorted(self._context.digests))

        candidates = [self._unlearn(weights, config | {"alpha": alpha}, arrays) for alpha in self._alphas()]
        model, details = candidates[0]
        if len(candidates) > 1:
            model, details = max(candidates, key=lambda candidate: self._selectivity(weights, candidate[0]))
            events.note(f"unlearn.alpha = {details['alpha']:g} is the most selective.")
        self.details |= details
        self.report(1, 1)
        return model

    def _projected_steps(self) -> int:
        """Return the number of steps that the leaving site takes if the strength is automatic."""
        train = self.settings.train
        steps = round(PROJECTED_SHARE * train.rounds * train.local_steps * len(self.sites))
        return min(self.settings.unlearn.steps, max(FEWEST_STEPS, steps))

    def _alphas(self) -> Sequence[float]:
        """Return the values of mixup's alpha to try."""
        alpha = self.settings.unlearn.alpha
        if alpha != AUTO:
            return (alpha,)
        if self.mixes():
            return ALPHAS
        return ALPHAS[:1]  # without mixup, alpha has no effect

    def _unlearn(
        self, weights: Weights, config: Scalars, arrays: dict[str, ArrayRecord]
    ) -> tuple[Weights, dict[str, float]]:
        """Have the leaving site unlearn once, and return the new model with the figures to record."""
        is_projected = "projections" in arrays
        client = PROJECTED_UNLEARN_CLIENT if is_projected else UNLEARN_CLIENT
        call = self.message(self.leaving, "train", client, config, model=to_record(weights), **arrays)
        reply = self.federation.exchange([call], weights)[self.leaving]
        # Each step also runs the trained and the downgraded model forward.
        self.spend(int(config["steps"]) * (1 + 2 * FORWARD))
        model = reply.weights
        details = {name: float(value) for name, value in reply.metrics.items()}
        details["steps"] = float(config["steps"])
        if self.mixes():
            details["alpha"] = float(config["alpha"])
        if is_projected:
            change = {name: model[name] - weights[name] for name in view_of(arrays["projections"])}
            details["strength"] = self.search(weights, change, STRENGTHS)
            model = add_scaled(weights, change, details["strength"])
        return model, details

    def _selectivity(self, weights: Weights, model: Weights) -> float:
        """Return the drift from `weights` to `model` at the leaving site, over that at the other sites."""
        change = {name: np.asarray(model[name] - weights[name]) for name in self.trainable}
        (leaving_drift,) = self.drifts(weights, change, [1], [self.leaving])
        (remaining_drift,) = self.drifts(weights, change, [1], self.sites)
        return leaving_drift / remaining_drift if remaining_drift > 0 else 0

    def mixes(self) -> bool:
        """Return whether this request uses mixup."""
        return self.mixup_source(self.settings) is not None

    def collect_mixup_samples(self) -> NDArray[np.uint8]:
        """Return training images from the remaining sites, in proportion to the sites' sizes.

        These are the brokered images. They must never be written to disk.
        """
        counts = pool_counts(self.federation, self.settings, self.sites)
        pool_size = self.settings.unlearn.pool_size
        total = sum(counts.values())
        if pool_size > total:
            events.note(
                f"unlearn.pool-size = {pool_size}, but only {total} images remain. The pool holds them all."
            )
        replies = self.federation.exchange(
            self.message(site, "query", SHARE_IMAGES_CLIENT, self.seed("pool", site) | {"count": count})
            for site, count in counts.items()
        )
        pixels = b"".join(bytes(reply.metrics["images"]) for reply in replies.values())  # type: ignore[arg-type]
        side = self.settings.data.image_size
        return np.frombuffer(pixels, dtype=np.uint8).reshape(total, side, side, 3)
