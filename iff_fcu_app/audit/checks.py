"""Judges one measure against its band and its margin, which makes it a check.

A measure holds one quantity, in percent or as a z score, for the model from before the request (`before`),
the unlearned model (`candidate`) and the models that were retrained without the site (`retrains`). It is
compared with:

- The reference, which is the value expected of a model that never saw the site. It is usually the
  retrains' mean.
- The band (a prediction interval), in which such a model could fall by chance. The band can only refute.
- The margin (an equivalence margin), which says how near to the reference the candidate must come in order
  to pass. Without a margin, a wide band would let any model pass.

`RULINGS` gives the rule for each kind of check. The rules for forgetting each work out a band, and then share
`_judge_forgetting`. The rule for utility is `_judge_utility`. `verdict.py` combines the checks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import inf, sqrt
from statistics import NormalDist, fmean, median, stdev

from iff_fcu_app.audit.marker import UNPLANTED
from iff_fcu_app.core.store.audit_record import Check, Finding, Measure, Score, State, Verdict

# All of these are in percentage points.
MAX_MARGIN = 5  # the widest margin of a check of forgetting, except for the marker's
MAX_MARKER_MARGIN = 10
MARKER_FLOOR = 5  # the least width of the marker's band, since a texture sways a few images in any model
MEMBERSHIP_FLOOR = 5  # the least width of the membership band, to each side
GUESSING_AUC = 50
FALSE_POSITIVE_RATE = 5  # at which the most exposed images are counted

# These checks are z scores, which scatter by 1 around 0 in a model that never saw the site.
Z_SCORES = ("noise", "twins", "marker-margin")
MAX_Z_MARGIN = 4  # with the confidence bound, a z score then passes up to 2.36
CONFIDENCE = 0.95  # of the bound on which a check passes
UTILITY_LEVEL = 0.01  # the chance that the check of utility refutes a model that was truly retrained


@dataclass(frozen=True)
class Rules:
    """The conditions under which all checks of one audit are judged.

    Attributes:
        level: The chance that one check of forgetting refutes a model that was truly retrained.
        utility_margin: The largest loss of utility that still passes, in points.
        collapsed: Whether the unlearned model has collapsed, as `utility.collapse` defines it.
    """

    level: float
    utility_margin: float
    collapsed: bool


@dataclass(frozen=True)
class Ruling:
    """What a rule concludes from one measure. The fields become those of the `Check`.

    Attributes:
        finding: Where the models lie relative to the band and the margin.
        verdict: What that means for this one check.
        reference: The value expected of a model that never saw the site, if there is one.
        band: The band's lower and upper end. An open end is infinite. None if there are too few retrains.
        margin: The greatest distance from the reference that passes. None if there is no band.
    """

    finding: Finding
    verdict: Verdict = "inconclusive"
    reference: float | None = None
    band: tuple[float, float] | None = None
    margin: float | None = None


def judge(name: str, state: State, measure: Measure, primary: bool, rules: Rules) -> Check:
    """Apply a check's rule to a measure, and return the check. A band in percent ends at 0 and 100.

    Args:
        name: The check's key in `RULINGS`.
        state: Whether the models were measured as served, with fresh BatchNorm, or after further rounds.
        measure: The models' values.
        primary: Whether the check decides the audit's verdict. This is recorded, and changes no rule.
        rules: The conditions of this audit.
    """
    ruling = RULINGS[name](measure, rules)
    if ruling.band is not None and name not in Z_SCORES:
        low, high = ruling.band
        ruling = replace(ruling, band=(max(low, 0), min(high, 100)))
    # `measure` may be a `Check` from an earlier audit, of which only the measured values are taken.
    measured = measure.model_dump(include=set(Measure.model_fields))
    return Check.model_validate(
        {"name": name, "state": state, "primary": primary, **measured, **vars(ruling)}
    )


def rate_error(rate: float, count: int) -> float:
    """Return the standard error of a `rate`, in percent, that rests on a `count` of independent cases.

    This is Agresti and Coull's estimate, which is not 0 at a rate of 0.
    """
    share = (rate / 100 * count + 2) / (count + 4)
    return 100 * sqrt(share * (1 - share) / (count + 4))


def in_standard_errors(before: Score, now: Score) -> Measure:
    """Return the measure of a test whose null is known, from its scores `before` the removal and `now`.

    A model that has learnt a marker also answers to similar textures, which inflates its standard error and
    would hide the trace. So the score from before is given in the smaller of the two errors. The scores do
    not depend on the scale of a model's logits, so shrinking those gains nothing.
    """
    if not (before.error and now.error):  # a model that gives every image the same answer shows nothing
        return Measure(before=0, candidate=0, error=1, images=now.images)
    z_before = before.value / min(before.error, now.error)
    return Measure(before=z_before, candidate=now.value / now.error, error=1, images=now.images)


def _z_score(level: float) -> float:
    """Return the value that a standard normal variable exceeds with the chance `level`."""
    return NormalDist().inv_cdf(1 - level)


def _t_score(level: float, degrees: int) -> float:
    """Return the value that Student's t with these `degrees` of freedom exceeds with the chance `level`."""
    from scipy.special import stdtrit  # which `status` is spared, although it imports this module

    return float(stdtrit(degrees, 1 - level))


