"""Runs one of Flower's own Strategies, or a user's subclass of one, as a run's training."""

import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedXgbBagging, FedXgbCyclic, Strategy
from pydantic import create_model

from iff_fcu_app.core.errors import InputError, JobError
from iff_fcu_app.core.messages import ARRAYS, EXAMPLES, METRICS, to_record, to_weights, view_of
from iff_fcu_app.core.options import arguments_in, options_of
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.weights import Weights, floating
from strategies.fedavg import FedAvg

# With these left at 2, a Strategy would wait for ever in a round that has one site.
FEWEST_NODES = ("min_train_nodes", "min_evaluate_nodes", "min_available_nodes")
# The messages' keys are fixed, and a job evaluates by itself.
NOT_OPTIONS = (
    *FEWEST_NODES,
    "fraction_evaluate",
    "weighted_by_key",
    "arrayrecord_key",
    "configrecord_key",
    "train_loss_key",
)


class FlowerStrategy(FedAvg):
    """Has a Strategy of Flower's configure and aggregate each round of training.

    That Strategy sees only the floating-point arrays, since it would turn counters into fractions.

    Attributes:
        flower_class: That Strategy's class. Its arguments are among this class's options.
    """

    flower_class: ClassVar[type[Strategy]]
    _unsaved = (*FedAvg._unsaved, "_round")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the messages of Flower's Strategy, with the counters of `arrays` put back."""
        strategy: Any = self._flower
        while strategy:  # a Strategy may wrap another
            for name in vars(strategy).keys() & FEWEST_NODES:
                setattr(strategy, name, min(getattr(strategy, name), len(list(grid.get_node_ids()))))
            strategy = getattr(strategy, "strategy", None)
        shown = to_record(floating(view_of(arrays)))
        with self._seeded("configure", server_round):
            messages = list(self._flower.configure_train(server_round, shown, config, grid))
        counters = {name: array for name, array in arrays.items() if name not in shown}
        for message in messages:
            if ARRAYS in message.content:
                model = ArrayRecord({**message.content.array_records[ARRAYS], **counters})
                message.content = RecordDict({**message.content, ARRAYS: model})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Aggregate the `replies` through `aggregate`, and return the model with the round's metrics."""
        self._round = server_round, list(replies)
        self._own_metrics: dict[str, Any] = {}
        arrays, metrics = super().aggregate_train(*self._round)
        del self._round
        return arrays, MetricRecord({**self._own_metrics, **(metrics or {})})

    def aggregate(self, weights: Weights, models: Mapping[str, Weights]) -> Weights:
        """Return the model that Flower's Strategy makes of the sites' `models`, which began as `weights`."""
        number, replies = self._round
        by_site = dict(zip(self._by_site(replies), replies, strict=True))
        shown = [self._as_flower_expects(by_site[site], model) for site, model in models.items()]
        with self._seeded("aggregate", number):
            arrays, metrics = self._flower.aggregate_train(number, shown)
        if arrays is None:
            raise JobError(f"{type(self).__name__} has made no model in round {number}. The log says why.")
        self._own_metrics = {name: value for name, value in (metrics or {}).items() if name != "train_loss"}
        average = self.average(models)
        result = average | to_weights(arrays)
        # A server's optimiser steps beyond the sites' values, which can make a running variance negative.
        for name in floating(weights).keys() - self._trainable:
            at_sites = np.stack([model[name] for model in models.values()])
            is_within = (at_sites.min(0) <= result[name]) & (result[name] <= at_sites.max(0))
            result[name] = np.where(is_within, result[name], average[name])
        return result

    def _as_flower_expects(self, reply: Message, model: Weights) -> Message:
        """Return `reply` with just one record of arrays, which has `model`, and one of metrics."""
        metrics = MetricRecord(dict(reply.content.metric_records[METRICS]))
        if "loss" in metrics:
            metrics["train_loss"] = metrics["loss"]
        if self.settings.train.weighting == "equal":
            metrics[EXAMPLES] = 1
        content = RecordDict({ARRAYS: to_record(floating(model)), METRICS: metrics})
        return Message(content=content, metadata=reply.metadata)  # type: ignore[call-overload,no-any-return]

    @cached_property
    def _flower(self) -> Strategy:
        return self.flower_class(**arguments_in(self.options, self.flower_class))

    @contextmanager
    def _seeded(self, hook: str, number: int) -> Iterator[None]:
        """Seed the global generators, from which Flower draws, for the `hook` of round `number`."""
        before = random.getstate(), np.random.get_state()
        seed = derive_seed(
            self.settings.seed, self._plan.seed_label, hook, self._plan.earlier_rounds + number
        )
        random.seed(seed)
        # The sites know the seed, so they could take seeded noise out of a real model again.
        np.random.seed(None if self.settings.deployed else seed)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])


@cache
def as_training(named: type) -> type | None:
    """Return the class that trains a run for the `named` class, or None if that is no Strategy.

    Raises:
        InputError: It is one of Flower's Strategies that cannot train a run.
    """
    name = named.__name__
    if any(base.__module__.startswith(("flwr.server.", "flwr.compat.")) for base in named.__mro__):
        raise InputError(
            f"{name} belongs to Flower's legacy interface, whose messages the sites do not answer. "
            "Use a Strategy from flwr.serverapp.strategy."
        )
    if not issubclass(named, Strategy):
        return None
    if issubclass(named, FedXgbBagging | FedXgbCyclic):
        raise InputError(f"{name} aggregates XGBoost's trees, and not a network. Choose another Strategy.")
    if not issubclass(named, FedAvg):
        if inspect.isabstract(named):
            raise InputError(f"{name} lacks {', '.join(sorted(named.__abstractmethods__))}(). Add it.")
        return _adapter((FlowerStrategy,), named, named)
    mixed_in = [base for base in named.__mro__ if issubclass(base, Strategy) and _is_flowers(base)]
    if not mixed_in:
        return named
    if named.__mro__.index(mixed_in[0]) < named.__mro__.index(FedAvg):
        raise InputError(
            f"{name} must name iff_fcu_app.extend.FedAvg before {mixed_in[0].__name__} as its base."
        )
    return _adapter((named, FlowerStrategy), named, mixed_in[0])


def _is_flowers(strategy_class: type) -> bool:
    """Return whether `strategy_class` is, or extends, a Strategy of Flower's and none of ours."""
    return not (strategy_class in FedAvg.__mro__ or issubclass(strategy_class, FedAvg))


def _adapter(bases: tuple[type[FedAvg], ...], named: type, flower_class: type) -> type:
    """Return a class with `bases` and the name of `named`, whose options include those of `flower_class`."""
    options = options_of(flower_class, NOT_OPTIONS)
    if bases[0].Options is not FedAvg.Options:
        options = create_model("Options", __base__=(bases[0].Options, options))
    members = {"flower_class": flower_class, "Options": options, "__module__": named.__module__}
    return type(named.__name__, bases, members)
