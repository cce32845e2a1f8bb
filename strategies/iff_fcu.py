"""IFF-FCU (arXiv 2605.26715). docs/methods.md has the paper's form and the automatic one."""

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

ALPHAS = (0.2, 0.7, 2)  # the paper's default, its peak, and its largest
# The guarded step finds a direction, and the search then scales it.
PROJECTED_RATE, PROJECTED_SHARE, FEWEST_STEPS = 0.01, 0.01, 10  # the share is of Retrain's steps
STRENGTHS = (1 / 4, 1, 4, 16)


class IffFcu(ProjectedMethod):
    needs = ("leaving-site",)
    ablations: ClassVar[Sequence[str]] = ("unlearn.alpha=0.2,0.5,0.7,2", "unlearn.p-mixup=0.25,0.5,0.75,1")

    @classmethod
    def needs_under(cls, settings: Settings) -> set[str]:
        # A deployed site names its own folder of public images.
        if cls.mixup_source(settings) == "public" and not settings.deployed:
            return {*cls.needs, "public-data"}
        return set(cls.needs)

    @classmethod
    def depends_on(cls, key: str, settings: Settings) -> bool:
        if key == "unlearn.drift":  # only the search for a strength reads it
            return settings.unlearn.learning_rate == AUTO
        return super().depends_on(key, settings)

    @classmethod
    def mixup_source(cls, settings: Settings) -> str | None:
        return settings.unlearn.retain_source if settings.unlearn.p_mixup > 0 else None

    @property
    def gentle_recovery(self) -> bool:
        return self.settings.unlearn.learning_rate == AUTO

    def forget(self, weights: Weights) -> Weights:
        self.report(0, 1)
        options, train = self.settings.unlearn, self.settings.train
        arrays = {"downgraded": to_record(self.initial)}
        config = self.seed("unlearn", self.leaving) | {
            "learning-rate": options.learning_rate,
            "steps": options.steps,
        }
        if options.learning_rate == AUTO:
            # The site's own statistics are about to go, and the step must not lean on them.
            weights = self.recalibrate(weights)
            arrays["projections"] = to_record(self.projections(weights))
            steps = round(PROJECTED_SHARE * train.rounds * train.local_steps * len(self.sites))
            config |= {"learning-rate": PROJECTED_RATE, "steps": min(options.steps, max(FEWEST_STEPS, steps))}
        if self.mixes():
            config["mixup-source"] = options.retain_source
        if config.get("mixup-source") == "brokered":
            arrays["pool"] = to_record({"images": self.collect_mixup_samples()})
        elif config.get("mixup-source") == "public":
            config["digests"] = json.dumps(sorted(self._context.digests))

        alphas = (options.alpha,) if options.alpha != AUTO else ALPHAS if self.mixes() else ALPHAS[:1]
        tried = [self._step(weights, config | {"alpha": alpha}, arrays) for alpha in alphas]
        model, details = tried[0]
        if tried[1:]:
            model, details = max(tried, key=lambda each: self._selectivity(weights, each[0]))
            events.note(f"unlearn.alpha = {details['alpha']:g} is the most selective.")
        self.details |= details
        self.report(1, 1)
        return model

    def _step(
        self, weights: Weights, config: Scalars, arrays: dict[str, ArrayRecord]
    ) -> tuple[Weights, dict[str, float]]:
        client = f"clients.iff_fcu:{'Projected' * ('projections' in arrays)}UnlearnClient"
        call = self.message(self.leaving, "train", client, config, model=to_record(weights), **arrays)
        replies = self.federation.exchange([call], weights)
        self.spend(int(config["steps"]) * (1 + 2 * FORWARD))
        model = replies[self.leaving].weights
        details = {name: float(value) for name, value in replies[self.leaving].metrics.items()}
        details |= {key: float(config[key]) for key in ("steps", *["alpha"] * self.mixes())}
        if "projections" in arrays:
            change = {name: model[name] - weights[name] for name in view_of(arrays["projections"])}
            details["strength"] = self.search(weights, change, STRENGTHS)
            model = add_scaled(weights, change, details["strength"])
        return model, details

    def _selectivity(self, weights: Weights, model: Weights) -> float:
        """How far the leaving site's answers move, for each unit that the others' do."""
        change = {name: np.asarray(model[name] - weights[name]) for name in self.trainable}
        (own,), (others,) = (self.drifts(weights, change, [1], each) for each in ([self.leaving], self.sites))
        return own / others if others > 0 else 0

    def mixes(self) -> bool:
        return self.mixup_source(self.settings) is not None

    def collect_mixup_samples(self) -> NDArray[np.uint8]:
        """Retain images from the remaining sites, in proportion to their sizes. Never written down."""
        counts, size = (
            pool_counts(self.federation, self.settings, self.sites),
            self.settings.unlearn.pool_size,
        )
        if size > (total := sum(counts.values())):
            events.note(
                f"unlearn.pool-size = {size}, but only {total} images remain. The pool holds them all."
            )
        replies = self.federation.exchange(
            self.message(
                site,
                "query",
                "clients.share_images:ShareImagesClient",
                self.seed("pool", site) | {"count": count},
            )
            for site, count in counts.items()
        )
        pixels = b"".join(bytes(reply.metrics["images"]) for reply in replies.values())  # type: ignore[arg-type]
        side = self.settings.data.image_size
        return np.frombuffer(pixels, dtype=np.uint8).reshape(total, side, side, 3)
