"""The steps that all unlearning methods share: forget, re-estimate BatchNorm's statistics, and recover."""

import json
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from numpy.typing import NDArray

from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import AUTO, Settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import Kind, Scalars, to_record
from iff_fcu_app.core.metrics import Evaluation, over_sites, pooled, scores
from iff_fcu_app.core.registry import Need, Role
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.checkpoint_folder import SITE_TRAINED, UPDATES_READ, Progress
from iff_fcu_app.core.store.history import History, UpdateSums
from iff_fcu_app.core.store.request import join_names
from iff_fcu_app.core.store.ridge_sums import Contribution, RidgeSums
from iff_fcu_app.core.weights import Vector, Weights, copied, has_batch_norm, in_dtypes_of
from strategies import recovery_budget
from strategies.carried_sums import carried_sums
from strategies.fedavg import Client, FedAvg
from strategies.training_plan import Phase, TrainingPlan
from strategies.transport.federation import SITE_CLIENT, Federation

RECALIBRATE_CLIENT = "clients.recalibrate:RecalibrateClient"
# Among the `details` of an automatic recovery: the validation scores that it has compared last.
F1_BEFORE, F1_AFTER = "validation_macro_f1_before", "validation_macro_f1"


@dataclass(frozen=True)
class MethodContext:
    """What the server knows of a run, beside the current model, for a method to use.

    Attributes:
        initial: The weights from before any training.
        history: The sites' updates, as the first training recorded them.
        sums: The sites' summed updates in the current model, if they describe its weights.
        public_images: Loads the public images.
        digests: The digest of every site's data. No site's data may be used as public images.
        further: The number of rounds in each further training so far.
        before: The current model's evaluation, which an automatic recovery tries to match.
        sizes: The number of training images of each site that is in the model.
        title: What the progress display calls the rounds, in place of the method's own title.
        ridge_sums: With a frozen backbone, the files of the sites' sums.
        contributions: With a frozen backbone, what each site has contributed to the current head.
    """

    initial: Weights
    history: History | None = None
    sums: UpdateSums | None = None
    public_images: Callable[[], NDArray[np.uint8]] | None = None
    digests: Collection[str] = ()
    further: Sequence[int] = ()
    before: Evaluation = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    title: str = ""
    ridge_sums: RidgeSums | None = None
    contributions: Mapping[str, Contribution] = field(default_factory=dict)


