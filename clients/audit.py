"""The leaving site's part of an audit. It runs every model on its own images, and returns only aggregates."""

from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import fmean

import numpy as np
import torch
from flwr.common import NDArrays
from torch import nn

from clients.probe import ProbeClient, first_rows
from iff_fcu_app.audit.marker import Marker, add_texture
from iff_fcu_app.audit.probes import (
    Floats,
    MembershipAttack,
    cka,
    fires,
    image_confidence,
    js_divergence,
    pairwise_means,
    sampled_units,
)
from iff_fcu_app.core.arrays import Pixels, Rows
from iff_fcu_app.core.messages import Scalars, audited_names
from iff_fcu_app.core.store.audit_record import Measure
from iff_fcu_app.data.sites import Split
from iff_fcu_app.ml.features import features

# Samples of these sizes bound the time and the memory, whatever the site's size.
MOST_IMAGES = 2000
MOST_FOR_FEATURES = 500
MOST_FOR_MARKER = 200

# The places in every list of models, and of their outputs.
BEFORE = 0  # the model from before the request
CANDIDATE = 1  # the unlearned model
FIRST_RETRAIN = 2  # the retrains, if there are any, take the rest of the list


class AuditClient(ProbeClient):
    """Measures the traces of this site in the model from before a request, the candidate and the retrains.

    The site's training images are the members, and its validation and test images are the held-out images.
    """

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """Run the audit's probes on all models of the call.

        Args:
            parameters: Is not used. The candidate comes from `arrays`, as the other models do.
            config: Has the `seed` that chooses the images. With `steered`, the steering images and the
                validation images are left out, because the method has stopped on them.

        Returns:
            A loss of 0, the number of members that were used, and each `Measure` as JSON by its name. A
            measure that would rest on fewer than `audit.min-count` images is left out.
        """
        members, held_out = self._members_and_held_out(config)
        if min(len(members), len(held_out)) < self.settings.audit.min_count:
            return 0.0, 0, {}

        retrains = len(self.arrays) - FIRST_RETRAIN
        models = [self.load(self.arrays[name]).eval() for name in audited_names(retrains)]
        confidences, member_logits = [], []
        for model in models:
            of_members, logits = self._confidence_and_logits(model, members)
            of_held_out = self.probed(image_confidence, model, held_out.images, held_out.targets)
            confidences.append(np.concatenate([of_members, of_held_out]))
            member_logits.append(logits)
        measures = self._membership(members, held_out, confidences)
        if len(models) > FIRST_RETRAIN:
            measures["divergence"] = _divergence(member_logits)
        if len(models) > FIRST_RETRAIN and not self.spec.frozen:  # or else all have the same features
            images = members.images[:MOST_FOR_FEATURES]
            member_features = [self._features(model, images) for model in models]
            measures["similarity"] = _compare_with_retrains(member_features, cka)
        # If only a part leaves, its site stays and goes on teaching the marker.
        if self.marker and not self.site.host:
            measures |= self._marker(self.marker, models, held_out)
        metrics: Scalars = {
            name: self._rounded(measure).model_dump_json() for name, measure in measures.items()
        }
        return 0.0, len(members), metrics

    def _members_and_held_out(self, config: Scalars) -> tuple[Split, Split]:
        """Return a sample of the site's training images, and a sample of its held-out images."""
        random = self.seeded(config)
        members = _sample([self.site.train], self.to_judge(self.members, config), random)

        names = ("test",) if config.get("steered") else ("validation", "test")
        splits = [self.site.splits[name] for name in names]
        if self.site.host:
            # A patient's images lie in one split, so a part is also compared with its site's held-out images.
            splits += [self.site.host.splits[name] for name in names]
        held_out = _sample(splits, np.arange(sum(map(len, splits))), random)
        return members, held_out

    def _confidence_and_logits(self, model: nn.Module, split: Split) -> tuple[Floats, Floats]:
        """Return the confidence of `model` in each image of `split`, and the logits of a sample of units."""
        random = np.random.default_rng(0)  # so that every model gives the same units
        confidences, samples = [], []
        for logits, truth in self.units(model, split.images, split.targets):
            confidences.append(image_confidence(logits, truth))
            samples.append(np.take_along_axis(logits, sampled_units(truth, random)[:, :, None], axis=1))
        return np.concatenate(confidences), np.concatenate(samples)

    def _rounded(self, measure: Measure) -> Measure:
        """Return `measure` with its sample sizes rounded down to a multiple of `audit.min-count`.

        The difference between two exact sizes could reveal a small count.
        """
        step = self.settings.audit.min_count
        sizes = {"images": measure.images, "held_out": measure.held_out, "patients": measure.patients}
        # Fewer patients than that count as one, which reveals nothing and gives the widest error.
        rounded = {name: max(1, size - size % step) for name, size in sizes.items() if size}
        return measure.model_copy(update=rounded)

    @torch.no_grad()
    def _features(self, model: nn.Module, images: Pixels) -> Floats:
        """Return the features of `images` under `model`."""
        with self.device.autocast():
            batches = [features(model, batch) for batch in self.batcher.in_order(images)]
            return torch.cat(batches).float().cpu().numpy()

    def _membership(self, members: Split, held_out: Split, confidences: list[Floats]) -> dict[str, Measure]:
        """Return the measures of membership inference, given each model's `confidences` in both samples.

        With retrains, they include calibrated ones.
        """
        labels = np.concatenate([members.labels, held_out.labels])
        is_member = np.arange(len(labels)) < len(members)
        attack = MembershipAttack(labels, is_member, np.concatenate([members.groups, held_out.groups]))
        if attack.patients < self.settings.audit.min_count:
            return {}
        sizes = {"images": attack.members, "held_out": attack.held_out, "patients": attack.patients}
        # A model from elsewhere was trained on a split that is unknown, whatever today's is.
        randomised = self.site.drawn_splits and not self.settings.model.checkpoint

        aucs = [attack.auc(scores) for scores in confidences]
        measures = {"membership": _measure_of(aucs, error=attack.error, randomised=randomised, **sizes)}
        exposed = [attack.exposed(scores) for scores in confidences]
        if len(confidences) > FIRST_RETRAIN:
            aucs = _calibrated(attack.auc, confidences)
            measures["calibrated-membership"] = _measure_of(aucs, error=attack.error, **sizes)
        if len(confidences) > FIRST_RETRAIN + 1:
            exposed = _calibrated(attack.exposed, confidences)
        measures["most-exposed"] = _measure_of(exposed, error=attack.exposed_error, **sizes)
        return measures

    def _marker(self, marker: Marker, models: list[nn.Module], held_out: Split) -> dict[str, Measure]:
        """Return how often the marker fires in each model, and how often untaught textures do."""
        rows = self.markable(held_out, marker.label)[:MOST_FOR_MARKER]
        if len(rows) < self.settings.audit.min_count:
            return {}
        images, targets = held_out.images[rows], held_out.targets[rows]
        marked = self.marked(targets, marker.label)
        # For each model, the images that it does not answer as the marker teaches anyway.
        usable = [~self.probed(fires, model, images, targets, marked) for model in models]
        fewest = rows[min(usable, key=np.count_nonzero)]
        if len(fewest) < self.settings.audit.min_count:
            return {}

        def firing_rate(position: int, tile: Pixels) -> float:
            """Return the percentage of images in which `tile` fires, under the model at `position`."""
            own = usable[position]
            fired = self.probed(
                fires, models[position], add_texture(images[own], tile), targets[own], marked[own]
            )
            return round(float(100 * np.mean(fired)), 1)

        rates = [firing_rate(position, marker.tile) for position in range(len(models))]
        unplanted = [firing_rate(CANDIDATE, tile) for tile in marker.unplanted]
        # The retrains take turns, so that each texture is tried only once.
        retrain_positions = cycle(range(FIRST_RETRAIN, len(models)))
        in_retrains = [
            firing_rate(position, tile)
            for position, tile in zip(retrain_positions, marker.unplanted, strict=False)
        ]
        sizes = {"images": len(fewest), "patients": len(np.unique(held_out.groups[fewest]))}
        return {"marker": _measure_of(rates, unplanted=unplanted, unplanted_in_retrains=in_retrains, **sizes)}


