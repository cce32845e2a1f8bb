"""What an audit measures and finds, as a request's record stores it. Values are in percent, or z scores."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

# The version of the rules that judge an audit. Raise it when the same evidence could get another verdict.
RULES = 2

# A removal is exact if the record proves that no removed image has reached the weights.
Basis = Literal["exact", "approximate"]
Verdict = Literal["forgotten", "residue", "damaged", "inconclusive"]
WORST_FIRST: tuple[Verdict, ...] = ("residue", "damaged", "inconclusive", "forgotten")
# A model is checked as it is served, after BatchNorm is estimated afresh, and after further rounds.
State = Literal["served", "recalibrated", "continued"]
Finding = Literal[
    "within-margin", "outside-band", "outside-margin", "new-signal", "too-few", "no-signal", "no-band"
]


class Score(BaseModel, frozen=True):
    """One model's result in a test whose null distribution is known, and lies around 0.

    Attributes:
        value: The statistic.
        error: Its standard error in a model that never saw the site.
        images: The number of images measured.
    """

    value: float
    error: float = 1
    images: int


class Measure(BaseModel, frozen=True):
    """One quantity, measured on each model of an audit.

    Beside the task's stats, these values are all that the server learns about the leaving site's images.

    Attributes:
        before: The value of the model that the request started from.
        candidate: The value of the unlearned model.
        retrains: The value of each retrained model.
        error: The standard error that comes from the choice of patients.
        images: The number of images measured. In membership inference, these are the training images.
        held_out: In membership inference, the number of held-out images that those are compared with.
        patients: The number of patients, or other groups, that the error rests on. It is None if the error
            treats images as independent.
        randomised: In membership inference, whether chance alone decided which patients were trained on.
        steered: For the noise, whether the method has pushed against these very images, with their noise.
        unplanted: For the marker, how often the unlearned model fires on textures that were never planted.
        unplanted_in_retrains: How often the retrains fire on those textures.
        to_before: For a comparison with the retrains, how the unlearned model compares with the model from
            before the request, and then how the retrains compare with that model.
        outdated: Whether the values date from before the model changed again, and come from a site that
            has gone since.
        score: For a check of a score or an error outside classification, the name of the task's score.
    """

    before: float
    candidate: float
    retrains: list[float] = []
    error: float = 0
    images: int
    held_out: int | None = None
    patients: int | None = None
    randomised: bool = False
    steered: bool = False
    unplanted: list[float] = []
    unplanted_in_retrains: list[float] = []
    to_before: tuple[float, float] | None = None
    outdated: bool = False
    score: str = ""


class Check(Measure, frozen=True):
    """One measurement of an audit, together with its judgement.

    A check also has the fields of `Measure`. Chief among them are `before`, `candidate` and `retrains`, which
    are the values of the model from before the request, of the unlearned model and of the retrained models,
    in percent or as z scores. docs/audit.md describes every check and every finding.

    Attributes:
        name: What was measured, such as "noise", "marker", "membership" or "macro-f1". Outside
            classification, "score" takes the place of "macro-f1".
        site: The site that the check is about, if several left at once. It is None otherwise, and for checks
            of utility.
        state: Which form of the model was checked: "served" as it is, "recalibrated" with fresh BatchNorm
            statistics, or "continued" after further rounds.
        primary: Whether the check decides the audit's verdict. The other checks only describe the model.
        reference: The value that the unlearned model is held against, which stands for a model that never saw
            the site. It is None if there is no such value.
        band: The prediction interval, in which such a model's value could fall by chance. It is None if there
            are too few retrains.
        margin: The equivalence margin, which is how near to the reference the value must be to pass.
        finding: Where the value lies relative to the band and the margin, such as "within-margin".
        verdict: The verdict of this check alone. A check of utility that passes says "forgotten" too.
    """

    name: str
    site: str | None = None
    state: State
    primary: bool
    reference: float | None
    band: tuple[float, float] | None
    margin: float | None
    finding: Finding
    verdict: Verdict


class Effect(BaseModel, frozen=True):
    """The percentage of test images that are classified rightly, before and after a request.

    Attributes:
        site: The site whose images are counted, or None for all remaining sites.
        label: The class whose images are counted, or None for all classes.
        before: The percentage for the model from before the request.
        after: The percentage for the unlearned model.
        score: Outside classification, the name of the task's score, which those two values then are.
    """

    site: str | None
    label: str | None
    before: float
    after: float
    score: str = ""


class Outcome(BaseModel, frozen=True):
    """An audit's verdict, and how strict that audit was. A record keeps this much of each earlier audit.

    Attributes:
        time: When the audit was made, in UTC.
        rules: The version of the rules that judged it. Version 1 could say "forgotten" on one check alone.
        model: The SHA-256 of the model that was checked. It is None under version 1 of the rules.
        later_request: The number of the later request whose model was checked, or None for the request's own.
        retrains: The number of retrained models that it compared with.
        rounds: The number of further rounds after which it checked again, as set by `audit.rounds`.
        further: The rounds of each `train-more` that the model and the retrains had.
        site_answered: Whether every leaving site took part.
        utility_margin: The largest loss of the task's score, in points, that could pass.
        min_count: The fewest images on which any figure rests.
        verdict: One of "forgotten", "residue", "damaged" and "inconclusive".
        reasons: The reasons for the verdict, as sentences.
        upheld: Whether the verdict is that of an earlier audit, which this one could not lift.
    """

    time: datetime
    rules: int = 1
    model: str | None = None
    later_request: int | None = None
    retrains: int
    rounds: int
    further: tuple[int, ...] = ()
    site_answered: bool
    utility_margin: float
    min_count: int
    verdict: Verdict
    reasons: list[str]
    upheld: bool = False

    def of_same_model_as(self, other: "Outcome") -> bool:
        """Return whether this audit and `other`, of the same request, checked the same model."""
        if self.model and other.model:
            return self.model == other.model
        return (self.later_request, self.further) == (other.later_request, other.further)

    def as_strict_as(self, other: "Outcome") -> bool:
        """Return whether this audit's settings were at least as strict as those of `other` in every way."""
        return (
            self.retrains >= other.retrains
            and self.rounds >= other.rounds
            and self.utility_margin <= other.utility_margin
            and self.min_count <= other.min_count
        )


class Audit(Outcome, frozen=True):
    """The result of searching a model for traces of what a request removed.

    An audit also has the fields of `Outcome`. Chief among them are `verdict`, which is "forgotten",
    "residue", "damaged" or "inconclusive", and the `reasons` for it. A verdict is evidence and not proof, so
    read `limits` too. docs/audit.md explains how the verdict is reached.

    Attributes:
        basis: "exact" if the record proves that no removed image has reached the checked model's weights, or
            else "approximate". It is None under version 1 of the rules.
        limits: What this audit cannot tell, as sentences.
        checks: Every measurement, with its judgement.
        effects: How the accuracy, or the task's score, changed at each site and in each class.

    Example:
        Print the verdict on a run's latest request, and the checks that decided it::

            audit = api.audit("runs/demo").audit
            print(audit.verdict, *audit.reasons)
            for check in audit.checks:
                if check.primary:
                    print(check.name, check.before, check.candidate, check.finding)
    """

    basis: Basis | None = None
    limits: list[str]
    checks: list[Check]
    effects: list[Effect]