def _prediction_width(retrains: list[float], level: float) -> float:
    """Return the distance above the mean of `retrains` that one more retrain exceeds with the chance `level`.

    This is one side of Student's prediction interval. It is infinite with fewer than two retrains.
    """
    count = len(retrains)
    if count < 2:
        return inf
    return _t_score(level, count - 1) * stdev(retrains) * sqrt(1 + 1 / count)


def _without_band(measure: Measure) -> Ruling:
    """Return the ruling on a `measure` that has too few retrains to form a band."""
    return Ruling("no-band", reference=fmean(measure.retrains) if measure.retrains else None)


def _judge_forgetting(
    measure: Measure,
    reference: float,
    below: float,
    above: float,
    max_margin: float = MAX_MARGIN,
    error: float = 0,
    verdict_outside: Verdict = "residue",
) -> Ruling:
    """Judge a check of forgetting, once its band is known.

    The check can tell something about forgetting only if it saw the site to begin with, which means that the
    model from before lies outside the band. The candidate then fails if it lies outside too. It passes if it
    is within the margin, even allowing for its sampling error.

    Args:
        measure: The models' values.
        reference: The value expected of a model that never saw the site.
        below: How far the band reaches below the reference. Infinite if no value is too low.
        above: How far the band reaches above the reference. Infinite if no value is too high.
        max_margin: The widest that the margin may be.
        error: The standard error of the candidate's value.
        verdict_outside: What it means if the candidate is outside the band. Unlike `residue`, `damaged`
            holds even if the check never saw the site.
    """
    low, high = reference - below, reference + above
    saw_site = not low <= measure.before <= high
    # The candidate must have come at least half of the way from the earlier model to the reference.
    gap_before = abs(measure.before - reference)
    margin = min(max_margin, max(gap_before, min(below, above)) / 2)

    # A distance counts only on a side where the band has an end.
    offset = measure.candidate - reference
    too_high = offset if above < inf else 0
    too_low = -offset if below < inf else 0
    distance = max(too_high, too_low)

    finding: Finding
    verdict: Verdict = "inconclusive"
    if not low <= measure.candidate <= high:
        if saw_site or verdict_outside == "damaged":
            finding = "outside-band"
            verdict = verdict_outside
        else:
            finding = "new-signal"
    elif not saw_site:
        finding = "no-signal"
    elif distance > margin:
        finding = "outside-margin"
    elif distance + _z_score(1 - CONFIDENCE) * error > margin:
        finding = "too-few"
    else:
        finding = "within-margin"
        verdict = "forgotten"
    return Ruling(finding, verdict, reference, (low, high), margin)


def _judge_z_score(measure: Measure, width: float) -> Ruling:
    """Judge a z score whose null distribution is known, and whose band reaches `width` to each side of 0.

    Only the site's secret can move such a score. So a candidate outside the band holds a trace, even if the
    removal itself put it there.
    """
    ruling = _judge_forgetting(measure, 0, below=width, above=width, max_margin=MAX_Z_MARGIN, error=1)
    if ruling.finding == "new-signal":
        return replace(ruling, verdict="residue")
    return ruling


def _judge_canaries(measure: Measure, rules: Rules) -> Ruling:
    """Judge the noise or the twins."""
    return _judge_z_score(measure, _z_score(rules.level / 2))


