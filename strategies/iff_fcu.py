"""The server's side of IFF-FCU (arXiv 2605.26715). docs/methods.md gives the formulas."""

import json
import math
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord

from iff_fcu_app.core import events
from iff_fcu_app.core.config import AUTO, Settings
from iff_fcu_app.core.messages import Scalars, to_record
from iff_fcu_app.core.metrics import over_sites
from iff_fcu_app.core.store.checkpoint_folder import MEMBERSHIP_READ
from iff_fcu_app.core.weights import Weights, flatten, with_norm
from strategies.drift import measure_drifts
from strategies.method import EVERY_TASK, RUNS_TRAINING, Method
from strategies.recovery_budget import FORWARD

MEMBERSHIP_CLIENT = "clients.membership:MembershipClient"

# What unlearn.alpha = auto tries: the paper's default, the paper's best value, and its largest.
ALPHAS = (0.2, 0.7, 2)

# These constants make the automatic strength.
STEP_SHARE = 0.015  # the leaving site's steps, as a share of those that retraining would take
FEWEST_STEPS = 20
REACH = 7  # the steps times their rate, after the move, in units of how far the training has moved a weight
# The first move keeps a share of the distance from the downgraded weights. A model that errs on few of its
# training images has memorised more, and so keeps less. Between the two errors, the share is interpolated.
TRAINING_ERRORS, KEPT_SHARES = (5, 15), (0.25, 0.5)
MOST_MOVES = 3  # each further move keeps half of the distance
UNRELATED = 0.1  # a model with a lower cosine to the downgraded weights was not trained from them

LEAST_FGMP_SHARE = 0.5  # if FGMP reaches less of the weights, the user is told


