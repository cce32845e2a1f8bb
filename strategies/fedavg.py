"""FedAvg (McMahan et al., 2017): which sites train in a round, how, and how their models are combined."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from iff_fcu_app.core.config import Section, Settings, options_key
from iff_fcu_app.core.messages import ARRAYS, CONFIG, Kind, Reply, Scalars, to_record, unpack_reply
from iff_fcu_app.core.metrics import pooled
from iff_fcu_app.core.model_spec import ModelSpec
from iff_fcu_app.core.plugins import add_import_path
from iff_fcu_app.core.registry import Role
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.history import UpdateSums
from iff_fcu_app.core.weights import Vector, Weights, copied, flatten, unflatten, weighted_average
from strategies.loop import RoundLoop, round_metrics
from strategies.training_plan import TrainingPlan, late_decay, sampled_count, scheduled_rate
from strategies.transport.site_grid import site_of_node

# A client class, or its name as "module:Class". With the name, the server need not import PyTorch.
Client = str | type


class FedAvg(RoundLoop):
    """Trains by federated averaging, and is the base class of every training Strategy and every method.

    In a subclass, set `client` to change what the sites do, override `aggregate` to change how the server
    combines their models, and declare settings in `Options`. You can also override `start` and Flower's four
    hooks, and use `options`, `settings`, `sites`, `average`, `shares`, `vector` and `with_vector`.
    docs/extending.md describes those members. Your own attributes are saved after each round.

    Args:
        training_plan: The sites that train, and the rounds that they take.
        settings: The job's settings.

    Attributes:
        role: Tells the registry whether the class is a training Strategy or a method.
        solves_head: Whether the Strategy solves the head of a frozen backbone, and trains nothing.
        client: The `TrainClient` that the sites train with.
        options: The values of the fields of `Options`.
        sites: The names of the sites that train. In `aggregate`, it has only those that have just done so.

    Example:
        class Median(FedAvg):
            def aggregate(self, weights, models):
                median = np.median([self.vector(model) for model in models.values()], axis=0)
                return self.with_vector(self.average(models), median)
    """

    role: ClassVar[Role] = "strategy"
    solves_head: ClassVar[bool] = False
    client: Client = "clients.train:TrainClient"
    _unsaved = (*RoundLoop._unsaved, "options", "_sent", "_spec", "_trainable")

    class Options(Section):
        """The Strategy's own settings, as pydantic fields. FedAvg has none."""

    def __init__(self, training_plan: TrainingPlan, settings: Settings) -> None:
        # Users' subclasses pass these two arguments on by position, so there must never be a third.
        super().__init__(training_plan, settings)
        table = settings.options.get(options_key(type(self).__name__), {})
        self.options: Any = self.Options.model_validate(table)
        self._full_steps = settings.train.local_steps  # a phase of recovery may have fewer
        self._sent: Weights = {}  # the global model that the current round started from

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        """Return the next global model. By default, that is the weighted average of the sites' models.

        Args:
            weights: The global model that the round started from.
            models: Each site's model after its local training, by site name.
        """
        return self.average(models)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return a message for each node of `grid`, which has its site train the global model.

        Args:
            server_round: The round's number, counted from 1.
            arrays: The global model.
            config: What the sites' clients get as their config. It has the round's `learning-rate`. Each
                site's `seed` and `steps` are added later, unless its message has them.
            grid: Has a node for each site that `train.fraction` has chosen for this round.
        """
        return _messages("train", server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the next global model and the metrics of round `server_round`, from the sites' `replies`.

        The metrics are the mean training loss, and the validation scores of the model that the round started
        from.
        """
        by_site = self._by_site(replies)
        if not by_site:
            return None, None
        before = self._sent
        models = {site: reply.weights for site, reply in by_site.items()}
        if self._aggregates_itself:
            # A message's arrays are read-only, and the subclass may write to them.
            before = copied(before)
            models = {site: copied(model) for site, model in models.items()}
        after = self._result_of("aggregate", self.aggregate(before, models), self._sent)
        return to_record(after), MetricRecord({**round_metrics(self._run_task, list(by_site.values()))})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return a message for each node of `grid`, which has its site score a model on validation images.

        Args:
            server_round: The number of the round that has made the model.
            arrays: The model to score.
            config: What the sites' clients get as their config.
            grid: Has a node for each of `sites`.
        """
        return _messages("evaluate", server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Return the validation scores over all sites' `replies`. `server_round` is not used."""
        stats = [json.loads(str(reply.metrics["validation"])) for reply in self._by_site(replies).values()]
        return MetricRecord({**self._run_task.scores(pooled(stats))}) if stats else None

    def shares(self, sites: Iterable[str]) -> dict[str, float]:
        """Return each site's weight in an average over `sites`, by `train.weighting`. They sum to 1."""
        if self.settings.train.weighting == "equal":
            sizes = {site: int(site not in self._plan.only_scoring) for site in sites}
        else:
            sizes = {site: self._federation.train_size(site) for site in sites}
        total = sum(sizes.values())
        return {site: size / total for site, size in sizes.items()}

    def average(self, models: Mapping[str, Weights]) -> Weights:
        """Return the average of `models`, which are given by site name and weighted by `shares`."""
        return weighted_average(list(models.values()), list(self.shares(models).values()))

    def vector(self, weights: Weights) -> Vector:
        """Return the trainable parameters of `weights` as one float64 vector.

        Buffers are left out, because arithmetic on them could make one of BatchNorm's variances negative.
        """
        return flatten(weights, self._trainable)

    def with_vector(self, weights: Weights, vector: Vector) -> Weights:
        """Return `weights` with the trainable parameters taken from `vector`."""
        return unflatten(vector, self._trainable, weights)

    def _begin_round(self, number: int, weights: Weights) -> float:
        self._sent = weights
        phase, number_in_phase = self._plan.locate(number)
        # A subclass that reads the local steps must get those of this round.
        self.settings = self.settings.changed("train", local_steps=phase.local_steps)
        if phase.decays_late:
            self._rate = phase.learning_rate * late_decay(number_in_phase, phase.rounds)
        else:
            self._rate = scheduled_rate(
                self.settings.train, phase.learning_rate, number_in_phase, phase.rounds
            )
        return self._rate

    def _sampled(self, number: int) -> Sequence[str]:
        return self._sample(self._plan.earlier_rounds + number)

    def _sample(self, step: int | str) -> list[str]:
        """Return the share `train.fraction` of the sites for `step`, which is a round's number or a label.

        Each site draws a number of its own, and the lowest take part. So a retrain has the sample of a run
        that never had the removed site, and that is as near to Origin's sample as it can be.
        """

        def draw(site: str) -> int:
            return derive_seed(self.settings.seed, self._plan.seed_label, "sample", step, site)

        chosen = set(sorted(self.sites, key=draw)[: sampled_count(self.settings.train, len(self.sites))])
        return [site for site in self.sites if site in chosen]

    def _call_in_round(
        self, number: int, site: str, kind: Kind, config: Scalars, arrays: dict[str, ArrayRecord]
    ) -> Message:
        task = self._seed(self._plan.earlier_rounds + number, site)
        if kind == "train":
            task |= {"learning-rate": self._rate, "steps": self._steps_at(site), "validate": True}
        else:
            task |= {"split": "validation", "scores": True}
        return self._message(site, kind, self.client, task | config, **arrays)

    def _record_updates(
        self, sums: UpdateSums, number: int, rounds: int, before: Weights, answers: Mapping[str, Reply]
    ) -> None:
        # A site that has not trained has changed nothing, and the others' shares are those of this round.
        models = {site: answers[site].weights if site in answers else before for site in self._all_sites}
        shares = dict.fromkeys(models, 0.0) | self.shares(answers)
        sums.keep(number, rounds, before, models, shares, self._trainable)

    def _steps_at(self, site: str) -> int:
        """Return the steps that `site` takes in a round. A shortened round shortens its epochs alike."""
        train = self.settings.train
        if not train.local_epochs:
            return train.local_steps
        batches = math.ceil(self._federation.train_size(site) / train.batch_size)
        return math.ceil(train.local_epochs * batches * train.local_steps / self._full_steps)

    def _seed(self, step: int | str, site: str) -> Scalars:
        """Return the config entry that seeds `site` for `step`, which is a round's number or a label."""
        return {"seed": derive_seed(self.settings.seed, self._plan.seed_label, step, site)}

    def _message(
        self, site: str, kind: Kind, client: Client, config: Scalars, /, **arrays: ArrayRecord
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
        options = self.options.model_dump(mode="json")
        with_mods = type(self).role == "strategy" and kind == "train"
        return self._federation.message(site, kind, name, config, arrays, options, with_mods)

    def _by_site(self, replies: Iterable[Message]) -> dict[str, Reply]:
        """Unpack the `replies` that a hook has been given, and return them by site name."""
        return {
            site_of_node(self._federation, each.metadata.src_node_id): unpack_reply(each) for each in replies
        }

    @property
    def _aggregates_itself(self) -> bool:
        """Whether a subclass has overridden `aggregate`."""
        return type(self).aggregate is not FedAvg.aggregate

    @property
    def _evaluates_itself(self) -> bool:
        hooks = ("configure_evaluate", "aggregate_evaluate")
        return not all(getattr(type(self), hook).__module__.startswith("strategies.") for hook in hooks)

    @cached_property
    def _spec(self) -> ModelSpec:
        """The model's architecture, with the user's model code made importable.

        It serves to build the model at the server. That imports PyTorch, so it is done only when needed.
        """
        assert self._federation.spec
        add_import_path(self.settings.model.path)
        return self._federation.spec

    @cached_property
    def _trainable(self) -> list[str]:
        """The sorted names of the model's trainable parameters."""
        from iff_fcu_app.ml.models import trainable_names

        return trainable_names(self._spec)


def _messages(
    kind: Kind, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
) -> list[Message]:
    """Return a message of round `number` for each node of `grid`. Each has its own copy of `config`."""
    return [
        Message(
            RecordDict({ARRAYS: arrays, CONFIG: ConfigRecord({**config, "server-round": number})}), node, kind
        )
        for node in grid.get_node_ids()
    ]