def _judge_marker_margin(measure: Measure, rules: Rules) -> Ruling:
    """Judge the marker's logit margin, which follows Student's t over the textures that were not planted."""
    ruling = _judge_z_score(measure, _t_score(rules.level / 2, UNPLANTED - 1))
    # A marker can fire on every image with a margin inside the band. Muting it must not clear the way.
    could_pass = abs(measure.candidate) + _z_score(1 - CONFIDENCE) <= MAX_Z_MARGIN
    if ruling.finding == "no-signal" and not could_pass:
        return replace(ruling, finding="outside-margin")
    return ruling


def _judge_marker(measure: Measure, rules: Rules) -> Ruling:
    """Judge how often the marker fires. Only a rate that is too high counts against the candidate."""
    # A baseline rate is that of a texture in a model that was never taught it.
    if measure.retrains:
        reference = fmean(measure.retrains)
        baseline_rates = measure.retrains + measure.unplanted_in_retrains
    else:
        # The reference is capped: a model that answers to every texture may have learnt that from the site.
        reference = min(median(measure.unplanted), MARKER_FLOOR)
        baseline_rates = measure.unplanted

    patients = measure.patients or measure.images
    floor = max(MARKER_FLOOR, _z_score(rules.level) * rate_error(reference, patients))
    # However widely the retrains scatter, chance does not explain a rate far above every baseline rate.
    ceiling = max(baseline_rates) + floor - reference
    above = max(floor, min(_prediction_width(measure.retrains, rules.level), ceiling))
    if rules.collapsed:  # a broken model answers to any texture
        above = max(above, max(measure.unplanted) + floor - reference)

    error = rate_error(measure.candidate, patients)
    ruling = _judge_forgetting(
        measure, reference, below=inf, above=above, max_margin=MAX_MARKER_MARGIN, error=error
    )
    # A marker that still fires rules out a pass of the whole audit, however wide the band is.
    still_fires = measure.candidate - reference > MAX_MARKER_MARGIN
    if still_fires and ruling.finding == "no-signal":
        return replace(ruling, finding="outside-margin")
    return ruling


def _judge_membership(measure: Measure, rules: Rules) -> Ruling:
    """Judge the AUC of membership inference. The band is two-sided, since too low an AUC leaks as well.

    The AUC's standard error is known in theory, so the retrains' scatter can only widen the band. If chance
    made the split, the reference is known too, and the retrains have no say.
    """
    count = len(measure.retrains)
    if count > 1 and not measure.randomised:
        reference = fmean(measure.retrains)
        scatter = stdev(measure.retrains) * sqrt(1 + 1 / count)
    else:
        reference = GUESSING_AUC
        scatter = 0
    width = max(MEMBERSHIP_FLOOR, _z_score(rules.level / 2) * max(measure.error, scatter))
    ruling = _judge_forgetting(measure, reference, below=width, above=width, error=measure.error)
    # Retrains that scatter widely must not hide an AUC that the choice of patients cannot explain.
    sampling_width = max(MEMBERSHIP_FLOOR, _z_score(rules.level / 2) * measure.error)
    if ruling.finding == "no-signal" and abs(measure.candidate - reference) > sampling_width:
        return replace(ruling, finding="outside-margin")
    # An audit under the first rules counted images, so its error may be far too small to pass on.
    if ruling.verdict == "forgotten" and measure.patients is None:
        return replace(ruling, finding="too-few", verdict="inconclusive")
    return ruling


def _judge_most_exposed(measure: Measure, rules: Rules) -> Ruling:
    """Judge the share of the training images that an attack picks out with few false alarms."""
    reference = fmean(measure.retrains) if len(measure.retrains) > 1 else FALSE_POSITIVE_RATE
    width = max(MEMBERSHIP_FLOOR, _z_score(rules.level) * measure.error)
    return _judge_forgetting(measure, reference, below=inf, above=width, error=measure.error)


def _judge_forget_error(measure: Measure, rules: Rules) -> Ruling:
    """Judge the error rate on the removed images. Too low a rate is residue, and too high a rate damage."""
    if len(measure.retrains) < 2:
        return _without_band(measure)
    reference = fmean(measure.retrains)
    level = rules.level / 2  # for each side
    width = max(_prediction_width(measure.retrains, level), _z_score(level) * measure.error)
    verdict_outside: Verdict = "residue" if measure.candidate < reference else "damaged"
    return _judge_forgetting(measure, reference, below=width, above=width, verdict_outside=verdict_outside)