class IffFcu(Method):
    """Has the leaving site unlearn by a contrastive loss, on blends of its images and mixup samples.

    If `unlearn.learning-rate` is a number, this is the paper's form of the method. If it is `auto`, the model
    then also moves towards the downgraded weights, until the site's training images look like its validation
    images. The method has no `Options`, because its settings are under `unlearn`.

    To change the mixup, the loss or FGMP, set `client` to a subclass of `IffFcuClient`.

    Example:
        class NoFgmpClient(IffFcuClient):
            def fgmp(self, model, trained):
                pass

        class NoFgmp(IffFcu):
            client = NoFgmpClient
    """

    client = "clients.iff_fcu:IffFcuClient"
    needs = ("leaving-site",)
    tasks = EVERY_TASK
    ablations: ClassVar[Sequence[str]] = ("unlearn.alpha=0.2,0.5,0.7,2", "unlearn.p-mixup=0.25,0.5,0.75,1")

    @classmethod
    def needs_under(cls, settings: Settings) -> set[str]:
        """Return the usual needs, and also public images if `settings` take the mixup samples from them."""
        # A deployed site names its own folder of public images.
        if cls.mixup_source(settings) == "public" and not settings.deployed:
            return {*cls.needs, "public-data"}
        return set(cls.needs)

    @classmethod
    def depends_on(cls, key: str, settings: Settings) -> bool:
        """Count the `key` unlearn.drift under automatic `settings`, so that released sweeps still run."""
        if key == "unlearn.drift":
            return settings.unlearn.learning_rate == AUTO
        return super().depends_on(key, settings)

    @classmethod
    def mixup_source(cls, settings: Settings) -> str | None:
        """Return `unlearn.retain-source`, or None if `settings` turn mixup off."""
        return settings.unlearn.retain_source if settings.unlearn.p_mixup > 0 else None

    def forget(self, weights: Weights) -> Weights:
        """Have the leaving site unlearn from `weights` once for each alpha, and go on with the best model."""
        self._report(0, 1)
        unlearn = self.settings.unlearn
        automatic = unlearn.learning_rate == AUTO
        arrays = {"downgraded": to_record(self.initial)}
        config = self._seed("unlearn", self.leaving)
        together = self._unlearning_together
        if automatic:
            if self.leaving == together[0]:
                self._task = self._automatic_task(weights, len(together))
            config |= self._task
        else:
            config |= {"learning-rate": unlearn.learning_rate, "steps": unlearn.steps}
        if self._mixes():
            config["mixup-source"] = unlearn.retain_source
            if unlearn.retain_source == "brokered":
                arrays["pool"] = to_record(self._brokered_samples(labelled=False))
            elif unlearn.retain_source == "public":
                config["digests"] = json.dumps(sorted(self._context.digests))

        candidates = [self._unlearn(weights, config | {"alpha": alpha}, arrays) for alpha in self._alphas()]
        model, details = candidates[0]
        if len(candidates) > 1:
            model, details = max(candidates, key=lambda candidate: self._selectivity(weights, candidate[0]))
            events.note(f"unlearn.alpha = {details['alpha']:g} is the most selective.")
        self._details |= details
        if details["fgmp_share"] < LEAST_FGMP_SHARE:
            events.note(
                f"Warning: FGMP reaches only {details['fgmp_share']:.0%} of this model's weights. It reaches "
                "every kind of kernel with unlearn.fgmp=paper and unlearn.learning-rate=auto."
            )
        if automatic and self.leaving == together[-1]:
            model = self._move_to_downgraded(model)
        self._report(1, 1)
        return model

    @property
    def _unlearning_together(self) -> list[str]:
        """The leaving site or, if parts leave, all that leaves. Those share the steps and the moves."""
        return self._all_leaving if any(map(self._is_part, self._all_leaving)) else [self.leaving]

    def _automatic_task(self, weights: Weights, sites: int) -> Scalars:
        """Return the steps and the learning rate with which each of some `sites` unlearns from `weights`.

        The rate follows the size of what the training has changed, so it suits any optimiser and model.
        """
        steps = round(STEP_SHARE * self.settings.train.rounds * self._steps_in_round)
        steps = min(self.settings.unlearn.steps, max(FEWEST_STEPS, steps))
        trained, downgraded = self.vector(weights), self.vector(self.initial)
        if self._cosine_of_kernels(weights) < UNRELATED:
            events.note(
                "Warning: the model was not trained from the downgraded weights, so moving towards them "
                "costs it nearly all that it knows. Import it with its starting weights as model.downgraded, "
                "or give unlearn.learning-rate a number."
            )
        typical_change = float(np.sqrt(np.mean((trained - downgraded) ** 2)))
        rate = REACH * typical_change / self._first_kept_share / max(FEWEST_STEPS, steps)
        return {"learning-rate": rate, "steps": math.ceil(steps / sites)}

    @property
    def _first_kept_share(self) -> float:
        """The share of its distance from the downgraded weights that the model keeps in the first move."""
        score = self._run_task.overall(over_sites(self._context.before, self.sites, "train"))
        return float(np.interp(0 if score is None else 100 - score, TRAINING_ERRORS, KEPT_SHARES))

    def _cosine_of_kernels(self, weights: Weights) -> float:
        """Return the cosine between the kernels of `weights` and the downgraded model's.

        Other parameters are left out, since they start at the same constants in any two models.
        """
        names = [name for name in self._trainable if weights[name].ndim > 1] or self._trainable
        trained, downgraded = (with_norm(flatten(model, names), 1) for model in (weights, self.initial))
        return float(trained @ downgraded)

    def _move_to_downgraded(self, weights: Weights) -> Weights:
        """Return `weights`, moved towards the downgraded ones until the leaving site's images look unseen.

        The first move is always made, because the site's signal can show a trace but never rule one out.
        """
        downgraded = self.vector(self.initial)
        kept = 1.0
        for share in (self._first_kept_share, *[0.5] * (MOST_MOVES - 1)):
            kept *= share
            self._details["kept"] = kept
            weights = self.with_vector(weights, downgraded + share * (self.vector(weights) - downgraded))
            self._added_in_forget = {site: share * added for site, added in self._added_in_forget.items()}
            if self.settings.recover.rounds == 0:
                return weights
            # A move leaves the model unsure of every image, so a trace shows only after some training.
            weights = self._train_one_round(weights)
            if not self._stands_out(weights):
                return weights
        events.note(
            f"Warning: the training images of {self.leaving} still stand out from its validation images."
        )
        return weights

    def _train_one_round(self, weights: Weights) -> Weights:
        """Return `weights` after a round at the remaining sites, and note what each of them has added."""
        sites = self._sample(f"move {self._calls_made}")
        rate = self.settings.recover.learning_rate or self.settings.train.learning_rate
        calls = self._calls("train", weights, sites, RUNS_TRAINING, {"learning-rate": rate})
        models = self._gather(calls, weights)
        self._spend(sum(map(self._steps_at, sites)))
        start = self.vector(weights)
        for site, share in self.shares(sites).items():
            update = share * (self.vector(models[site]) - start)
            self._added_in_forget[site] = self._added_in_forget.get(site, 0) + update
        return self.average(models)

    def _stands_out(self, weights: Weights) -> bool:
        """Return whether `weights` are surer of the leaving site's training images than of unseen ones."""
        record = to_record(self.recalibrate(weights))
        self._spend_on_recalibration(weights)
        calls = [
            self._message(site, "evaluate", MEMBERSHIP_CLIENT, self._seed("membership", site), model=record)
            for site in self._unlearning_together
        ]
        # A site that has too few patients to tell returns nothing.
        replies = [reply for reply in self._federation.exchange(calls).values() if reply.metrics]
        if not replies:
            return False
        self._spend(FORWARD * sum(reply.examples for reply in replies) / self.settings.train.batch_size)
        auc = self._details[MEMBERSHIP_READ] = fmean(float(reply.metrics["auc"]) for reply in replies)
        error = math.hypot(*(float(reply.metrics["error"]) for reply in replies)) / len(replies)
        return auc > 50 + 2 * error

    def _alphas(self) -> Sequence[float]:
        """Return the values of mixup's alpha to try."""
        alpha = self.settings.unlearn.alpha
        if alpha != AUTO:
            return (alpha,)
        if self._mixes():
            return ALPHAS
        return ALPHAS[:1]  # without mixup, alpha has no effect

    def _unlearn(
        self, weights: Weights, config: Scalars, arrays: dict[str, ArrayRecord]
    ) -> tuple[Weights, dict[str, float]]:
        """Have the leaving site unlearn once, and return the new model with the figures to record."""
        call = self._message(self.leaving, "train", self.client, config, model=to_record(weights), **arrays)
        reply = self._federation.exchange([call], weights)[self.leaving]
        self._keep_results(self.leaving, reply)
        # Each step also runs the trained and the downgraded model forward.
        self._spend(int(config["steps"]) * (1 + 2 * FORWARD))
        details = {
            name: float(value) for name, value in reply.metrics.items() if isinstance(value, int | float)
        }
        details["steps"] = float(config["steps"])
        if self._mixes():
            details["alpha"] = float(config["alpha"])
        return reply.weights, details

    def _selectivity(self, weights: Weights, model: Weights) -> float:
        """Return the drift from `weights` to `model` at the leaving site, over that at the other sites."""
        change = {name: np.asarray(model[name] - weights[name]) for name in self._trainable}
        (leaving_drift,) = measure_drifts(self, weights, change, [1], [self.leaving])
        (remaining_drift,) = measure_drifts(self, weights, change, [1], self.sites)
        return leaving_drift / remaining_drift if remaining_drift > 0 else 0

    def _mixes(self) -> bool:
        """Return whether this request uses mixup."""
        return self.mixup_source(self.settings) is not None