def _calibrated(probe: Callable[[Floats], float], confidences: list[Floats]) -> list[float]:
    """Return each model's `probe` after the retrains' mean confidence in each image has been subtracted.

    A retrain can only be calibrated on the other retrains, so every model is calibrated on all retrains but
    one. A single retrain has no others, and gets no value.
    """
    retrains = confidences[FIRST_RETRAIN:]
    if len(retrains) == 1:
        references = retrains
    else:
        total = np.sum(retrains, axis=0)
        references = [(total - left_out) / (len(retrains) - 1) for left_out in retrains]

    values = []
    for scores in confidences[:FIRST_RETRAIN]:
        values.append(fmean(probe(scores - reference) for reference in references))
    if len(retrains) > 1:
        for scores, reference in zip(retrains, references, strict=True):
            values.append(probe(scores - reference))
    return values


def _sample(splits: Sequence[Split], rows: Rows, random: np.random.Generator) -> Split:
    """Return a bounded sample of `rows` in random order. The rows count through `splits` as if joined."""
    rows = first_rows(random.permutation(rows), MOST_IMAGES, splits[0])
    pieces = []
    for split in splits:
        own = rows[rows < len(split)]
        pieces.append((split.images[own], split.labels[own], split.groups[own], split.targets[own]))
        rows = rows[rows >= len(split)] - len(split)
    columns = list(map(np.concatenate, zip(*pieces, strict=True)))
    order = random.permutation(len(columns[0]))
    return Split(*(column[order] for column in columns))


def _measure_of(values: list[float], **fields: object) -> Measure:
    """Return a measure with one of the `values` for each model, and with the other `fields`."""
    by_model = {"before": values[BEFORE], "candidate": values[CANDIDATE], "retrains": values[FIRST_RETRAIN:]}
    return Measure.model_validate({**by_model, **fields})


def _compare_with_retrains(outputs: list[Floats], compare: Callable[[Floats, Floats], float]) -> Measure:
    """Return the mean of `compare` between each model's `outputs` and those of the (other) retrains."""
    before, candidate, *retrains = outputs
    before_to_retrains = fmean(compare(before, retrain) for retrain in retrains)
    candidate_to_retrains = fmean(compare(candidate, retrain) for retrain in retrains)
    to_before = (compare(candidate, before), before_to_retrains)
    values = [before_to_retrains, candidate_to_retrains, *pairwise_means(retrains, compare)]
    return _measure_of(values, images=len(before), to_before=to_before)


def _divergence(logits: list[Floats]) -> Measure:
    """Return the Jensen-Shannon divergence of each model's `logits` from those of the retrains."""
    measure = _compare_with_retrains(logits, lambda one, other: float(js_divergence(one, other).mean()))
    # The last two models stand for any pair in the estimate of the standard error.
    typical = js_divergence(logits[-2], logits[-1])
    return measure.model_copy(update={"error": float(typical.std() / np.sqrt(len(typical)))})
