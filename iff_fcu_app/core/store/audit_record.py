"""What an audit measures and finds, as a request's record stores it. Values are in percent."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

Verdict = Literal["forgotten", "residue", "damaged", "inconclusive"]
WORST_FIRST: tuple[Verdict, ...] = ("residue", "damaged", "inconclusive", "forgotten")
# The model as it is served, after BatchNorm is estimated afresh, and after further rounds.
State = Literal["served", "recalibrated", "continued"]
Finding = Literal[
    "within-margin", "outside-band", "outside-margin", "new-signal", "too-few", "no-signal", "no-band"
]


class Measure(BaseModel, frozen=True):
    """One quantity, for each model. Of the leaving site's images, the server learns only these."""

    before: float  # the model that the request started from
    candidate: float
    retrains: list[float] = []
    error: float = 0  # the standard error from the choice of images
    images: int
    held_out: int | None = None  # in membership inference, where `images` are the members
    unplanted: list[float] = []  # the candidate's answers to textures that were never taught
    unplanted_in_retrains: list[float] = []
    # In a comparison with the retrains: the candidate, and then the retrains, compared with `before`.
    to_before: tuple[float, float] | None = None
    outdated: bool = False  # taken before the model was trained further, by a site that has gone since


class Check(Measure, frozen=True):
    name: str
    site: str | None = None  # where several left at once, the one that this is about
    state: State
    primary: bool  # the others only describe
    reference: float | None  # the value of a model that never saw the site
    band: tuple[float, float] | None
    margin: float | None
    finding: Finding
    verdict: Verdict


class Effect(BaseModel, frozen=True):
    """The share of test images that are classified rightly, at a site, in a class, or both."""

    site: str | None  # None: all remaining sites
    label: str | None  # None: all classes
    before: float
    after: float


class Outcome(BaseModel, frozen=True):
    time: datetime
    retrains: int
    rounds: int  # of further training
    further: tuple[int, ...] = ()  # the rounds of each `train-more` that the model and the retrains had
    site_answered: bool
    utility_margin: float
    min_count: int  # nothing here rests on fewer images
    verdict: Verdict
    reasons: list[str]
    upheld: bool = False  # the verdict is that of an earlier, stricter audit

    def as_strict_as(self, other: "Outcome") -> bool:
        return (
            self.retrains >= other.retrains
            and self.rounds >= other.rounds
            and self.site_answered >= other.site_answered
            and self.utility_margin <= other.utility_margin
            and self.min_count <= other.min_count
        )


class Audit(Outcome, frozen=True):
    limits: list[str]  # what this audit cannot tell
    checks: list[Check]
    effects: list[Effect]
