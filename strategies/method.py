"""The base class of unlearning methods: their own step, and what it can ask of the sites."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, Message
from numpy.typing import NDArray

from iff_fcu_app.core import events
from iff_fcu_app.core.config import CLASSIFICATION, Settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import (
    ARRAYS,
    CONFIG,
    HEADER,
    MODEL,
    RETAIN,
    TEACHER,
    Kind,
    Reply,
    Scalars,
    to_record,
)
from iff_fcu_app.core.registry import Need, Role
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.checkpoint_folder import SITE_TRAINED, UPDATES_READ
from iff_fcu_app.core.store.history import History, UpdateSums
from iff_fcu_app.core.weights import Vector, Weights, copied, in_dtypes_of
from strategies.carried_sums import carried_sums
from strategies.fedavg import Client, FedAvg
from strategies.method_context import MethodContext
from strategies.recovery import Recovery
from strategies.transport.consent import brokered_samples
from strategies.transport.federation import Federation

RUNS_TRAINING = ""  # in place of a client, this stands for that of the run's training
EVERY_TASK = ("*",)


class Method(Recovery):
    """The base class of unlearning methods, which runs at the server.

    A method removes the influence of the leaving site (the forget client) in `forget`. This class then
    estimates BatchNorm's statistics afresh, and runs the recovery, which is a short training at the remaining
    sites (the retain clients). `start` runs all of that.

    A subclass must define `forget`, and may define `needs`, `tasks`, `in_turn`, `replaces_weights`,
    `recalibrates` and `Options`. It can use `leaving`, `all_leaving`, `initial`, `history`, `public_images`,
    `fit`, `ask`, `results_of`, `steps_in`, `random_weights`, `report`, and all that `FedAvg` offers.
    docs/extending.md describes those members.

    Args:
        federation: The connection to the leaving and the remaining sites.
        settings: The request's settings.
        context: What else the server knows of the run.

    Attributes:
        leaving: The name of the leaving site that `forget` is to remove.
        sites: The names of the remaining sites.
        initial: The weights from before any training.
        client: The client that `fit` and `ask` use by default. If it is empty, they use the training's.
        needs: What the method needs from the run. Each entry is a `registry.Need`.
        tasks: The names of the tasks that it works for, in which "*" stands for all.
        in_turn: Whether `forget` runs once for each site if several leave, or only once.
        replaces_weights: Whether the history no longer describes the model after this method.
        exact: Whether the method discards the model and trains from the initial weights. Only a built-in
            method is taken at its word.
        suits_frozen_backbone: Whether the method can run on a model whose head was solved.
        chooses_method: Whether the class only stands for another method, and never runs itself.
        ablations: What `sweep` varies by default. Each entry is written as for `--vary`.
        settings_read: The prefixes of the settings that decide the model, beside the method's options.
        settings_ignored: The settings that have such a prefix, but do not affect the model.

    Example:
        class StepBack(Method):
            def forget(self, weights):
                trained = self.fit(weights, [self.leaving])[self.leaving]
                update = self.vector(trained) - self.vector(weights)
                return self.with_vector(weights, self.vector(weights) - update)
    """

    role: ClassVar[Role] = "method"
    client: Client = RUNS_TRAINING

    # The method's traits. Other code asks for these, and never for a method's name.
    needs: ClassVar[Collection[str]] = ("leaving-site",)
    tasks: ClassVar[Collection[str]] = (CLASSIFICATION,)
    in_turn: ClassVar[bool] = True
    replaces_weights: ClassVar[bool] = False
    exact: ClassVar[bool] = False
    suits_frozen_backbone: ClassVar[bool] = False
    chooses_method: ClassVar[bool] = False
    ablations: ClassVar[Sequence[str]] = ()
    settings_read: ClassVar[tuple[str, ...]] = ("unlearn.", "recover.")
    settings_ignored: ClassVar[Collection[str]] = ()
    _is_one_round: ClassVar[bool] = True  # whether the log shows each call of `forget` as one round
    _unsaved = (*Recovery._unsaved, "initial", "_losses", "_retain_samples")

    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        super().__init__(federation, settings, context)
        self.initial = context.initial
        # A part that has only held-out images has taught the model nothing.
        self._all_leaving = [
            site
            for site in settings.leaving
            if site not in context.untrained and (site not in federation.sites or federation.train_size(site))
        ]
        self.leaving = next(iter(self._all_leaving), "")
        self._turns_done = 0
        self._calls_made = 0  # numbers each use of `_calls`, so that each has its own seeds
        # What each remaining site has added to the model in any rounds that are a part of `forget`.
        self._added_in_forget: dict[str, Vector] = {}
        self._replies: dict[str, dict[str, Any]] = {}  # what each site has last returned beside its model
        self._losses: dict[
            str, list[float]
        ] = {}  # of the current round of `forget`, by their names in the log

    @classmethod
    def needs_under(cls, settings: Settings) -> set[str]:
        """Return what the method needs of a run, if it is given these `settings`."""
        return set(cls.needs)

    @classmethod
    def depends_on(cls, key: str, settings: Settings) -> bool:
        """Return whether the setting `key` has a say in the method's model, given the other `settings`."""
        return key.startswith(cls.settings_read) and key not in cls.settings_ignored

    @classmethod
    def mixup_source(cls, settings: Settings) -> str | None:
        """Return where the images come from that the method mixes in under `settings`, if it mixes any."""
        return None

    @abstractmethod
    def forget(self, weights: Weights) -> Weights:
        """Return the current model, `weights`, with the influence of the site `self.leaving` removed.

        Recovery starts from the result. Return new arrays, and do not change those of `weights`.
        """

    @cached_property
    def all_leaving(self) -> list[str]:
        """The names of all the sites and parts that leave in this request, and have training images."""
        return list(self._all_leaving)

    def fit(
        self,
        weights: Weights,
        sites: Iterable[str],
        *,
        client: Client | None = None,
        learning_rate: float | None = None,
        steps: int | None = None,
        teacher: Weights | None = None,
        config: Scalars | None = None,
        arrays: Mapping[str, Weights] | None = None,
    ) -> dict[str, Weights]:
        """Have some sites train a model, and return each site's result by its name.

        Args:
            weights: The model that each site starts from.
            sites: The names of the sites that train.
            client: The `TrainClient` to train with. The default is the method's `client` if it has one, or
                else the client of the run's training.
            learning_rate: The learning rate. The default is `train.learning-rate`.
            steps: The number of local steps. The default is that of a round of the training.
            teacher: The weights of the client's `teacher`. The default is `weights`.
            config: Values that the client finds in its `config`.
            arrays: Sets of arrays by name, such as a mask, that the client finds in its `arrays`.

        Raises:
            JobError: A site fails, or a leaving site is to train and `needs` lacks "leaving-site".
        """
        weights = in_dtypes_of(self._context.initial, weights)
        task = dict(config or {})
        if learning_rate is not None:
            task["learning-rate"] = learning_rate
        if steps is not None:
            task["steps"] = steps
        sets = _checked_names(arrays or {})
        if teacher:
            sets[TEACHER] = in_dtypes_of(self._context.initial, teacher)
        models = self._gather(self._calls("train", weights, sites, client, task, sets), weights)
        return {site: copied(model) for site, model in models.items()}

    def ask(
        self,
        weights: Weights,
        sites: Iterable[str],
        *,
        client: Client | None = None,
        config: Scalars | None = None,
        arrays: Mapping[str, Weights] | None = None,
    ) -> dict[str, dict[str, Any]]:
        """Have some sites run their client's `measure` on a model, and return each site's values by its name.

        The arguments and the errors are those of `fit`.
        """
        weights = in_dtypes_of(self._context.initial, weights)
        task = dict(config or {}) | {"measure": True}
        calls = self._calls("evaluate", weights, sites, client, task, _checked_names(arrays or {}))
        return {site: _results(reply) for site, reply in self._federation.exchange(calls).items()}

    def results_of(self, site: str) -> dict[str, Any]:
        """Return the numbers and arrays that `site` has returned beside its model, in its last `fit`."""
        return self._replies[site]

    def steps_in(self, epochs: float) -> int:
        """Return the number of steps in `epochs` passes over the leaving site's training images."""
        images = self._federation.sites[self.leaving].train_size
        return math.ceil(epochs * images / self.settings.train.batch_size)

    def random_weights(self, number: int) -> Weights:
        """Return the weights of a new, untrained model. Each `number` gives another one, reproducibly."""
        from iff_fcu_app.ml.models import initial_weights

        seed = derive_seed(self.settings.seed, "fresh", number)
        return initial_weights(self._spec, pretrained=False, seed=seed)

    def report(self, done: int, total: int) -> None:
        """Show on the progress display that `done` of the `total` steps of `forget` are finished."""
        self._report(done, total)

    @property
    def history(self) -> History:
        """The sites' updates from the first training. To use them, `needs` must have "history"."""
        if not ("history" in type(self).needs_under(self.settings) and self._context.history):
            raise self._undeclared("history")
        if not self.replaces_weights:
            self._details[UPDATES_READ] = 1
        return self._context.history

    def public_images(self) -> NDArray[np.uint8]:
        """Return the public images, as uint8 and with their channels last.

        Raises:
            JobError: `needs` lacks "public-data".
        """
        if not ("public-data" in self.needs and self._context.public_images):
            raise self._undeclared("public-data")
        return self._context.public_images()

    def _prepare(self, weights: Weights) -> Weights:
        """Return `weights` after `forget` and `recalibrate`, which by default run for each leaving site."""
        turns = self._all_leaving if self.in_turn else [self.leaving]
        self._progress = self._progress.model_copy(update={"forgetting": True})
        while self._turns_done < len(turns):
            self.leaving = site = turns[self._turns_done]
            weights = self._result_of("forget", self.forget(weights), weights)
            self._turns_done += 1
            # With a part at every site, a recalibration after each would cost the square of the sites.
            if self._turns_done == len(turns) or not self._is_part(site):
                weights = self.recalibrate(weights)
                self._spend_on_recalibration(weights)
            if self._is_one_round:
                self._end_forget_round(weights, save=False)
        if self._sums:
            self._begin_history(self._sums, self._start_weights, weights)
        self._added_in_forget = {}
        return weights

    def _end_forget_round(self, weights: Weights, save: bool) -> None:
        """Log the round of the method's own step that has led to `weights`, and perhaps `save` it."""
        self._progress = self._progress.model_copy(update={"forget_rounds": self._progress.forget_rounds + 1})
        losses, self._losses = self._losses, {}
        self._end_round(weights, {name: fmean(values) for name, values in losses.items()}, save)

    def _begin_history(self, history: UpdateSums, before: Weights, after: Weights) -> None:
        """Carry the sites' summed updates over into `history`, unless they no longer describe the weights."""
        initial = self.vector(self._context.initial)
        parameters = {name: self._context.initial[name] for name in self._trainable}
        change = self.vector(after) - initial
        sums = self._context.sums
        if not change.any():  # the training starts afresh
            history.begin((site, self.with_vector(parameters, change)) for site in self._all_sites)
        elif sums and not self.replaces_weights:
            added = self._added_in_forget
            carried = carried_sums(
                lambda site: self.vector(sums.summed_update(site)),
                self.vector(before) - initial,
                change - sum(added.values()),
                self.shares(self._all_sites),
                self._hosts,
            )
            history.begin(
                (site, self.with_vector(parameters, own + added.get(site, 0))) for site, own in carried
            )

    @property
    def _hosts(self) -> list[str]:
        """The remaining sites that a part leaves."""
        holders = {self._federation.host_of(name) for name in self._all_leaving}
        return [site for site in self.sites if site in holders]

    def _is_part(self, name: str) -> bool:
        return self._federation.host_of(name) != name

    def _message(
        self, site: str, kind: Kind, client: Client, config: Scalars, /, **arrays: ArrayRecord
    ) -> Message:
        """Return a call as `FedAvg._message` does, and note for the audit if a leaving site is to train."""
        if kind == "train" and site in self.settings.leaving:
            self._details[SITE_TRAINED] = 1
        return super()._message(site, kind, client, config, **arrays)

    def _calls(
        self,
        kind: Kind,
        weights: Weights,
        sites: Iterable[str],
        client: Client | None,
        config: Scalars,
        arrays: Mapping[str, Weights] | None = None,
        share: float = 1,
    ) -> list[Message]:
        """Return the calls that `fit` or `ask` would send, without sending them.

        A method can join several such lists and `_gather` them at once, which saves exchanges.

        Args:
            kind: Whether the sites train or measure.
            weights: The model that each site starts from.
            sites: The names of the sites.
            client: The client, or None for the default of `fit`.
            config: The values to send, in addition to the seed and the training's rate and steps.
            arrays: Further sets of arrays to send, by name.
            share: The share of the training's steps that a site takes, unless `config` has `steps`.
        """
        sites = [sites] if isinstance(sites, str) else list(sites)
        if unknown := [site for site in sites if site not in (*self._plan.sites, *self.settings.leaving)]:
            raise JobError(f"{type(self).__name__} calls '{unknown[0]}', which neither remains nor leaves.")
        if set(sites) & set(self.settings.leaving):
            if "leaving-site" not in self.needs:
                raise self._undeclared("leaving-site")
            self._details[SITE_TRAINED] = 1  # what it measures on those images can steer the method too
        self._calls_made += 1
        # A client gets the options of the Strategy that it belongs to.
        client = self.client if client is None else client
        sender: FedAvg = self if client else self._new_training(phases=())
        records = {name: to_record(each) for name, each in {**(arrays or {}), MODEL: weights}.items()}
        calls = []
        for site in sites:
            task = self._seed(f"forget {self._calls_made}", site)
            task["learning-rate"] = self.settings.train.learning_rate
            task["steps"] = math.ceil(share * self._steps_at(site))
            retain = {RETAIN: self._retain_samples} if self._lacks_retain_images(site) else {}
            calls.append(
                sender._message(site, kind, client or sender.client, task | config, **records, **retain)
            )
        return calls

    def _lacks_retain_images(self, site: str) -> bool:
        """Return whether the method needs retain images at `site`, which has none as it leaves whole."""
        return "retain-data" in self.needs and site in self.settings.leaving and not self._is_part(site)

    @cached_property
    def _retain_samples(self) -> ArrayRecord:
        """Brokered images with their labels. They are in no checkpoint, as they must not reach a disk."""
        events.note(
            "The method is sent labelled images from the remaining sites, for the leaving site's loss."
        )
        return to_record(self._brokered_samples(labelled=True))

    def _brokered_samples(self, labelled: bool) -> Weights:
        """Return `images` from the remaining sites and, if they are to be `labelled`, their `labels`."""
        seeds = {site: self._seed("pool", site) for site in self.sites}
        return brokered_samples(self._federation, self.settings, seeds, labelled)

    def _gather(self, calls: Iterable[Message], like: Weights) -> dict[str, Weights]:
        """Send `calls`, and return each site's model, read-only. It must have the shapes of `like`."""
        replies = self._federation.exchange(calls, like)
        for site, reply in replies.items():
            self._keep_results(site, reply)
        return {site: reply.weights for site, reply in replies.items()}

    def _keep_results(self, site: str, reply: Reply) -> None:
        """Keep what `site` has returned beside its model in `reply`, for `results_of` and for the log."""
        self._replies[site] = _results(reply)
        if isinstance(loss := reply.metrics.get("loss"), float):
            name = "forget_loss" if site in self.settings.leaving else "retain_loss"
            self._losses.setdefault(name, []).append(loss)

    def _report(self, done: int, total: int) -> None:
        events.progress(f"Unlearning {self.leaving}", done, total)

    def _undeclared(self, need: Need) -> JobError:
        """Return the error for a method that uses `need` without listing it in `needs`."""
        return JobError(f"{type(self).__name__} uses what it does not declare. Add '{need}' to its needs.")


def _results(reply: Reply) -> dict[str, Any]:
    return {**reply.metrics, **copied(reply.results)}


def _checked_names(arrays: Mapping[str, Weights]) -> dict[str, Weights]:
    """Return a user's sets of `arrays`, or raise a JobError if one has a name that a call uses itself."""
    if taken := sorted(arrays.keys() & {MODEL, ARRAYS, CONFIG, HEADER, TEACHER, RETAIN}):
        raise JobError(f"The name '{taken[0]}' is taken. Send those arrays under another.")
    return dict(arrays)
