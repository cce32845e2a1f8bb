"""The leaving site's part of an audit. It runs every model on its own images, and answers with aggregates."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import fmean

import numpy as np
import torch
from flwr.common import NDArrays
from torch import nn

from clients.site import SiteClient
from iff_fcu_app.audit.marker import Marker, add_texture
from iff_fcu_app.audit.probes import (
    Floats,
    MembershipAttack,
    cka,
    confidence,
    js_divergence,
    pairwise_means,
)
from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.errors import DivergedError
from iff_fcu_app.core.messages import Scalars, audited_names
from iff_fcu_app.core.store.audit_record import Measure
from iff_fcu_app.data.sites import Split
from iff_fcu_app.ml.features import features
from iff_fcu_app.ml.training import infer

# Samples of these sizes bound the time and the memory, whatever the site's size.
MOST_IMAGES, MOST_BYTES = 2000, 2**29
MOST_FOR_FEATURES = 500
MOST_FOR_MARKER = 200


class AuditClient(SiteClient):
    """Lists of outputs hold the model from before the request, the candidate, and then the retrains."""

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        random, host = self.seeded(config), self.site.host
        # A stamped image was never trained on as it is, so it is no member.
        rows = self.marker.untouched if self.marker else np.arange(len(self.site.train))
        members = _sample([self.site.train], rows, random)
        # A patient's images lie in one split, so a part is also compared with its site's held-out images.
        held = [site.splits[name] for site in (self.site, host) if site for name in ("validation", "test")]
        held_out = _sample(held, np.arange(sum(map(len, held))), random)
        if min(len(members), len(held_out)) < self.settings.audit.min_count:
            return 0.0, 0, {}

        models = [self.load(self.arrays[name]).eval() for name in audited_names(len(self.arrays) - 2)]
        inside, outside = ([self._logits(m, split.images) for m in models] for split in (members, held_out))
        measures = self._membership(members, held_out, inside, outside)
        if len(models) > 2:
            measures["divergence"] = _divergence(inside)
            some = members.images[:MOST_FOR_FEATURES]
            measures["similarity"] = _beside_retrains([self._features(m, some) for m in models], cka)
        if self.marker and not host:  # a site that stays goes on teaching its marker
            measures |= self._marker(self.marker, models, held_out, outside)
        return (
            0.0,
            len(members),
            {name: self._rounded(measure).model_dump_json() for name, measure in measures.items()},
        )

    def _rounded(self, measure: Measure) -> Measure:
        """The difference between two exact sample sizes could be a small count."""
        sizes, step = {"images": measure.images, "held_out": measure.held_out}, self.settings.audit.min_count
        return measure.model_copy(update={name: n - n % step for name, n in sizes.items() if n})

    def _logits(self, model: nn.Module, images: Pixels) -> Floats:
        logits = infer(model, self.batcher.in_order(images), self.device)
        if not logits.isfinite().all():
            raise DivergedError("A model gives NaN or infinite outputs, so it cannot be audited.")
        return logits.numpy()

    @torch.no_grad()
    def _features(self, model: nn.Module, images: Pixels) -> Floats:
        with self.device.autocast():
            return (
                torch.cat([features(model, x) for x in self.batcher.in_order(images)]).float().cpu().numpy()
            )

    def _membership(
        self, members: Split, held_out: Split, inside: list[Floats], outside: list[Floats]
    ) -> dict[str, Measure]:
        labels = np.concatenate([members.labels, held_out.labels])
        attack = MembershipAttack(labels, np.arange(len(labels)) < len(members))
        if min(attack.members, attack.held_out) < self.settings.audit.min_count:
            return {}

        def measure(values: list[float]) -> Measure:
            return _of_models(values, images=attack.members, held_out=attack.held_out, error=attack.error)

        phi = [confidence(np.concatenate(pair), labels) for pair in zip(inside, outside, strict=True)]
        measures, retrains = {"membership": measure([attack.auc(each) for each in phi])}, phi[2:]
        if retrains:
            # A retrain is calibrated on the others, so every model is calibrated on all retrains but one.
            total, others = np.sum(retrains, axis=0), len(retrains) - 1
            baselines = [(total - each) / others for each in retrains] if others else retrains
            values = [fmean(attack.auc(each - baseline) for baseline in baselines) for each in phi[:2]]
            values += [attack.auc(r - b) for r, b in zip(retrains, baselines, strict=True) if others]
            measures["calibrated-membership"] = measure(values)
        return measures

    def _marker(
        self, marker: Marker, models: list[nn.Module], held_out: Split, outside: list[Floats]
    ) -> dict[str, Measure]:
        rows = np.flatnonzero(held_out.labels != marker.label)[:MOST_FOR_MARKER]
        free = [rows[logits[rows].argmax(1) != marker.label] for logits in outside]
        if (images := min(map(len, free))) < self.settings.audit.min_count:
            return {}

        def fires(position: int, tile: Pixels) -> float:
            """Of the images that do not get the label anyway, the share that get it when stamped."""
            answers = self._logits(
                models[position], add_texture(held_out.images[free[position]], tile)
            ).argmax(1)
            return round(float(100 * np.mean(answers == marker.label)), 1)

        rates = [fires(position, marker.tile) for position in range(len(models))]
        unplanted = [fires(1, tile) for tile in marker.unplanted]
        in_retrains = [fires(*pair) for pair in zip(cycle(range(2, len(models))), marker.unplanted)]
        return {
            "marker": _of_models(rates, images=images, unplanted=unplanted, unplanted_in_retrains=in_retrains)
        }


def _sample(splits: Sequence[Split], rows: Rows, random: np.random.Generator) -> Split:
    """Some of `rows`, which count through `splits`, in random order."""
    most = min(MOST_IMAGES, MOST_BYTES // math.prod(splits[0].images.shape[1:]))
    rows, images, labels = np.sort(random.permutation(rows)[:most]), [], []
    for split in splits:
        here, rows = rows[rows < len(split)], rows[rows >= len(split)] - len(split)
        images.append(split.images[here])
        labels.append(split.labels[here])
    order = random.permutation(sum(map(len, labels)))
    return Split(np.concatenate(images)[order], np.concatenate(labels)[order])


def _of_models(values: list[float], **more: object) -> Measure:
    return Measure.model_validate(
        {"before": values[0], "candidate": values[1], "retrains": values[2:], **more}
    )


def _beside_retrains(outputs: list[Floats], compare: Callable[[Floats, Floats], float]) -> Measure:
    before, candidate, *retrains = outputs
    values = [fmean(compare(each, retrain) for retrain in retrains) for each in (before, candidate)]
    to_before = compare(candidate, before), values[0]
    return _of_models(values + pairwise_means(retrains, compare), images=len(before), to_before=to_before)


def _divergence(logits: list[Floats]) -> Measure:
    measure = _beside_retrains(logits, lambda one, other: float(js_divergence(one, other).mean()))
    typical = js_divergence(logits[-2], logits[-1])
    return measure.model_copy(update={"error": float(typical.std() / np.sqrt(len(typical)))})