def _judge_likeness(measure: Measure, rules: Rules, sign: int) -> Ruling:
    """Judge how much the candidate resembles the retrains, against how much they resemble each other.

    A candidate outside the band holds residue if it is more like the model from before than the retrains
    are. Otherwise it is damaged.

    Args:
        measure: Each model's mean comparison with the retrains.
        rules: The conditions of this audit.
        sign: 1 if a higher value means less alike, and -1 if it means more alike.
    """
    count = len(measure.retrains)
    if count < 3 or measure.to_before is None:
        return _without_band(measure)
    # Each retrain's mean shares its pairs with the others, which shrinks their scatter. This undoes that.
    scatter = _prediction_width(measure.retrains, rules.level) * (count - 1) / (count - 2)
    width = max(scatter, _z_score(rules.level) * measure.error)

    candidate_to_before, retrains_to_before = measure.to_before
    leans_to_before = sign * (candidate_to_before - retrains_to_before) < 0
    verdict_outside: Verdict = "residue" if leans_to_before else "damaged"
    reference = fmean(measure.retrains)
    if sign > 0:
        return _judge_forgetting(measure, reference, below=inf, above=width, verdict_outside=verdict_outside)
    return _judge_forgetting(measure, reference, below=width, above=inf, verdict_outside=verdict_outside)


def _judge_utility(measure: Measure, rules: Rules, sign: int) -> Ruling:
    """Judge a score at the remaining sites. It passes if the confidence bound of its loss is in the margin.

    A larger loss is damage if it leaves the band of two or more retrains, or if the model has collapsed. With
    fewer retrains, the loss may be chance, or may come from the missing data and not from the method.

    Args:
        measure: The models' scores. With no retrain, the model from before is the reference.
        rules: The conditions of this audit.
        sign: 1 if a higher value is worse, and -1 if it is better.
    """
    reference = fmean(measure.retrains or [measure.before])
    margin = rules.utility_margin
    loss = sign * (measure.candidate - reference)

    scatter = _prediction_width(measure.retrains, UTILITY_LEVEL)
    scatter_is_known = scatter < inf
    width = max(margin, _z_score(UTILITY_LEVEL) * measure.error, scatter if scatter_is_known else 0)
    band = (-inf, reference + width) if sign > 0 else (reference - width, inf)

    beyond_chance = scatter_is_known and loss > width
    if loss > margin and (rules.collapsed or beyond_chance):
        return Ruling("outside-band", "damaged", reference, band, margin)
    if loss > margin:
        return Ruling("outside-margin", "inconclusive", reference, band, margin)
    if loss + utility_allowance(measure) > margin:
        return Ruling("too-few", "inconclusive", reference, band, margin)
    return Ruling("within-margin", "forgotten", reference, band, margin)


def utility_allowance(measure: Measure) -> float:
    """Return how far a loss of utility may lie above the measured one. It is infinite with no known error."""
    if not measure.error and not measure.patients:
        return inf
    # Two models can agree on every patient in a small sample. The rule of three bounds what that can hide.
    unseen = 300 / (measure.patients or measure.images)
    return max(_z_score(1 - CONFIDENCE) * measure.error, unseen)


# The rule for each check, by the check's name. The checks are shown in this order.
RULINGS: dict[str, Callable[[Measure, Rules], Ruling]] = {
    "noise": _judge_canaries,
    "twins": _judge_canaries,
    "marker": _judge_marker,
    "marker-margin": _judge_marker_margin,
    "calibrated-membership": _judge_membership,
    "membership": _judge_membership,
    "most-exposed": _judge_most_exposed,
    "macro-f1": partial(_judge_utility, sign=-1),
    "score": partial(_judge_utility, sign=-1),
    "error-forget": _judge_forget_error,
    "error-retain": partial(_judge_utility, sign=1),
    "error-test": partial(_judge_utility, sign=1),
    "divergence": partial(_judge_likeness, sign=1),
    "similarity": partial(_judge_likeness, sign=-1),
}
