"""What unlearning methods share: forget, re-estimate BatchNorm, then recover without the site."""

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
from iff_fcu_app.core.messages import Scalars, to_record
from iff_fcu_app.core.metrics import Evaluation, over_sites, pooled, scores
from iff_fcu_app.core.registry import Need, Role
from iff_fcu_app.core.seeds import derive_seed
from iff_fcu_app.core.store.checkpoint_folder import Progress
from iff_fcu_app.core.store.history import History
from iff_fcu_app.core.store.request import join_names
from iff_fcu_app.core.weights import Weights, copied, in_dtypes_of
from strategies import recovery_budget
from strategies.fedavg import Client, FedAvg
from strategies.training_plan import Phase, TrainingPlan
from strategies.transport.federation import SITE_CLIENT, Federation


@dataclass(frozen=True)
class MethodContext:
    """What the server holds, beside the current model."""

    initial: Weights  # from before any training
    history: History | None = None
    public_images: Callable[[], NDArray[np.uint8]] | None = None
    digests: Collection[str] = ()  # of every site's data, none of which is public
    further: Sequence[int] = ()  # the rounds of each further training so far
    before: Evaluation = field(default_factory=dict)  # of the current model
    sizes: Mapping[str, int] = field(default_factory=dict)  # the training images of each site in the model
    title: str = ""  # for the progress display, in place of the method's own


