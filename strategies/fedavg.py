"""FedAvg (McMahan et al., 2017), and the resumable loop that every method shares.

Unlike Flower's own, it keeps each array's dtype, sums in site order, and stops on a missing reply.
"""

import json
import math
import time
from collections.abc import Iterable, Mapping

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from iff_fcu_app.config import Settings
from iff_fcu_app.core import events
from iff_fcu_app.core.messages import Reply, Scalars, to_record, to_weights
from iff_fcu_app.core.metrics import Confusion, pooled, scores
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.stage import Progress, Result, Stage
from iff_fcu_app.core.weights import Weights, find_fault, weighted_average
from iff_fcu_app.errors import JobError
from strategies.federation import SITE_CLIENT, Federation


class FedAvg(Strategy):
    client = "clients.train:TrainClient"

    def __init__(self, federation: Federation, settings: Settings) -> None:
        self.federation, self.settings = federation, settings
        self.sites = list(federation.sites)  # those that train
        self.rounds = settings.origin_rounds
        self.learning_rate = settings.train.learning_rate
        self.phase = "train"  # keeps this stage's randomness apart from the others'
        self.title = "Training"
        self.details: dict[str, float] = {}
        self._sent = ArrayRecord()

    def prepare(self, weights: Weights) -> Weights:
        """The weights that the first round starts from."""
        return weights

    def run(self, weights: Weights, stage: Stage) -> tuple[Weights, Result]:
        """As Flower's `start`, with a checkpoint after each round and one evaluation at the end."""
        if checkpoint := stage.resume():
            weights, progress = checkpoint
            events.note(f"{self.title} resumes after round {progress.rounds} of {self.rounds}.")
        else:
            began = time.monotonic()
            weights = self.prepare(weights)
            progress = Progress(seconds=time.monotonic() - began, details=self.details)
            stage.save(weights, progress)

        began = time.monotonic() - progress.seconds
        arrays, grid = to_record(weights), self.federation.grid
        if self.rounds:
            events.progress(self.title, progress.rounds, self.rounds)
        for number in range(progress.rounds + 1, self.rounds + 1):
            replies = self.federation.send(self.configure_train(number, arrays, ConfigRecord(), grid))
            arrays, metrics = self.aggregate_train(number, replies)
            weights = to_weights(arrays)
            progress = Progress(rounds=number, seconds=time.monotonic() - began, details=progress.details)
            stage.save(weights, progress, dict(metrics))
            events.progress(self.title, number, self.rounds, f"loss {metrics['loss']:.3f}")

        replies = self.federation.send(self.configure_evaluate(self.rounds, arrays, ConfigRecord(), grid))
        return weights, Result(**progress.model_dump(), evaluation=self._evaluation(replies))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = arrays
        rate = self.learning_rate
        if self.settings.train.schedule == "cosine":
            rate *= (1 + math.cos(math.pi * (server_round - 1) / self.rounds)) / 2
        return [
            self.federation.message(
                site,
                "train",
                self.client,
                self.seed(server_round, site) | {"learning-rate": rate},
                model=arrays,
            )
            for site in self.sites
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        by_site = self.federation.collect(replies, self.sites)
        average = self.average(by_site, like=to_weights(self._sent))
        examples = sum(reply.examples for reply in by_site.values())
        loss = sum(float(reply.metrics["loss"]) * reply.examples for reply in by_site.values()) / examples
        validation = scores(
            pooled(json.loads(str(reply.metrics["validation"])) for reply in by_site.values())
        )
        metrics = MetricRecord({"loss": loss})
        metrics.update({f"validation_{name}_before": score for name, score in validation.items()})
        return to_record(average), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A leaving site is asked too: only it can measure Error^f."""
        return [
            self.federation.message(site, "evaluate", SITE_CLIENT, {}, model=arrays)
            for site in self.federation.sites
        ]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        evaluation = self._evaluation(replies)
        return MetricRecord({**scores(pooled(splits["validation"] for splits in evaluation.values()))})

    def summary(self) -> None:
        events.note(f"{self.title}: {self.rounds} rounds on {', '.join(self.sites)}.")

    def seed(self, step: int | str, site: str) -> Scalars:
        return {"seed": derive_seed(self.settings.seed, self.phase, step, site)}

    def average(self, replies: Mapping[str, Reply], like: Weights) -> Weights:
        for site, reply in replies.items():
            if fault := find_fault(reply.weights, like):
                raise JobError(f"{site} returned {fault}.")
        equal = self.settings.train.weighting == "equal"
        shares = [1 if equal else reply.examples for reply in replies.values()]
        return weighted_average([reply.weights for reply in replies.values()], shares)

    def _evaluation(self, replies: Iterable[Message]) -> dict[str, dict[str, Confusion]]:
        return {
            site: {split: json.loads(str(matrix)) for split, matrix in reply.metrics.items()}
            for site, reply in self.federation.collect(replies, self.federation.sites).items()
        }
