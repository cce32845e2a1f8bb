"""The resumable loop of rounds, which is `start` in every training Strategy and every method."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result as FlowerResult
from flwr.serverapp.strategy import Strategy

from iff_fcu_app.core import events, state
from iff_fcu_app.core.config import Settings
from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.messages import MODEL, Kind, Reply, Scalars, to_record, to_weights, unpack_reply
from iff_fcu_app.core.metrics import pooled
from iff_fcu_app.core.store.checkpoint_folder import CheckpointFolder, Progress, Result
from iff_fcu_app.core.store.history import UpdateSums
from iff_fcu_app.core.tasks.task import Task
from iff_fcu_app.core.weights import Weights, check_weights, in_dtypes_of
from strategies.cost_meter import CostMeter
from strategies.curves import Curves
from strategies.saved_state import attributes_of, restore
from strategies.scoring import score_model, stats_on
from strategies.training_plan import TrainingPlan
from strategies.transport.site_grid import SiteGrid

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class RoundLoop(Strategy):
    """Runs Flower's hooks round by round, as Flower's own `start` does, and can resume after any round.

    Unlike Flower's loop, it keeps each array's dtype, sums in site order, and stops on a missing reply.
    Every member that is not public begins with an underscore, so that users' subclasses may use any other
    name.

    Args:
        training_plan: The sites that train, and the rounds that they take.
        settings: The job's settings.
    """

    # These attributes are made anew for each job. All others are in the checkpoint, a subclass's too.
    _unsaved: ClassVar[tuple[str, ...]] = (
        *("settings", "_plan", "_federation", "_details", "_progress", "_meter", "_start_weights"),
        *("_checkpoint", "_sums", "_curves", "_evaluate_fn", "_outcome", "_unwritten"),
    )

    def __init__(self, training_plan: TrainingPlan, settings: Settings) -> None:
        self.settings = settings
        self.sites = [site for site in training_plan.sites if site not in training_plan.only_scoring]
        self._plan = training_plan
        self._federation = training_plan.federation
        self._details: dict[str, float] = {}  # what has been measured, which the result stores
        self._progress = Progress()
        self._checkpoint: CheckpointFolder | None = None
        self._sums: UpdateSums | None = None  # where the sites' updates are recorded, if they are to be kept
        self._unwritten: tuple[Weights, Progress, bytes] | None = None  # a checkpoint that waits for the sums
        self._curves: Curves | None = None
        self._is_resumable = True

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> FlowerResult:
        """Run the whole training or the whole method, and return its model with each round's metrics.

        Args:
            grid: The grid that the Strategy was built for.
            initial_arrays: The model to start from. It is ignored if a job resumes from a checkpoint.
            num_rounds: The rounds of training or of recovery. By default, the settings decide.
            timeout: Is not used, because `compute.timeout` holds.
            train_config: What `configure_train` gets as its config in every round.
            evaluate_config: What `configure_evaluate` gets.
            evaluate_fn: Is called with 0 and the first model, and then with each round's number and model.
        """
        if num_rounds is not None:
            self._set_rounds(num_rounds)
        self._train_config = ConfigRecord() if train_config is None else train_config
        self._has_own_rate = "learning-rate" in self._train_config
        self._evaluate_config = ConfigRecord() if evaluate_config is None else evaluate_config
        self._evaluate_fn = evaluate_fn
        self._outcome = FlowerResult()
        self._start_weights = to_weights(initial_arrays)
        self._federation.site_states = {}
        self._evaluate_centrally(0, self._start_weights)
        if self._checkpoint and self.settings.report.tensorboard:
            self._curves = Curves(self._checkpoint.folder)
        try:
            self._outcome.arrays = to_record(self._run(self._start_weights))
        finally:
            self._write_checkpoint()  # so that a site's failure costs no finished round
            if self._curves:
                self._curves.close()
        return self._outcome

    def summary(self) -> None:
        """Show the number of rounds and the training sites."""
        events.note(f"{self._plan.title}: {self._plan.rounds} rounds on {', '.join(self.sites)}.")

    @property
    def _run_task(self) -> Task:
        return self._federation.task

    @property
    def _all_sites(self) -> list[str]:
        """The sites that train, and those that have only validation and test images."""
        return [site for site in self._plan.sites if site in (*self.sites, *self._plan.only_scoring)]

    def _set_rounds(self, rounds: int) -> None:
        self._plan = replace(self._plan, phases=[replace(self._plan.phases[0], rounds=rounds)])

    def _run(self, weights: Weights) -> Weights:
        """Return the model after all rounds from `weights`, or from the checkpoint if there is one."""
        weights = self._resume_or_prepare(weights)
        announced_rounds = 0
        while self._progress.rounds < (rounds := self._length(weights)):
            if rounds != announced_rounds:
                events.progress(self._plan.title, self._progress.rounds, rounds)
                announced_rounds = rounds
            number = self._progress.rounds + 1
            weights, metrics, absent = self._run_round(number, rounds, weights)
            metrics |= self._evaluate_round(number, weights)
            self._progress = self._progress.after_round(absent, self._plan.earlier_rounds)
            self._end_round(weights, metrics)
            events.progress(
                self._plan.title, number, rounds, f"loss {metrics['loss']:.3f}" if "loss" in metrics else ""
            )
        self._write_checkpoint()
        if self._progress.rounds:
            weights = self._conclude(weights)
        self._update_progress()  # `_length` and `_conclude` may have sent messages, and measured something
        if self._sums:
            self._sums.close(self._progress.rounds)
        return weights

    def _resume_or_prepare(self, weights: Weights) -> Weights:
        """Return the model that the next round starts from, and set the progress that has led to it."""
        saved = self._checkpoint.resume() if self._checkpoint else None
        if saved:
            weights, self._progress, saved_state = saved
            self._details = dict(self._progress.details)
            if saved_state:
                attributes, self._federation.site_states = state.load(saved_state)
                restore(self, attributes)
            place = f"round {self._progress.rounds} of {self._plan.rounds}"
            if self._progress.forgetting:
                place = f"round {self._progress.forget_rounds} of the method's own step"
            events.note(f"{self._plan.title} resumes after {place}.")
        self._meter = CostMeter(self._federation, self._progress)
        if not saved or self._progress.forgetting:
            weights = self._prepare(weights)
            self._progress = self._progress.model_copy(update={"forgetting": False})
            self._save(weights)
        return weights

    def _run_round(
        self, number: int, rounds: int, weights: Weights
    ) -> tuple[Weights, dict[str, Any], list[str]]:
        """Run round `number` of `rounds`, and return the new model, its metrics and the absent sites."""
        learning_rate = self._begin_round(number, weights)
        if not self._has_own_rate:
            self._train_config["learning-rate"] = learning_rate
        grid = SiteGrid(self._federation, self._sampled(number), partial(self._call_in_round, number))
        messages = self.configure_train(number, to_record(weights), self._train_config, grid)
        replies, absent = grid.send_with_quorum(messages, weights, self._plan.quorum)
        if not replies:
            raise JobError(f"{type(self).__name__}.configure_train has called no site in round {number}.")
        answers = {site: unpack_reply(reply) for site, reply in replies.items()}  # a hook may empty `replies`
        with self._only_sites(list(replies)):
            arrays, metrics = self.aggregate_train(number, list(replies.values()))
        if metrics is not None:
            self._outcome.train_metrics_clientapp[number] = metrics
        logged = {**round_metrics(self._run_task, list(answers.values())), **(metrics or {})}
        if validated := self._validate_elsewhere(number, weights):
            logged |= round_metrics(self._run_task, [*answers.values(), *validated])
        after = weights if arrays is None else self._result_of("aggregate_train", to_weights(arrays), weights)
        if self._sums:  # last, so that after a failure they still fit the checkpoint that waits for them
            self._record_updates(self._sums, number, rounds, weights, answers)
        return after, logged, absent

    def _validate_elsewhere(self, number: int, weights: Weights) -> list[Reply]:
        """Have the sites that do not train validate `weights`. A round with a quorum waits for none."""
        records = self._federation.sites
        sites = [site for site in self._plan.only_scoring if any(records[site].counts["validation"])]
        if self._plan.quorum or not sites:
            return []
        arrays = {MODEL: to_record(weights)}
        calls = (self._call_in_round(number, site, "evaluate", {}, arrays) for site in sites)
        return list(self._federation.exchange(calls).values())

    def _evaluate_round(self, number: int, weights: Weights) -> dict[str, Any]:
        """Run the hooks of evaluation on the model after round `number`, and return what they measure."""
        figures = self._evaluate_centrally(number, weights)
        # A job has each model validated in the next round's call, which saves an exchange.
        if self._checkpoint is None or self._evaluates_itself:
            grid = SiteGrid(self._federation, self._all_sites, partial(self._call_in_round, number))
            messages = self.configure_evaluate(number, to_record(weights), self._evaluate_config, grid)
            replies, _ = grid.send_with_quorum(messages, None, self._plan.quorum)
            if (metrics := self.aggregate_evaluate(number, list(replies.values()))) is not None:
                self._outcome.evaluate_metrics_clientapp[number] = metrics
                figures |= {f"evaluate_{name}": value for name, value in metrics.items()}
        return figures

    def _evaluate_centrally(self, number: int, weights: Weights) -> dict[str, Any]:
        metrics = self._evaluate_fn(number, to_record(weights)) if self._evaluate_fn else None
        if metrics is None:
            return {}
        self._outcome.evaluate_metrics_serverapp[number] = metrics
        return {f"server_{name}": value for name, value in metrics.items()}

    def _end_round(self, weights: Weights, metrics: dict[str, Any], save: bool = True) -> None:
        """Log the round that has led to `weights` with its `metrics`, and `save` a checkpoint."""
        if not self._checkpoint:
            return
        progress = self._update_progress()
        if self._curves:
            with self._meter.paused():  # it is for the user to look at, and no method reads it
                leaving = [site for site in self._federation.sites if site not in self._plan.sites]
                on_removed = self._run_task.overall(stats_on(self._federation, weights, leaving, "train"))
                if on_removed is not None:
                    metrics = metrics | {"error_forget": 100 - on_removed}
            if progress.forgetting:
                self._curves.add("forget", progress.forget_rounds, metrics)
            else:
                self._curves.add("train", self._plan.earlier_rounds + progress.rounds, metrics)
        self._checkpoint.log_round(progress, metrics)
        if save:
            self._save(weights)

    def _update_progress(self) -> Progress:
        self._progress = self._meter.added_to(self._progress).model_copy(update={"details": self._details})
        return self._progress

    def _save(self, weights: Weights) -> None:
        """Write a checkpoint with `weights`, unless the Strategy has state that no checkpoint can hold."""
        if not (self._checkpoint and self._is_resumable):
            return
        try:
            saved_state = state.dump((attributes_of(self), self._federation.site_states))
        except state.UnsavableError as error:
            self._is_resumable, self._unwritten = False, None
            self._checkpoint.drop_checkpoint()
            events.note(
                f"Warning: {type(self).__name__} keeps a value that cannot be saved ({error}), so an "
                f"interrupted job will start this model afresh. A checkpoint can hold {state.KINDS}."
            )
        else:
            self._unwritten = (weights, self._update_progress().model_copy(deep=True), saved_state)
            if not (self._sums and self._sums.may_wait):
                self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        """Write the latest checkpoint if it still waits, after the sums that a resumed job would need."""
        if self._checkpoint and self._unwritten:
            (weights, progress, saved_state), self._unwritten = self._unwritten, None
            if self._sums is None or self._sums.flush(progress.rounds):
                self._checkpoint.save(weights, progress, saved_state)

    @contextmanager
    def _only_sites(self, sites: list[str]) -> Iterator[None]:
        """Have `self.sites` name only the `sites` of one round during the block."""
        all_sites, self.sites = self.sites, sites
        try:
            yield
        finally:
            self.sites = all_sites

    def _result_of(self, hook: str, weights: object, like: Weights) -> Weights:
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

    def _prepare(self, weights: Weights) -> Weights:
        """Return the model that the first round starts from. By default, that is `weights` unchanged."""
        return weights

    def _length(self, weights: Weights) -> int:
        """Return the total number of rounds. It is asked before each round, with the latest `weights`."""
        return self._plan.rounds

    def _conclude(self, weights: Weights) -> Weights:
        """Return the finished model, given the last round's. By default, that is `weights` unchanged."""
        return weights

    @abstractmethod
    def _begin_round(self, number: int, weights: Weights) -> float:
        """Note that round `number` starts from `weights`, and return the round's learning rate."""

    @abstractmethod
    def _sampled(self, number: int) -> Sequence[str]:
        """Return the sites that may train in round `number`."""

    @abstractmethod
    def _call_in_round(
        self, number: int, site: str, kind: Kind, config: Scalars, arrays: dict[str, ArrayRecord]
    ) -> Message:
        """Return the call that carries a hook's message of round `number` to `site`."""

    @abstractmethod
    def _record_updates(
        self, sums: UpdateSums, number: int, rounds: int, before: Weights, answers: Mapping[str, Reply]
    ) -> None:
        """Add round `number` of `rounds` to `sums`. It has led from the model `before` to the `answers`."""

    @property
    @abstractmethod
    def _evaluates_itself(self) -> bool:
        """Whether a subclass has overridden a hook of evaluation, which must then run in every round."""


