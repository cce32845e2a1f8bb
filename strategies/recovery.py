"""What follows a method's own step: fresh BatchNorm statistics, and rounds at the remaining sites."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from iff_fcu_app.core import events, registry
from iff_fcu_app.core.config import AUTO, Settings
from iff_fcu_app.core.messages import Kind, Scalars, to_record
from iff_fcu_app.core.metrics import over_sites, split_to_judge_by
from iff_fcu_app.core.store.request import join_names
from iff_fcu_app.core.weights import Weights, has_batch_norm
from strategies import recovery_budget
from strategies.fedavg import FedAvg
from strategies.method_context import MethodContext
from strategies.scoring import stats_on
from strategies.training_plan import Phase, TrainingPlan, sampled_count
from strategies.transport.federation import Federation

RECALIBRATE_CLIENT = "clients.recalibrate:RecalibrateClient"


class Recovery(FedAvg):
    """Has the run's own training Strategy make the rounds of a recovery, and decides when they end.

    Args:
        federation: The connection to the leaving and the remaining sites.
        settings: The request's settings.
        context: What else the server knows of the run.

    Attributes:
        recalibrates: Whether BatchNorm's statistics are estimated afresh, before and after the rounds.
        automatic_recovery: Whether the compute budget decides the rounds if `recover.rounds` is `auto`.
    """

    recalibrates: ClassVar[bool] = True
    automatic_recovery: ClassVar[bool] = True
    _unsaved = (*FedAvg._unsaved, "_context", "_last_checked")

    def __init__(self, federation: Federation, settings: Settings, context: MethodContext) -> None:
        super().__init__(self.recovery_plan(federation, settings, context), settings)
        self._context = context
        self._rounds_before = 0  # those that came before the first round of `_training`
        self._last_checked: tuple[Weights, Weights] | None = (
            None  # a phase's last model, and that recalibrated
        )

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
    def _gentle_recovery(self) -> bool:
        """Whether `forget` leaves the model nearly whole, so that an automatic recovery lowers its rate."""
        return False

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the messages of a round of recovery, as the run's own training Strategy makes them."""
        return self._training.configure_train(server_round - self._rounds_before, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Aggregate as the run's training Strategy does, unless the method overrides `aggregate`."""
        if self._aggregates_itself:
            return super().aggregate_train(server_round, replies)
        return self._training.aggregate_train(server_round - self._rounds_before, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the messages that score a round's model, as the run's training Strategy makes them."""
        return self._training.configure_evaluate(server_round - self._rounds_before, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Return the scores in `replies`, as the run's training Strategy aggregates them."""
        return self._training.aggregate_evaluate(server_round - self._rounds_before, replies)

    def recalibrate(self, weights: Weights) -> Weights:
        """Return `weights` with BatchNorm's statistics estimated afresh at the remaining sites.

        This replaces the statistics outright. Recovery alone would only let the old ones fade.
        """
        if not (self.recalibrates and has_batch_norm(weights)):
            return weights
        record = to_record(weights)
        calls = []
        for site in self.sites:
            config = self._seed("recalibrate", site) | {"steps": self._recalibration_batches(site)}
            calls.append(self._message(site, "train", RECALIBRATE_CLIENT, config, model=record))
        replies = self._federation.exchange(calls, weights)
        return self.average({site: reply.weights for site, reply in replies.items()})

    def _recalibration_batches(self, site: str) -> int:
        if self._recovers_automatically:
            return min(self._steps_at(site), recovery_budget.RECALIBRATION_BATCHES)
        return self._steps_at(site)

    def _set_rounds(self, rounds: int) -> None:
        super()._set_rounds(rounds)
        self.settings = self.settings.changed("recover", rounds=rounds)

    def _begin_round(self, number: int, weights: Weights) -> float:
        self._sent = weights
        return self._training._begin_round(number - self._rounds_before, weights)

    def _sampled(self, number: int) -> Sequence[str]:
        return self._training._sampled(number - self._rounds_before)

    def _call_in_round(
        self, number: int, site: str, kind: Kind, config: Scalars, arrays: dict[str, ArrayRecord]
    ) -> Message:
        return self._training._call_in_round(number - self._rounds_before, site, kind, config, arrays)

    @contextmanager
    def _only_sites(self, sites: list[str]) -> Iterator[None]:
        with super()._only_sites(sites), self._training._only_sites(sites):
            yield

    @cached_property
    def _trainable(self) -> list[str]:
        """Taken from the sums if there are any. Building the model costs the server seconds of imports."""
        sums = self._context.sums
        return sums.parameter_names() if sums else super()._trainable

    @property
    def _evaluates_itself(self) -> bool:
        return super()._evaluates_itself or self._training._evaluates_itself

    def _conclude(self, weights: Weights) -> Weights:
        """Return `weights` with fresh statistics, since a round's running means lag behind its average."""
        if self._last_checked and self._last_checked[0] is weights:
            return self._last_checked[1]
        return self.recalibrate(weights)

    def _spend(self, steps: float) -> None:
        """Count the compute of `steps` training steps against the budget of an automatic recovery."""
        self._details["spent"] = self._details.get("spent", 0) + steps

    def _spend_on_recalibration(self, weights: Weights) -> None:
        """Count one recalibration of `weights` against the budget. Recovery's phases count their own."""
        if self._recovers_automatically and self.recalibrates and has_batch_norm(weights):
            self._spend(recovery_budget.FORWARD * sum(map(self._recalibration_batches, self.sites)))

    @property
    def _steps_in_round(self) -> float:
        """The steps that the remaining sites together take in a full round, on average."""
        sampled = sampled_count(self.settings.train, len(self.sites))
        return sum(map(self._steps_at, self.sites)) * sampled / len(self.sites)

    def _length(self, weights: Weights) -> int:
        """Return the number of rounds of recovery.

        An automatic recovery ends after any phase at whose end `weights` score well enough. It decides from
        `weights` and the progress alone, which are in the checkpoint, so that a resumed one decides alike.
        """
        done = self._progress.rounds
        if self._recovers_automatically:
            for end, share in self._phase_ends.items():
                if done < end or (done == end and self._has_recovered(weights, share)):
                    return end
        return self._plan.rounds

    @property
    def _recovers_automatically(self) -> bool:
        return type(self).automatic_recovery and self.settings.recover.rounds == AUTO

    @property
    def _phase_ends(self) -> dict[int, float]:
        return recovery_budget.phase_ends(self._plan.rounds, self._gentle_recovery)

    def _automatic_phases(self) -> list[Phase]:
        """Return all the phases that an automatic recovery may take."""
        train = self.settings.train
        (planned,) = self._plan.phases
        images = sum(sum(self._federation.sites[site].counts["validation"]) for site in self._all_sites)
        batches = images / train.batch_size + sum(map(self._recalibration_batches, self.sites))
        # The budget counts in rounds in which every site takes `train.local-steps` steps.
        scale = train.local_steps * len(self.sites) / self._steps_in_round
        spent, check = scale * self._details.get("spent", 0), scale * recovery_budget.FORWARD * batches
        phases: list[Phase] = []
        for rounds, steps in recovery_budget.phase_sizes(
            train, self._phase_ends, len(self.sites), spent, check
        ):
            if not phases and self._gentle_recovery and not self.settings.recover.learning_rate:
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
        split = split_to_judge_by(self._context.before, self._all_sites)
        task = self._run_task
        before = task.scores(over_sites(self._context.before, self._all_sites, split)).get("score", 0)
        self._last_checked = weights, self.recalibrate(weights)
        now = task.scores(stats_on(self._federation, self._last_checked[1], self._all_sites, split)).get(
            "score", 0
        )
        key = "validation_score" if task.score_name else "validation_macro_f1"
        self._details |= {f"{key}_before": before, key: now}
        within_budget = used < recovery_budget.budget(self._leaving_share)
        if now >= before - (recovery_budget.EARLY_TOLERANCE if within_budget else recovery_budget.TOLERANCE):
            return True
        found = f"{task.score_name or 'macro-F1'} is {now:.1f}, and was {before:.1f}"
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
        touched = {self._federation.host_of(name) for name in self.settings.leaving}
        return sum(sizes.get(site, 0) for site in touched) / max(1, sum(sizes.values()))

    @cached_property
    def _training(self) -> FedAvg:
        """The run's own training Strategy, which makes the rounds of recovery.

        It is first needed after `forget`, when the compute that is left for recovery is known. It is new, so
        a server's momentum holds nothing of a removed site.
        """
        return self._new_training(self._phases_of_training())

    def _phases_of_training(self) -> Sequence[Phase]:
        """Return the phases that `_training` is to run."""
        return self._automatic_phases() if self._recovers_automatically else self._plan.phases

    def _new_training(self, phases: Sequence[Phase]) -> FedAvg:
        """Return the Strategy of `train.strategy`, set up to run `phases` at the remaining sites."""
        strategy_class = registry.find("strategy", self.settings.train.strategy)
        plan = replace(self._plan, sites=self._all_sites, phases=phases, earlier_rounds=self._rounds_before)
        training: FedAvg = strategy_class(plan, self.settings)
        return training
