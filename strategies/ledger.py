"""The method `ledger`, which the field calls update subtraction. docs/methods.md gives the formulas."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from iff_fcu_app.core import events
from iff_fcu_app.core.config import AUTO, OR_AUTO, Section, Settings
from iff_fcu_app.core.config_io import checked_options
from iff_fcu_app.core.store.checkpoint_folder import UPDATES_READ
from iff_fcu_app.core.weights import Vector, Weights, add_scaled
from iff_fcu_app.ml.unlearning.projection import project
from strategies.method import EVERY_TASK
from strategies.projected import ProjectedMethod

# The strengths that the search tries, for each form that has a strength.
STRENGTHS = {"filtered": (2, 8, 32, 128), "plain": (1 / 16, 1 / 4, 1, 4)}


class Ledger(ProjectedMethod):
    """Subtracts the leaving site's summed updates from the weights, and needs nothing from that site."""

    needs = ("sums",)
    tasks = EVERY_TASK
    settings_read = ("unlearn.drift", "recover.")

    class Options(Section):
        """The settings under `options.ledger`.

        Attributes:
            form: With `once`, the sum is subtracted as it is. With `filtered`, it goes through the null-space
                projection first. With `plain`, the site's share of all sites' updates is added back.
            strength: The factor on the change in the last two forms, or `auto` to have the search choose it.
        """

        form: Literal["once", "filtered", "plain"] | None = None
        strength: Annotated[Annotated[float, Field(ge=0, le=10_000)] | Literal["auto"], OR_AUTO] = AUTO

        @field_validator("strength")
        @classmethod
        def _once_has_no_strength(cls, strength: float | str, info: ValidationInfo) -> float | str:
            if info.data.get("form") == "once" and strength != AUTO:
                raise ValueError("the form 'once' has no strength. Drop it, or choose another form")
            return strength

        @property
        def chosen_form(self) -> str:
            """The form to use. Released settings that give only a strength mean the filtered form."""
            return self.form or ("once" if self.strength == AUTO else "filtered")

    @classmethod
    def needs_under(cls, settings: Settings) -> set[str]:
        """Return the needs of the form that `settings` choose. The older forms read Origin's history."""
        table = checked_options(cls.Options, "ledger", settings.options.get("ledger", {}))
        if cls.Options.model_validate(table).chosen_form == "once":
            return set(cls.needs)
        return {"history", "trained-weights"}

    @property
    def _gentle_recovery(self) -> bool:
        """Whether the form has a strength, and so is meant to leave the remaining sites' answers intact."""
        return self.options.chosen_form in STRENGTHS

    def _prepare(self, weights: Weights) -> Weights:
        """Warn if the form or the sums are known to leave traces, and then unlearn as every method does."""
        form = self.options.chosen_form
        if form != "once":
            events.note(
                f"Warning: the ledger's form '{form}' can leave a site's triggers and memorised images, and "
                "can make the site easier to detect than before. The default form does better."
            )
        elif not self._context.sums:
            events.note(
                "Warning: the sites' summed updates end with the first training, so what the leaving site "
                "has taught in the recoveries since stays in the model. --method retrain removes that too."
            )
        return super()._prepare(weights)

    def forget(self, weights: Weights) -> Weights:
        """Return `weights` minus the leaving site's summed updates, in the chosen form."""
        self._report(0, 1)
        if self.options.chosen_form == "once":
            weights = self._subtract_once(weights)
        else:
            weights = self._subtract_with_strength(weights)
        self._report(1, 1)
        return weights

    def _subtract_once(self, weights: Weights) -> Weights:
        """Return `weights` without the site's sum. A part takes the sum of its whole site with it."""
        sums = self._context.sums or self._context.history
        assert sums
        self._details[UPDATES_READ] = 1
        site = self._federation.host_of(self.leaving)
        summed_update = self.vector(sums.summed_update(site))
        if not summed_update.any():
            events.note(f"{site} has missed every round, so there is nothing to subtract.")
        return self.with_vector(weights, self.vector(weights) - summed_update)

    def _subtract_with_strength(self, weights: Weights) -> Weights:
        """Return `weights` plus a multiple of the form's change."""
        change = self._change(weights)
        strength = self.options.strength
        if strength == AUTO:
            strength = self._search(weights, change, STRENGTHS[self.options.chosen_form])
        self._details["strength"] = strength
        return add_scaled(weights, change, strength)

    def _change(self, weights: Weights) -> Weights:
        """Return what the chosen form adds to `weights` at a strength of 1."""
        summed_update = self.history.summed_update(self.leaving)
        if self.options.chosen_form == "filtered":
            projections = self._projections(weights)
            return {name: -project(summed_update[name], matrix) for name, matrix in projections.items()}
        return self.with_vector(summed_update, self._fair_share() - self.vector(summed_update))

    def _fair_share(self) -> Vector:
        """Return the sum of all sites' updates, times the leaving site's share of the average.

        Adding this back makes up for the training that the remaining sites would otherwise lose.
        """
        leaving_sites = self.settings.leaving
        already_removed = leaving_sites[: leaving_sites.index(self.leaving)]  # earlier in this request
        sizes = {site: size for site, size in self._context.sizes.items() if site not in already_removed}
        if self.settings.train.weighting == "equal":
            sizes = dict.fromkeys(sizes, 1)
        total = np.sum([self.vector(self.history.summed_update(site)) for site in sizes], axis=0)
        share: Vector = total * sizes[self.leaving] / sum(sizes.values())
        return share