def round_metrics(task: Task, replies: Sequence[Reply]) -> dict[str, float]:
    """Return the mean loss in `replies`, and the `task`'s validation scores of the model that they got."""
    metrics = {}
    if trained := [reply for reply in replies if "loss" in reply.metrics and reply.examples]:
        examples = sum(reply.examples for reply in trained)
        metrics["loss"] = sum(float(reply.metrics["loss"]) * reply.examples for reply in trained) / examples
    stats = pooled(
        json.loads(str(each.metrics["validation"])) for each in replies if "validation" in each.metrics
    )
    metrics |= {f"validation_{name}_before": score for name, score in task.scores(stats).items()}
    return metrics


def make_model(
    strategy: RoundLoop, weights: Weights, checkpoint: CheckpointFolder, sums: UpdateSums | None = None
) -> tuple[Weights, Result]:
    """Have a Strategy make a model through its `start`, with checkpoints, and return it with its result.

    Args:
        strategy: The training Strategy or the method.
        weights: The model to start from.
        checkpoint: The folder for the checkpoints, from which this resumes.
        sums: Where to record the sites' updates, if they are to be kept.
    """
    strategy._checkpoint, strategy._sums = checkpoint, sums
    outcome = strategy.start(strategy._federation.grid, to_record(weights))
    if not isinstance(outcome, FlowerResult):
        raise JobError(f"{type(strategy).__name__}.start must return the Result of `super().start`.")
    weights = strategy._result_of("start", to_weights(outcome.arrays), weights)
    return weights, score_model(strategy._federation, weights, strategy._progress, strategy._plan.quorum)