class Method(FedAvg):
    """The base class of unlearning methods, which runs at the server.

    A method removes the influence of the leaving site (the forget client) in `forget`. This class then
    estimates BatchNorm's statistics afresh, and runs the recovery, which is a short training at the remaining
    sites (the retain clients).

    A subclass must define `forget`, and may define `needs`, `in_turn`, `replaces_weights` and `Options`. It
    can use `options`, `settings`, `leaving`, `sites`, `initial`, `history`, `public_images`, `fit`,
    `average`, `shares`, `vector` and `with_vector`. Those members are public, and docs/extending.md describes
    them. All others are internal.

    Args:
        federation: The connection to the leaving and the remaining sites.
        settings: The request's settings.
        context: What else the server knows of the run.

    Attributes:
        leaving: The name of the leaving site that `forget` is to remove.
        sites: The names of the remaining sites.
        initial: The weights from before any training.
        client: The client that `fit` uses by default. If it is empty, `fit` uses the training's client.
        needs: What the method needs from the run. Each entry is a `registry.Need`.
        in_turn: Whether `forget` runs once for each site if several leave, or only once.
        replaces_weights: Whether the history no longer describes the model after this method.
        exact: Whether the method discards the model and trains from the initial weights. Only a built-in
            method is taken at its word.
        suits_frozen_backbone: Whether the method can run on a model whose head was solved.
        automatic_recovery: Whether the compute budget decides the rounds if `recover.rounds` is `auto`.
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
    client: Client = ""

    # The method's traits. Other code asks for these, and never for a method's name.
    needs: ClassVar[Collection[str]] = ("leaving-site",)
    in_turn: ClassVar[bool] = True
    replaces_weights: ClassVar[bool] = False
    exact: ClassVar[bool] = False
    suits_frozen_backbone: ClassVar[bool] = False
    automatic_recovery: ClassVar[bool] = True
    chooses_method: ClassVar[bool] = False
    ablations: ClassVar[Sequence[str]] = ()
    settings_read: ClassVar[tuple[str, ...]] = ("unlearn.", "recover.")
    settings_ignored: ClassVar[Collection[str]] = ()

    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        super().__init__(self.recovery_plan(federation, settings, context), settings)
        self.initial = context.initial
        self._context = context
        self.leaving = next(iter(settings.leaving), "")
        self._turns = count(1)  # numbers each use of `calls`, so that each has its own seeds
        # What each remaining site has added to the model in any rounds that are a part of `forget`.
        self._added_in_forget: dict[str, Vector] = {}
        self._scored: tuple[Weights, Weights] | None = None  # a phase's last model, and that recalibrated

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

    @classmethod
    def planned_phases(cls, settings: Settings, further: Sequence[int]) -> list[Phase]:
        """Return the rounds that follow `forget`. An automatic recovery may take fewer.

        Args:
            settings: The request's settings.
            further: The rounds of each further training that the run has had.
        """
        rate = settings.recover.learning_rate or settings.train.learning_rate
        rounds = settings.recover.rounds
        if rounds == AUTO:
            rounds = settings.train.rounds + sum(further)
        return [Phase(rounds, settings.train.local_steps, rate)]

    @classmethod
    def recovery_plan(
        cls, federation: Federation, settings: Settings, context: MethodContext
    ) -> TrainingPlan:
        """Return the plan of the rounds that follow `forget`.

        Args:
            federation: The connection to the sites. All but the leaving ones train.
            settings: The request's settings.
            context: What else the server knows of the run.
        """
        return TrainingPlan(
            federation,
            sites=[site for site in federation.sites if site not in settings.leaving],
            phases=cls.planned_phases(settings, context.further),
            title=context.title or "Recovery",
            seed_label=f"without {join_names(settings.leaving)}",
            ridge_sums=context.ridge_sums,
        )

    @property
    def gentle_recovery(self) -> bool:
        """Whether `forget` leaves the model nearly whole, so that an automatic recovery lowers its rate."""
        return False

    @abstractmethod
    def forget(self, weights: Weights) -> Weights:
        """Return the current model, `weights`, with the influence of the site `self.leaving` removed.

        Recovery starts from the result. Return new arrays, and do not change those of `weights`.
        """

    def prepare(self, weights: Weights) -> Weights:
        """Return `weights` after `forget` and `recalibrate`, which by default run for each leaving site."""
        leaving_sites = self.settings.leaving if self.in_turn else [self.leaving]
        for site in leaving_sites:
            self.leaving = site
            weights = self.result_of("forget", self.forget(weights), weights)
            weights = self.recalibrate(weights)
            self.spend_on_recalibration(weights)
        return weights

    def _begin_history(self, history: UpdateSums, before: Weights, after: Weights) -> None:
        """Carry the sites' summed updates over into `history`, unless they no longer describe the weights."""
        initial = self.vector(self.initial)
        parameters = {name: self.initial[name] for name in self.trainable}
        change = self.vector(after) - initial
        sums = self._context.sums
        if not change.any():  # the training starts afresh
            history.begin((site, self.with_vector(parameters, change)) for site in self.sites)
        elif sums and not self.replaces_weights:
            added = self._added_in_forget
            carried = carried_sums(
                lambda site: self.vector(sums.summed_update(site)),
                self.vector(before) - initial,
                change - sum(added.values()),
                self.shares(self.sites),
                self._hosts,
            )
            history.begin(
                (site, self.with_vector(parameters, own + added.get(site, 0))) for site, own in carried
            )

    @property
    def _hosts(self) -> list[str]:
        """The remaining sites that a part leaves."""
        holders = {self.federation.host_of(name) for name in self.settings.leaving}
        return [site for site in self.sites if site in holders]

    def _conclude(self, weights: Weights) -> Weights:
        """Return `weights` with fresh statistics, since a round's running means lag behind its average."""
        if self._scored and self._scored[0] is weights:
            return self._scored[1]
        return self.recalibrate(weights)

    def recalibrate(self, weights: Weights) -> Weights:
        """Return `weights` with BatchNorm's statistics estimated afresh at the remaining sites.

        This replaces the statistics outright. Recovery alone would only let the old ones fade.
        """
        if not has_batch_norm(weights):
            return weights
        record = to_record(weights)
        calls = []
        for site in self.sites:
            config = self.seed("recalibrate", site) | {"steps": self._recalibration_batches}
            calls.append(self.message(site, "train", RECALIBRATE_CLIENT, config, model=record))
        return self.average(self.gather(calls, weights))

    @property
    def _recalibration_batches(self) -> int:
        batches = self.settings.train.local_steps
        return (
            min(batches, recovery_budget.RECALIBRATION_BATCHES) if self._recovers_automatically else batches
        )

    def message(
        self, site: str, kind: Kind, client: Client, config: Scalars, **arrays: ArrayRecord
    ) -> Message:
        """Return a call as `FedAvg.message` does, and note for the audit if a leaving site is to train."""
        if kind == "train" and site in self.settings.leaving:
            self.details[SITE_TRAINED] = 1
        return super().message(site, kind, client, config, **arrays)

    def spend(self, steps: float) -> None:
        """Count the compute of `steps` training steps against the budget of an automatic recovery."""
        self.details["spent"] = self.details.get("spent", 0) + steps

    def spend_on_recalibration(self, weights: Weights) -> None:
        """Count one recalibration of `weights` against the budget. Recovery's phases count their own."""
        if self._recovers_automatically and has_batch_norm(weights):
            self.spend(recovery_budget.FORWARD * self._recalibration_batches * len(self.sites))

    def length(self, weights: Weights, progress: Progress) -> int:
        """Return the number of rounds of recovery.

        An automatic recovery ends after any phase at whose end `weights` score well enough. It decides from
        `weights` and `progress` alone, which are in the checkpoint, so that a resumed recovery decides alike.
        """
        if self._recovers_automatically:
            for end, share in self._phase_ends.items():
                if progress.rounds < end or (progress.rounds == end and self._has_recovered(weights, share)):
                    return end
        return self.training_plan.rounds

    @property
    def _recovers_automatically(self) -> bool:
        return self.automatic_recovery and self.settings.recover.rounds == AUTO

    @property
    def _phase_ends(self) -> dict[int, float]:
        return recovery_budget.phase_ends(self.training_plan.rounds, self.gentle_recovery)

    def _automatic_phases(self) -> list[Phase]:
        """Return all the phases that an automatic recovery may take."""
        train = self.settings.train
        (planned,) = self.training_plan.phases
        images = sum(sum(self.federation.sites[site].counts["validation"]) for site in self.sites)
        batches = images / train.batch_size + self._recalibration_batches * len(self.sites)
        spent, check = self.details.get("spent", 0), recovery_budget.FORWARD * batches
        phases: list[Phase] = []
        for rounds, steps in recovery_budget.phase_sizes(
            train, self._phase_ends, len(self.sites), spent, check
        ):
            if not phases and self.gentle_recovery and not self.settings.recover.learning_rate:
                phases.append(
                    Phase(rounds, steps, planned.learning_rate * recovery_budget.gentle_rate(rounds))
                )
            else:
                phases.append(Phase(rounds, steps, planned.learning_rate, decays_late=True))
        return phases

    def _has_recovered(self, weights: Weights, used: float) -> bool:
        """Return whether `weights` score nearly as well as the model from before the request, or say why not.

        Args:
            weights: The model at the end of a phase.
            used: The share of retraining's compute that the request has used by then.
        """
        before = scores(over_sites(self._context.before, self.sites, "validation")).get("macro_f1", 0)
        self._scored = weights, self.recalibrate(weights)
        now = self.validation_f1(self._scored[1])
        self.details |= {F1_BEFORE: before, F1_AFTER: now}
        within_budget = used < recovery_budget.budget(self._leaving_share)
        if now >= before - (recovery_budget.EARLY_TOLERANCE if within_budget else recovery_budget.TOLERANCE):
            return True
        found = f"macro-F1 is {now:.1f}, and was {before:.1f}"
        if within_budget:
            events.note(f"Validation {found}, so recovery goes on.")
        elif used < 1:
            events.note(f"Validation {found}, so recovery goes beyond {used:.0%} of retraining's compute.")
        else:
            events.note(
                f"Warning: validation {found}. Recovery has used as much compute as retraining, and ends "
                "here. `iff-fcu audit --retrains 3` tells whether retraining does better."
            )
        return False

    @property
    def _leaving_share(self) -> float:
        """The share of the training images that is at the sites which this request touches."""
        sizes = self._context.sizes
        touched = {self.federation.host_of(name) for name in self.settings.leaving}
        return sum(sizes.get(site, 0) for site in touched) / max(1, sum(sizes.values()))

    def validation_f1(self, weights: Weights) -> float:
        """Return the macro-F1 of `weights` on the remaining sites' validation images.

        Their test images are kept for the audit.
        """
        record = to_record(weights)
        config: Scalars = {"split": "validation"}
        calls = (self.message(site, "evaluate", SITE_CLIENT, config, model=record) for site in self.sites)
        replies = self.federation.exchange(calls).values()
        confusions = [json.loads(str(reply.metrics["validation"])) for reply in replies]
        return scores(pooled(confusions)).get("macro_f1", 0)

    @cached_property
    def training(self) -> FedAvg:
        """The run's own training Strategy, which makes the rounds of recovery.

        It is first needed after `forget`, when the compute that is left for recovery is known.
        """
        if self._recovers_automatically:
            return self._new_training(self._automatic_phases())
        return self._new_training(self.training_plan.phases)

    def _new_training(self, phases: Sequence[Phase]) -> FedAvg:
        """Return the Strategy of `train.strategy`, set up to run `phases` at the remaining sites."""
        strategy_class = registry.find("strategy", self.settings.train.strategy)
        plan = replace(self.training_plan, sites=self.sites, phases=phases)
        training: FedAvg = strategy_class(plan, self.settings)
        return training

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the calls for a round of recovery, as the run's own training Strategy makes them."""
        self._sent = arrays
        return self.training.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Aggregate as the run's training Strategy does, unless the method overrides `aggregate`."""
        if self.aggregates_itself:
            return super().aggregate_train(server_round, replies)
        return self.training.aggregate_train(server_round, replies)

    def fit(
        self,
        weights: Weights,
        sites: Iterable[str],
        *,
        client: Client | None = None,
        learning_rate: float | None = None,
        steps: int | None = None,
        teacher: Weights | None = None,
    ) -> dict[str, Weights]:
        """Have some sites train a model, and return each site's result by its name.

        Args:
            weights: The model that each site starts from.
            sites: The names of the sites that train.
            client: The `TrainClient` to train with. The default is the method's `client` if it has one, or
                else the client of the run's training.
            learning_rate: The learning rate. The default is `train.learning-rate`.
            steps: The number of local steps. The default is `train.local-steps`.
            teacher: The weights of the client's `teacher`. The default is `weights`.

        Raises:
            JobError: A site fails, or the leaving site is to train and `needs` lacks "leaving-site".
        """
        if isinstance(sites, str):
            sites = [sites]
        weights = in_dtypes_of(self.initial, weights)
        if teacher:
            teacher = in_dtypes_of(self.initial, teacher)
        models = self.gather(self.calls(weights, sites, client, learning_rate, steps, teacher), weights)
        return {site: copied(model) for site, model in models.items()}

    def calls(
        self,
        weights: Weights,
        sites: Iterable[str],
        client: Client | None = None,
        learning_rate: float | None = None,
        steps: int | None = None,
        teacher: Weights | None = None,
        relabel: bool = False,
    ) -> list[Message]:
        """Return the calls that `fit` would send, without sending them.

        A method can join several such lists and `gather` them at once, which saves exchanges.

        Args:
            weights: The model that each site starts from.
            sites: The names of the sites that train.
            client: The client to train with. It has the same default as in `fit`, as do those below.
            learning_rate: The learning rate.
            steps: The number of local steps.
            teacher: The weights of the client's `teacher`.
            relabel: Whether the teacher's answers take the place of the true labels.
        """
        sites = list(sites)
        if self.leaving in sites and "leaving-site" not in self.needs:
            raise self._undeclared("leaving-site")
        if set(sites) & set(self.settings.leaving):  # the calls may be those of the run's training
            self.details[SITE_TRAINED] = 1
        train = self.settings.train
        turn = f"forget {next(self._turns)}"
        # A client gets the options of the Strategy that it belongs to.
        sender = self if client or self.client else self._new_training(phases=())
        task: Scalars = {
            "learning-rate": train.learning_rate if learning_rate is None else learning_rate,
            "steps": train.local_steps if steps is None else steps,
        }
        if relabel:
            task["relabel"] = True
        arrays = {"model": to_record(weights)}
        if teacher:
            arrays["teacher"] = to_record(teacher)
        return [
            sender.message(site, "train", client or sender.client, self.seed(turn, site) | task, **arrays)
            for site in sites
        ]

    def gather(self, calls: Iterable[Message], like: Weights) -> dict[str, Weights]:
        """Send `calls`, and return each site's model, read-only. It must have the shapes of `like`."""
        return {site: reply.weights for site, reply in self.federation.exchange(calls, like).items()}

    def steps_in(self, epochs: float) -> int:
        """Return the number of steps in `epochs` passes over the leaving site's training images."""
        images = self.federation.sites[self.leaving].train_size
        return math.ceil(epochs * images / self.settings.train.batch_size)

    def random_weights(self, number: int) -> Weights:
        """Return the weights of a new, untrained model. Each `number` gives another one, reproducibly."""
        from iff_fcu_app.ml.models import initial_weights

        seed = derive_seed(self.settings.seed, "fresh", number)
        return initial_weights(self.spec, pretrained=False, seed=seed)

    def report(self, done: int, total: int) -> None:
        """Show on the progress display that `done` of the `total` steps of `forget` are finished."""
        events.progress(f"Unlearning {self.leaving}", done, total)

    @property
    def history(self) -> History:
        """The sites' updates from the first training. To use them, `needs` must have "history"."""
        if not ("history" in self.needs_under(self.settings) and self._context.history):
            raise self._undeclared("history")
        if not self.replaces_weights:
            self.details[UPDATES_READ] = 1
        return self._context.history

    def public_images(self) -> NDArray[np.uint8]:
        """Return the public images, as uint8 in the shape (n, size, size, 3).

        Raises:
            JobError: `needs` lacks "public-data".
        """
        if not ("public-data" in self.needs and self._context.public_images):
            raise self._undeclared("public-data")
        return self._context.public_images()

    def _undeclared(self, need: Need) -> JobError:
        """Return the error for a method that uses `need` without listing it in `needs`."""
        return JobError(f"{type(self).__name__} uses what it does not declare. Add '{need}' to its needs.")
