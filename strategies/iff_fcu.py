"""IFF-FCU (arXiv 2605.26715). docs/methods.md gives the formulas and the departures."""

import json
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from iff_fcu_app.core import events
from iff_fcu_app.core.messages import to_record
from iff_fcu_app.core.weights import Weights
from strategies.method import Method


class IffFcu(Method):
    needs = ("leaving-site",)

    def forget(self, weights: Weights) -> Weights:
        self.report(0, 1)
        arrays = {"model": to_record(weights), "downgraded": to_record(self.initial)}
        client, config = "clients.unlearn:UnlearnClient", self.seed("unlearn", self.leaving)
        if self.mixes():
            config["partners"] = self.settings.unlearn.retain_source
        if config.get("partners") == "brokered":
            arrays["pool"] = to_record({"images": self.broker_pool()})
        elif config.get("partners") == "public":
            config["digests"] = json.dumps(sorted(self._supplies.digests))
        replies = self.federation.exchange([self.message(self.leaving, "train", client, config, **arrays)])
        self.details |= {name: float(value) for name, value in replies[self.leaving].metrics.items()}
        self.report(1, 1)
        return self.models_of(replies, weights)[self.leaving]

    def mixes(self) -> bool:
        return self.settings.unlearn.p_mixup > 0

    def broker_pool(self) -> NDArray[np.uint8]:
        """Retain images from the remaining sites, in proportion to their sizes. Never written down."""
        sizes = [self.federation.sites[site].train_size for site in self.sites]
        total, size = sum(sizes), self.settings.unlearn.pool_size
        if size > total:
            events.note(
                f"unlearn.pool-size = {size}, but only {total} images remain. The pool holds them all."
            )
        edges = [min(size, total) * end // total for end in accumulate(sizes, initial=0)]
        replies = self.federation.exchange(
            self.message(
                site, "query", "clients.donor:DonorClient", self.seed("pool", site) | {"count": end - start}
            )
            for site, (start, end) in zip(self.sites, pairwise(edges), strict=True)
            if end > start
        )
        pixels = b"".join(bytes(reply.metrics["images"]) for reply in replies.values())  # type: ignore[arg-type]
        side = self.settings.data.image_size
        return np.frombuffer(pixels, dtype=np.uint8).reshape(edges[-1], side, side, 3)
