"""Training with a frozen backbone: one round of sums, from which the server solves a ridge head.

The idea is that of Fed3R (arXiv 2406.01116). docs/exact.md gives the formulas.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from pydantic import Field, ValidationError

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Section
from iff_fcu_app.core.errors import InputError, JobError, abridged
from iff_fcu_app.core.frozen import BIAS, WEIGHT, sums_source
from iff_fcu_app.core.messages import to_record
from iff_fcu_app.core.store.checkpoint_folder import Progress
from iff_fcu_app.core.store.ridge_sums import Contribution, HeadRecord, ValidationSums
from iff_fcu_app.core.weights import Weights
from iff_fcu_app.ml import ridge
from strategies.cost_meter import CostMeter
from strategies.fedavg import FedAvg
from strategies.frozen_features import RIDGE_CLIENT, compute_features

SITES_AT_ONCE = 8  # whose sums the server holds in memory


class Ridge(FedAvg):
    """Solves a linear head from the sites' sums, and then fits its temperature on their validation images.

    Attributes:
        earlier: What the sites have contributed before. A site whose data is still the same is not asked for
            its sums again.
    """

    client = RIDGE_CLIENT
    solves_head = True
    earlier: Mapping[str, Contribution] = {}

    class Options(Section):
        """The settings under `options.ridge`.

        Attributes:
            penalty: The factor on the head's squared weights. That on an image's error is 1 on average.
        """

        penalty: float = Field(default=0.1, gt=0, le=1e6)

    def _run(self, weights: Weights) -> Weights:
        """Return the initial `weights` with the solved head, and record what that was solved from."""
        initial = weights
        meter = CostMeter(self._federation, Progress())
        compute_features(self._federation, initial)
        digests: dict[str, str] = {}
        findings = self._run_task.annotation == "findings"
        head = ridge.solve(self._all_sums(initial, self.earlier, digests), self.options.penalty, findings)
        classes = self._spec.classes
        biases = head[BIAS][-len(classes) :]  # a mask's background comes first
        absent = [name for name, bias in zip(classes, biases, strict=True) if bias == ridge.ABSENT]
        if absent:
            events.note(f"Warning: no site trains on the class {abridged(absent)}, so it is never predicted.")

        validation = self._validation_sums(initial | head)
        if not any(sums.images for sums in validation.values()):
            events.note("Warning: there is no validation image, so the probabilities are not calibrated.")
        temperature = ridge.best_temperature(list(validation.values()))
        weights = initial | ridge.calibrated(head, temperature)
        contributions = {
            site: Contribution(
                data=self._federation.sites[site].digest, sums=digest, validation=validation[site]
            )
            for site, digest in digests.items()
        }
        if self._checkpoint:
            self._checkpoint.save_head_record(HeadRecord(sites=contributions, temperature=temperature))
        self._progress = meter.added_to(Progress(rounds=1, details={"temperature": temperature}))
        return weights

    def _all_sums(
        self, initial: Weights, earlier: Mapping[str, Contribution], digests: dict[str, str]
    ) -> Iterator[Weights]:
        """Yield each site's sums in the order of the sites, and put their files' digests in `digests`."""
        store = self._plan.ridge_sums
        for start in range(0, len(self._all_sites), SITES_AT_ONCE):
            events.progress(self._plan.title, start, len(self._all_sites))
            group = self._all_sites[start : start + SITES_AT_ONCE]
            stored = {site: sums for site in group if (sums := self._stored_sums(site, earlier.get(site)))}
            new = self._new_sums(initial, [site for site in group if site not in stored])
            for site in group:
                if site in stored:
                    digests[site] = earlier[site].sums
                    yield stored.pop(site)
                else:
                    digests[site] = store.write(new[site]) if store else ""
                    yield new.pop(site)
        events.progress(self._plan.title, len(self._all_sites), len(self._all_sites))

    def _stored_sums(self, site: str, earlier: Contribution | None) -> Weights | None:
        """Return the sums of the `earlier` contribution of `site`, if they are intact and still its own."""
        store = self._plan.ridge_sums
        if not (store and earlier and earlier.data == self._federation.sites[site].digest):
            return None
        try:
            return store.read(earlier.sums, sums_source(earlier.data, self._spec.frozen_digest))
        except InputError as error:
            events.note(f"Warning: {str(error).strip()} So {site} is asked for its sums again.")
            return None

    def _new_sums(self, initial: Weights, sites: list[str]) -> dict[str, Weights]:
        """Have `sites` sum over their training images, and return their sums."""
        if not sites:
            return {}
        classes, inputs = initial[WEIGHT].shape
        like = ridge.empty_sums(inputs, classes) | {"source": np.zeros(32, np.uint8)}
        model = to_record(initial)
        calls = (self._message(site, "train", self.client, {}, model=model) for site in sites)
        return {site: reply.weights for site, reply in self._federation.exchange(calls, like).items()}

    def _validation_sums(self, weights: Weights) -> dict[str, ValidationSums]:
        """Have every site score `weights` on its validation images, and return its sums."""
        model = to_record(weights)
        calls = (self._message(site, "evaluate", self.client, {}, model=model) for site in self._all_sites)
        by_site = {}
        for site, reply in self._federation.exchange(calls).items():
            try:
                by_site[site] = ValidationSums.model_validate_json(str(reply.metrics.get("sums")))
            except ValidationError:
                raise JobError(f"{site} returned validation scores that are not finite numbers.") from None
        return by_site