class Method(FedAvg):
    role: ClassVar[Role] = "method"
    client: Client = ""  # for `fit`; by default the training's

    # The method's traits. Other code asks for these, and never for a method's name.
    needs: ClassVar[Collection[str]] = ("leaving-site",)  # each a registry.Need
    in_turn: ClassVar[bool] = True  # where several sites leave, `forget` runs for each
    replaces_weights: ClassVar[bool] = False  # the history no longer describes the model that it leaves
    automatic_recovery: ClassVar[bool] = True  # with recover.rounds = auto, the budget decides the rounds
    chooses_method: ClassVar[bool] = False  # it does not run itself, but stands for another method
    ablations: ClassVar[Sequence[str]] = ()  # what `sweep` varies by default, each as for --vary
    # The starts of the keys that decide its model, beside its own options, and the exceptions among them.
    settings_read: ClassVar[tuple[str, ...]] = ("unlearn.", "recover.")
    settings_ignored: ClassVar[Collection[str]] = ()

    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        super().__init__(self.recovery_plan(federation, settings, context), settings)
        self.initial, self._context = context.initial, context
        self.leaving = next(iter(settings.leaving), "")
        self._turns = count(1)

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
        return [Phase(settings.recovery_rounds, settings.train.local_steps, rate)]

    @classmethod
    def recovery_plan(
        cls, federation: Federation, settings: Settings, context: MethodContext
    ) -> TrainingPlan:
        """Return the plan of those rounds, from the constructor's arguments."""
        return TrainingPlan(
            federation,
            sites=[site for site in federation.sites if site not in settings.leaving],
            phases=cls.planned_phases(settings, context.further),
            title=context.title or "Recovery",
            seed_label=f"without {join_names(settings.leaving)}",
        )

    @property
    def gentle_recovery(self) -> bool:
        """Whether `forget` leaves the model nearly whole, so that an automatic recovery lowers its rate."""
        return False

    @abstractmethod
    def forget(self, weights: Weights) -> Weights:
        """Remove the leaving site's influence from the current model."""

    def prepare(self, weights: Weights) -> Weights:
        for site in self.settings.leaving if self.in_turn else [self.leaving]:
            self.leaving = site
            weights = self.recalibrate(self.result_of("forget", self.forget(weights), weights))
        return weights

    def recalibrate(self, weights: Weights) -> Weights:
        """Replace BatchNorm's statistics outright. Recovery alone would only let the old ones fade."""
        client, record = "clients.recalibrate:RecalibrateClient", to_record(weights)
        batches = self.settings.train.local_steps
        if self.settings.recover.rounds == AUTO:  # at least one round follows
            batches = min(batches, recovery_budget.RECALIBRATION_BATCHES)
            self.spend(recovery_budget.FORWARD * batches * len(self.sites))
        calls = (
            self.message(s, "train", client, self.seed("recalibrate", s) | {"steps": batches}, model=record)
            for s in self.sites
        )
        return self.average(self.gather(calls, weights))

    def spend(self, steps: float) -> None:
        """Counts compute, in training steps, against the budget of an automatic recovery."""
        self.details["spent"] = self.details.get("spent", 0) + steps

    def length(self, weights: Weights, progress: Progress) -> int:
        """Return the rounds of recovery. An automatic one ends after its first phase, if that was enough."""
        if self._recovers_automatically:
            # This asks the checkpoint alone, so that a resumed recovery decides alike.
            first = self.training.training_plan.phases[0].rounds
            if progress.rounds < first or (progress.rounds == first and self._has_recovered(weights)):
                return first
        return self.training_plan.rounds

    @property
    def _recovers_automatically(self) -> bool:
        return self.automatic_recovery and self.settings.recover.rounds == AUTO

    def _automatic_phases(self) -> list[Phase]:
        """The phase that the budget leaves room for, and then the rest of the planned rounds."""
        train, (planned,) = self.settings.train, self.training_plan.phases
        images = sum(sum(self.federation.sites[site].counts["validation"]) for site in self.sites)
        spent = self.details.get("spent", 0)
        rounds, steps = recovery_budget.first_phase_size(train, len(self.sites), images, spent)
        rate = planned.learning_rate
        if self.gentle_recovery and not self.settings.recover.learning_rate:
            rate *= recovery_budget.gentle_rate(rounds)
        return [Phase(rounds, steps, rate), replace(planned, rounds=planned.rounds - rounds)]

    def _has_recovered(self, weights: Weights) -> bool:
        was = scores(over_sites(self._context.before, self.sites, "validation")).get("macro_f1", 0)
        if (now := self.validation_f1(weights)) < was - recovery_budget.TOLERANCE:
            events.note(f"Validation macro-F1 is {now:.1f}, and was {was:.1f}, so recovery goes on.")
        return now >= was - recovery_budget.TOLERANCE

    def validation_f1(self, weights: Weights) -> float:
        """At the remaining sites. The audit judges on their test images."""
        record, config = to_record(weights), Scalars(split="validation")
        calls = (self.message(site, "evaluate", SITE_CLIENT, config, model=record) for site in self.sites)
        replies = self.federation.exchange(calls).values()
        return scores(pooled(json.loads(str(r.metrics["validation"])) for r in replies)).get("macro_f1", 0)

    @cached_property
    def training(self) -> FedAvg:
        """The run's own training Strategy, which makes the rounds of recovery.

        It is first needed after `forget`, when the compute that is left for recovery is known.
        """
        return self._new_training(
            self._automatic_phases() if self._recovers_automatically else self.training_plan.phases
        )

    def _new_training(self, phases: Sequence[Phase]) -> FedAvg:
        kind = registry.find("strategy", self.settings.train.strategy)
        training: FedAvg = kind(replace(self.training_plan, sites=self.sites, phases=phases), self.settings)
        return training

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = arrays
        return self.training.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        if self.aggregates_itself:  # the method has a rule of its own for recovery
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
        """Each site's model after training from `weights`. By default, as in the run's first round."""
        weights, sites = in_dtypes_of(self.initial, weights), [sites] if isinstance(sites, str) else sites
        teacher = teacher and in_dtypes_of(self.initial, teacher)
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
    ) -> list[Message]:
        """The messages of `fit`. To gather several sets at once saves exchanges."""
        if self.leaving in (sites := list(sites)) and "leaving-site" not in self.needs:
            raise self._undeclared("leaving-site")
        train, turn = self.settings.train, f"forget {next(self._turns)}"
        # A client gets the options of the Strategy that it belongs to.
        sender = self if client or self.client else self._new_training(phases=())
        task: Scalars = {
            "learning-rate": train.learning_rate if learning_rate is None else learning_rate,
            "steps": train.local_steps if steps is None else steps,
        }
        arrays = {"model": to_record(weights)} | ({"teacher": to_record(teacher)} if teacher else {})
        return [
            sender.message(site, "train", client or sender.client, self.seed(turn, site) | task, **arrays)
            for site in sites
        ]

    def gather(self, calls: Iterable[Message], like: Weights) -> dict[str, Weights]:
        return {site: reply.weights for site, reply in self.federation.exchange(calls, like).items()}

    def steps_in(self, epochs: float) -> int:
        """Over the leaving site's training images."""
        return math.ceil(
            epochs * self.federation.sites[self.leaving].train_size / self.settings.train.batch_size
        )

    def random_weights(self, number: int) -> Weights:
        from iff_fcu_app.ml.models import initial_weights

        return initial_weights(
            self.spec, pretrained=False, seed=derive_seed(self.settings.seed, "fresh", number)
        )

    def report(self, done: int, total: int) -> None:
        events.progress(f"Unlearning {self.leaving}", done, total)

    @property
    def history(self) -> History:
        if not ("history" in self.needs and self._context.history):
            raise self._undeclared("history")
        return self._context.history

    def public_images(self) -> NDArray[np.uint8]:
        if not ("public-data" in self.needs and self._context.public_images):
            raise self._undeclared("public-data")
        return self._context.public_images()

    def _undeclared(self, need: Need) -> JobError:
        return JobError(f"{type(self).__name__} uses what it does not declare. Add '{need}' to its needs.")
