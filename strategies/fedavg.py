"""FedAvg (McMahan et al., 2017), and the resumable loop that every method shares.

Unlike Flower's own, it keeps each array's dtype, sums in site order, and stops on a missing reply.
"""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from iff_fcu_app.core import events
from iff_fcu_app.core.config import Section, Settings, options_key
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import Kind, Scalars, to_record, to_weights, view_of
from iff_fcu_app.core.metrics import Confusion, over_sites, pooled, scores
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.registry import Role
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress, Result
from iff_fcu_app.core.store.history import History
from iff_fcu_app.core.weights import (
    Vector,
    Weights,
    check_weights,
    copied,
    flatten,
    in_dtypes_of,
    unflatten,
    weighted_average,
)
from strategies.training_plan import TrainingPlan
from strategies.transport.federation import SITE_CLIENT, Federation

Client = str | type  # a class, or its module:Class, which spares the server PyTorch's import


class FedAvg(Strategy):
    role: ClassVar[Role] = "strategy"
    client: Client = "clients.train:TrainClient"

    class Options(Section):
        pass

    def __init__(self, training_plan: TrainingPlan, settings: Settings) -> None:
        # Users' subclasses pass these two arguments on by position, so there must never be a third.
        self.training_plan, self.settings = training_plan, settings
        self.federation = training_plan.federation
        self.sites = list(training_plan.sites)
        table = settings.options.get(options_key(type(self).__name__), {})
        self.options: Any = self.Options.model_validate(table)
        self.details: dict[str, float] = {}  # what `prepare` has measured, for the record
        self._sent = ArrayRecord()

    def prepare(self, weights: Weights) -> Weights:
        """The weights that the first round starts from."""
        return weights

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        """The next global model, from the last one and the sites' `models`."""
        return self.average(models)

    def run(
        self, weights: Weights, checkpoint: CheckpointFolder, history: History | None = None
    ) -> tuple[Weights, Result]:
        """As Flower's `start`, with a checkpoint after each round and one evaluation at the end."""
        plan = self.training_plan
        if saved := checkpoint.resume():
            weights, progress = saved
            self.details = dict(progress.details)
            events.note(f"{plan.title} resumes after round {progress.rounds} of {plan.rounds}.")
        else:
            meter = _CostMeter(self.federation, Progress())
            weights = self.prepare(weights)
            progress = meter.added_to(Progress(details=self.details))
            checkpoint.save(weights, progress)

        meter = _CostMeter(self.federation, progress)
        announced = 0
        while progress.rounds < (rounds := self.length(weights, progress)):
            if rounds != announced:
                events.progress(plan.title, progress.rounds, rounds)
                announced = rounds
            number = progress.rounds + 1
            weights, metrics, absent = self._round(number, rounds, weights, history)
            progress = meter.added_to(progress.after_round(absent, plan.earlier_rounds))
            checkpoint.save(weights, progress, dict(metrics))
            events.progress(plan.title, number, rounds, f"loss {metrics['loss']:.3f}")
        progress = meter.added_to(progress)  # `length` may have asked the sites
        if history:
            history.drop_partial_sums()

        return weights, self.scored(weights, progress)

    def _round(
        self, number: int, rounds: int, weights: Weights, history: History | None
    ) -> tuple[Weights, MetricRecord, list[str]]:
        calls = self.configure_train(number, to_record(weights), ConfigRecord(), self.federation.grid)
        replies, absent = self.federation.send_with_quorum(calls, weights, self.training_plan.quorum)
        everyone, self.sites = self.sites, [site for site in self.sites if site not in absent]
        arrays, metrics = self.aggregate_train(number, replies)
        if history:
            models = {site: r.weights for site, r in self.federation.collect(replies, self.sites).items()}
            # An absent site has changed nothing, and the others' shares are those of this round's average.
            models, shares = models | dict.fromkeys(absent, weights), self.shares(self.sites)
            history.keep(number, rounds, weights, models, shares | dict.fromkeys(absent, 0), self.trainable)
        self.sites = everyone
        return to_weights(arrays), metrics, absent

    def length(self, weights: Weights, progress: Progress) -> int:
        """The rounds in all. Asked before each, and after the last."""
        return self.training_plan.rounds

    def scored(self, weights: Weights, progress: Progress) -> Result:
        calls = self.configure_evaluate(
            progress.rounds, to_record(weights), ConfigRecord(), self.federation.grid
        )
        evaluation = self._evaluation(
            *self.federation.send_with_quorum(calls, None, self.training_plan.quorum)
        )
        return Result.model_validate(progress.model_dump() | {"evaluation": evaluation})

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = arrays
        phase, _ = self.training_plan.locate(server_round)
        # A subclass that reads the local steps must get those of this round.
        self.settings = self.settings.changed("train", local_steps=phase.local_steps)
        task: Scalars = {
            "learning-rate": self.rate_in(server_round),
            "steps": phase.local_steps,
            "validate": True,
        }
        number = self.training_plan.earlier_rounds + server_round
        return [
            self.message(site, "train", self.client, self.seed(number, site) | task, model=arrays)
            for site in self.sites
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        by_site, before = self.federation.collect(replies, self.sites), view_of(self._sent)
        models = {site: reply.weights for site, reply in by_site.items()}
        if self.aggregates_itself:  # and may write to them
            before, models = copied(before), {site: copied(model) for site, model in models.items()}
        after = self.result_of("aggregate", self.aggregate(before, models), before)
        examples = sum(reply.examples for reply in by_site.values())
        loss = sum(float(reply.metrics["loss"]) * reply.examples for reply in by_site.values()) / examples
        validation = scores(
            pooled(json.loads(str(reply.metrics["validation"])) for reply in by_site.values())
        )
        metrics = MetricRecord({"loss": loss})
        metrics.update({f"validation_{name}_before": score for name, score in validation.items()})
        return to_record(after), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A leaving site is asked too: only it can measure Error^f."""
        return [
            self.message(site, "evaluate", SITE_CLIENT, {}, model=arrays) for site in self.federation.sites
        ]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        evaluation = self._evaluation(replies)
        return MetricRecord({**scores(over_sites(evaluation, evaluation, "validation"))})

    def summary(self) -> None:
        plan = self.training_plan
        events.note(f"{plan.title}: {plan.rounds} rounds on {', '.join(self.sites)}.")

    def seed(self, step: int | str, site: str) -> Scalars:
        return {"seed": derive_seed(self.settings.seed, self.training_plan.seed_label, step, site)}

    def rate_in(self, number: int) -> float:
        phase, number_in_phase = self.training_plan.locate(number)
        return self.scheduled(phase.learning_rate, number_in_phase, phase.rounds)

    def scheduled(self, rate: float, number: int, rounds: int) -> float:
        if self.settings.train.schedule == "constant":
            return rate
        return rate * ((1 + math.cos(math.pi * (number - 1) / rounds)) / 2)

    def message(
        self, site: str, kind: Kind, client: Client, config: Scalars, **arrays: ArrayRecord
    ) -> Message:
        name = client if isinstance(client, str) else f"{client.__module__}:{client.__qualname__}"
        return self.federation.message(site, kind, name, config, arrays, self.options.model_dump(mode="json"))

    @property
    def aggregates_itself(self) -> bool:
        return type(self).aggregate is not FedAvg.aggregate

    def result_of(self, hook: str, weights: object, like: Weights) -> Weights:
        """What a subclass has returned, once it is fit to send."""
        source = f"{type(self).__name__}.{hook}"
        if not isinstance(weights, dict):
            raise JobError(f"{source} returned {type(weights).__name__}. It must return the weights.")
        check_weights(cast := in_dtypes_of(like, weights), like, source)
        return cast

    def shares(self, sites: Iterable[str]) -> dict[str, float]:
        """Each one's weight in their average."""
        equal = self.settings.train.weighting == "equal"
        sizes = {site: 1 if equal else self.federation.sites[site].train_size for site in sites}
        total = sum(sizes.values())
        return {site: size / total for site, size in sizes.items()}

    def average(self, models: Mapping[str, Weights]) -> Weights:
        return weighted_average(list(models.values()), list(self.shares(models).values()))

    def vector(self, weights: Weights) -> Vector:
        """The trainable parameters. Arithmetic on BatchNorm's buffers could make a variance negative."""
        return flatten(weights, self.trainable)

    def with_vector(self, weights: Weights, vector: Vector) -> Weights:
        return unflatten(vector, self.trainable, weights)

    @cached_property
    def spec(self) -> ModelSpec:
        """For building the model at the server, which takes PyTorch's import, and so is done only on need."""
        assert self.federation.spec
        add_import_path(self.settings.model.path)
        return self.federation.spec

    @cached_property
    def trainable(self) -> list[str]:
        from iff_fcu_app.ml.models import trainable_names

        return trainable_names(self.spec)

    def _evaluation(
        self, replies: Iterable[Message], absent: Sequence[str] = ()
    ) -> dict[str, dict[str, Confusion]]:
        sites = [site for site in self.federation.sites if site not in absent]
        return {
            site: {split: json.loads(str(matrix)) for split, matrix in reply.metrics.items()}
            for site, reply in self.federation.collect(replies, sites).items()
        }


def score_model(federation: Federation, settings: Settings, weights: Weights, progress: Progress) -> Result:
    """Have every site of the federation score `weights`, and return that with the model's `progress`."""
    return FedAvg(TrainingPlan(federation, sites=(), phases=()), settings).scored(weights, progress)


class _CostMeter:
    """Counts the seconds and the bytes sent, on top of those that `so_far` has."""

    def __init__(self, federation: Federation, so_far: Progress) -> None:
        self._federation = federation
        self._time_at_zero = time.monotonic() - so_far.seconds
        self._bytes_at_zero = federation.bytes_sent - (so_far.bytes_sent or 0)

    def added_to(self, progress: Progress) -> Progress:
        seconds = time.monotonic() - self._time_at_zero
        bytes_sent = self._federation.bytes_sent - self._bytes_at_zero
        return progress.model_copy(update={"seconds": seconds, "bytes_sent": bytes_sent})
