"""FedAvg (McMahan et al., 2017), and the resumable loop of rounds that every method shares.

Unlike Flower's own FedAvg, it keeps each array's dtype, sums in site order, and stops on a missing reply.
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
from iff_fcu_app.core.store.history import UpdateSums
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
from strategies.training_plan import TrainingPlan, late_decay
from strategies.transport.federation import SITE_CLIENT, Federation

# A client class, or its name as "module:Class". With the name, the server need not import PyTorch.
Client = str | type


class FedAvg(Strategy):
    """Trains by federated averaging, and is the base class of every training Strategy and every method.

    In a subclass, set `client` to change what the sites do, override `aggregate` to change how the server
    combines their models, and declare settings in `Options`. You can also use `options`, `settings`,
    `average`, `shares`, `vector` and `with_vector`. Those members are public, and docs/extending.md describes
    them. All others are internal.

    Args:
        training_plan: The sites that train, and the rounds that they take.
        settings: The job's settings.

    Attributes:
        role: Tells the registry whether the class is a training Strategy or a method.
        solves_head: Whether the Strategy solves the head of a frozen backbone, and trains nothing.
        client: The `TrainClient` that the sites train with.
        options: The values of the fields of `Options`.
        federation: The connection to all sites of the job.
        sites: The names of the sites that train.
        details: The figures that `prepare` has measured. They are stored with the result.

    Example:
        class Median(FedAvg):
            def aggregate(self, weights, models):
                median = np.median([self.vector(model) for model in models.values()], axis=0)
                return self.with_vector(self.average(models), median)
    """

    role: ClassVar[Role] = "strategy"
    solves_head: ClassVar[bool] = False
    client: Client = "clients.train:TrainClient"

    class Options(Section):
        """The Strategy's own settings, as pydantic fields. FedAvg has none."""

    def __init__(self, training_plan: TrainingPlan, settings: Settings) -> None:
        # Users' subclasses pass these two arguments on by position, so there must never be a third.
        self.training_plan = training_plan
        self.settings = settings
        self.federation = training_plan.federation
        self.sites = list(training_plan.sites)
        table = settings.options.get(options_key(type(self).__name__), {})
        self.options: Any = self.Options.model_validate(table)
        self.details: dict[str, float] = {}
        self._sent = ArrayRecord()  # the global model that the current round started from

    def prepare(self, weights: Weights) -> Weights:
        """Return the model that the first round starts from. By default, that is `weights` unchanged."""
        return weights

    def _begin_history(self, history: UpdateSums, before: Weights, after: Weights) -> None:
        """Note in `history` that `prepare` has turned `before` into `after`. By default, they are equal."""

    def _conclude(self, weights: Weights) -> Weights:
        """Return the finished model, given the last round's. By default, that is `weights` unchanged."""
        return weights

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        """Return the next global model. By default, that is the weighted average of the sites' models.

        Args:
            weights: The global model that the round started from.
            models: Each site's model after its local training, by site name.
        """
        return self.average(models)

    def run(
        self, weights: Weights, checkpoint: CheckpointFolder, history: UpdateSums | None = None
    ) -> tuple[Weights, Result]:
        """Run all rounds, and return the final model with its result.

        This takes the place of Flower's `start`. It saves a checkpoint after each round, and evaluates only
        once, at the end.

        Args:
            weights: The model to start from. It is ignored if there is a checkpoint to resume.
            checkpoint: The folder that holds the checkpoint.
            history: Where to record the sites' updates, if they are to be kept.
        """
        plan = self.training_plan
        if saved := checkpoint.resume():
            weights, progress = saved
            self.details = dict(progress.details)
            events.note(f"{plan.title} resumes after round {progress.rounds} of {plan.rounds}.")
        else:
            meter = CostMeter(self.federation, Progress())
            start, weights = weights, self.prepare(weights)
            if history:
                self._begin_history(history, start, weights)
            progress = meter.added_to(Progress(details=self.details))
            checkpoint.save(weights, progress)

        meter = CostMeter(self.federation, progress)
        announced_rounds = 0
        rounds = self.length(weights, progress)
        while progress.rounds < rounds:
            if rounds != announced_rounds:
                events.progress(plan.title, progress.rounds, rounds)
                announced_rounds = rounds
            number = progress.rounds + 1
            weights, metrics, absent = self._run_round(number, rounds, weights, history)
            progress = meter.added_to(progress.after_round(absent, plan.earlier_rounds))
            checkpoint.save(weights, progress, dict(metrics))
            events.progress(plan.title, number, rounds, f"loss {metrics['loss']:.3f}")
            rounds = self.length(weights, progress)
        if progress.rounds:
            weights = self._conclude(weights)
        # `length` and `_conclude` may have sent messages, whose cost counts too, and measured something.
        progress = meter.added_to(progress).model_copy(update={"details": self.details})
        if history:
            history.close(progress.rounds)

        return weights, self.scored(weights, progress)

    def _run_round(
        self, number: int, rounds: int, weights: Weights, history: UpdateSums | None
    ) -> tuple[Weights, MetricRecord, list[str]]:
        """Run round `number` of `rounds`, and return the new model, its metrics and the absent sites."""
        calls = self.configure_train(number, to_record(weights), ConfigRecord(), self.federation.grid)
        replies, absent = self.federation.send_with_quorum(calls, weights, self.training_plan.quorum)
        all_sites = self.sites
        self.sites = [site for site in all_sites if site not in absent]
        arrays, metrics = self.aggregate_train(number, replies)
        if history:
            by_site = self.federation.collect(replies, self.sites)
            models = {site: reply.weights for site, reply in by_site.items()}
            # An absent site has changed nothing, and the others' shares are those of this round's average.
            models |= dict.fromkeys(absent, weights)
            shares = self.shares(self.sites) | dict.fromkeys(absent, 0)
            history.keep(number, rounds, weights, models, shares, self.trainable)
        self.sites = all_sites
        return to_weights(arrays), metrics, absent

    def length(self, weights: Weights, progress: Progress) -> int:
        """Return the total number of rounds. `run` asks before each round, and again after the last.

        Args:
            weights: The current global model, which a subclass may score in order to decide.
            progress: How far the training has come.
        """
        return self.training_plan.rounds

    def scored(self, weights: Weights, progress: Progress) -> Result:
        """Have every site score `weights`, and return a result that holds those scores and `progress`."""
        calls = self.configure_evaluate(
            progress.rounds, to_record(weights), ConfigRecord(), self.federation.grid
        )
        replies, absent = self.federation.send_with_quorum(calls, None, self.training_plan.quorum)
        evaluation = self._evaluation(replies, absent)
        return Result.model_validate(progress.model_dump() | {"evaluation": evaluation})

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the calls that have each training site validate the global model, and then train it.

        Args:
            server_round: The round's number, counted from 1.
            arrays: The global model.
            config: Is part of Flower's interface, and is not used.
            grid: Is not used either, because the federation knows the nodes.
        """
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
        """Return the next global model and the metrics of round `server_round`, from the sites' `replies`.

        The metrics are the mean training loss, and the validation scores of the model that the round started
        from.
        """
        by_site = self.federation.collect(replies, self.sites)
        before = view_of(self._sent)
        models = {site: reply.weights for site, reply in by_site.items()}
        if self.aggregates_itself:
            # A message's arrays are read-only, and the subclass may write to them.
            before = copied(before)
            models = {site: copied(model) for site, model in models.items()}
        after = self.result_of("aggregate", self.aggregate(before, models), before)
        examples = sum(reply.examples for reply in by_site.values())
        loss = sum(float(reply.metrics["loss"]) * reply.examples for reply in by_site.values()) / examples
        confusions = [json.loads(str(reply.metrics["validation"])) for reply in by_site.values()]
        validation = scores(pooled(confusions))
        metrics = MetricRecord({"loss": loss})
        metrics.update({f"validation_{name}_before": score for name, score in validation.items()})
        return to_record(after), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the calls that have every site of the federation score a model on all its splits.

        A leaving site is asked too, because only it can measure the forget error, Error^f.

        Args:
            server_round: Is part of Flower's interface, and is not used.
            arrays: The model to score.
            config: Is not used.
            grid: Is not used.
        """
        return [
            self.message(site, "evaluate", SITE_CLIENT, {}, model=arrays) for site in self.federation.sites
        ]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Return the validation scores over all sites' `replies`. `server_round` is not used."""
        evaluation = self._evaluation(replies)
        return MetricRecord({**scores(over_sites(evaluation, evaluation, "validation"))})

    def summary(self) -> None:
        """Show the number of rounds and the training sites. Flower's `start` calls this."""
        plan = self.training_plan
        events.note(f"{plan.title}: {plan.rounds} rounds on {', '.join(self.sites)}.")

    def seed(self, step: int | str, site: str) -> Scalars:
        """Return the config entry that seeds `site` for `step`, which is a round's number or a label."""
        return {"seed": derive_seed(self.settings.seed, self.training_plan.seed_label, step, site)}

    def rate_in(self, number: int) -> float:
        """Return the learning rate of round `number`, counted from 1."""
        phase, number_in_phase = self.training_plan.locate(number)
        if phase.decays_late:
            return phase.learning_rate * late_decay(number_in_phase, phase.rounds)
        return self.scheduled(phase.learning_rate, number_in_phase, phase.rounds)

    def scheduled(self, rate: float, number: int, rounds: int) -> float:
        """Return a round's learning rate under `train.schedule`, which is constant or a cosine decay.

        Args:
            rate: The learning rate of the phase's first round.
            number: The round's number within the phase, counted from 1.
            rounds: The number of rounds in the phase.
        """
        if self.settings.train.schedule == "constant":
            return rate
        return rate * ((1 + math.cos(math.pi * (number - 1) / rounds)) / 2)

    def message(
        self, site: str, kind: Kind, client: Client, config: Scalars, **arrays: ArrayRecord
    ) -> Message:
        """Return a call to one site, which carries this Strategy's options.

        Args:
            site: The site's name.
            kind: Decides whether the client's `get_properties`, `fit` or `evaluate` answers.
            client: The client that the site is to build.
            config: The `config` argument of that client's method.
            **arrays: The sets of arrays to send, by name. `model` becomes the method's `parameters`.
        """
        name = client if isinstance(client, str) else f"{client.__module__}:{client.__qualname__}"
        return self.federation.message(site, kind, name, config, arrays, self.options.model_dump(mode="json"))

    @property
    def aggregates_itself(self) -> bool:
        """Whether a subclass has overridden `aggregate`."""
        return type(self).aggregate is not FedAvg.aggregate

    def result_of(self, hook: str, weights: object, like: Weights) -> Weights:
        """Check the weights that a subclass's hook has returned, and return them in the model's dtypes.

        Args:
            hook: The hook's name, for the error message.
            weights: What the hook has returned.
            like: A model with the right names, shapes and dtypes.

        Raises:
            JobError: The hook did not return weights that fit the model.
            DivergedError: The weights have NaN or infinite values.
        """
        source = f"{type(self).__name__}.{hook}"
        if not isinstance(weights, dict):
            raise JobError(f"{source} returned {type(weights).__name__}. It must return the weights.")
        converted = in_dtypes_of(like, weights)
        check_weights(converted, like, source)
        return converted

    def shares(self, sites: Iterable[str]) -> dict[str, float]:
        """Return each site's weight in an average over `sites`, by `train.weighting`. They sum to 1."""
        if self.settings.train.weighting == "equal":
            sizes = dict.fromkeys(sites, 1)
        else:
            sizes = {site: self.federation.sites[site].train_size for site in sites}
        total = sum(sizes.values())
        return {site: size / total for site, size in sizes.items()}

    def average(self, models: Mapping[str, Weights]) -> Weights:
        """Return the average of `models`, which are given by site name and weighted by `shares`."""
        return weighted_average(list(models.values()), list(self.shares(models).values()))

    def vector(self, weights: Weights) -> Vector:
        """Return the trainable parameters of `weights` as one float64 vector.

        Buffers are left out, because arithmetic on them could make one of BatchNorm's variances negative.
        """
        return flatten(weights, self.trainable)

    def with_vector(self, weights: Weights, vector: Vector) -> Weights:
        """Return `weights` with the trainable parameters taken from `vector`."""
        return unflatten(vector, self.trainable, weights)

    @cached_property
    def spec(self) -> ModelSpec:
        """The model's architecture, with the user's model code made importable.

        It serves to build the model at the server. That imports PyTorch, so it is done only when needed.
        """
        assert self.federation.spec
        add_import_path(self.settings.model.path)
        return self.federation.spec

    @cached_property
    def trainable(self) -> list[str]:
        """The sorted names of the model's trainable parameters."""
        from iff_fcu_app.ml.models import trainable_names

        return trainable_names(self.spec)

    def _evaluation(
        self, replies: Iterable[Message], absent: Sequence[str] = ()
    ) -> dict[str, dict[str, Confusion]]:
        """Return the confusion matrices in `replies`, by site and split. The `absent` sites have none."""
        sites = [site for site in self.federation.sites if site not in absent]
        evaluation = {}
        for site, reply in self.federation.collect(replies, sites).items():
            evaluation[site] = {split: json.loads(str(matrix)) for split, matrix in reply.metrics.items()}
        return evaluation


def score_model(federation: Federation, settings: Settings, weights: Weights, progress: Progress) -> Result:
    """Have every site score a model, without any training, and return the result.

    Args:
        federation: The sites to ask.
        settings: The job's settings.
        weights: The model to score.
        progress: The rounds and the cost that made the model, which the result repeats.
    """
    return FedAvg(TrainingPlan(federation, sites=(), phases=()), settings).scored(weights, progress)


class CostMeter:
    """Counts the seconds that pass and the bytes that `federation` sends, on top of those in `so_far`."""

    def __init__(self, federation: Federation, so_far: Progress) -> None:
        self._federation = federation
        self._time_at_zero = time.monotonic() - so_far.seconds
        self._bytes_at_zero = federation.bytes_sent - (so_far.bytes_sent or 0)

    def added_to(self, progress: Progress) -> Progress:
        """Return `progress` with the seconds and the bytes that have been counted until now."""
        seconds = time.monotonic() - self._time_at_zero
        bytes_sent = self._federation.bytes_sent - self._bytes_at_zero
        return progress.model_copy(update={"seconds": seconds, "bytes_sent": bytes_sent})
