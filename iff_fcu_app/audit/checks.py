"""Judges one measure against its band and its margin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, sqrt
from statistics import NormalDist, fmean, median, stdev

from scipy.special import stdtrit

from iff_fcu_app.core.store.audit_record import Check, Finding, Measure, State, Verdict

MARKER_FLOOR = 5  # points: a texture sways a few images in any model
MARKER_MARGIN = 10
MARGIN = 5
CHANCE = 50


@dataclass(frozen=True)
class Rules:
    level: float  # the chance that one check refutes a true retrain
    utility_margin: float
    collapsed: bool


@dataclass(frozen=True)
class Ruling:
    finding: Finding
    verdict: Verdict = "inconclusive"
    reference: float | None = None
    band: tuple[float, float] | None = None
    margin: float | None = None


def judge(name: str, state: State, measure: Measure, primary: bool, rules: Rules) -> Check:
    ruling = RULINGS[name](measure, rules)
    band = ruling.band and (max(ruling.band[0], 0), min(ruling.band[1], 100))
    fields = measure.model_dump(include=set(Measure.model_fields)) | vars(ruling) | {"band": band}
    return Check.model_validate({"name": name, "state": state, "primary": primary, **fields})


def _z(level: float) -> float:
    return NormalDist().inv_cdf(1 - level)


def _prediction(values: list[float], level: float) -> float:
    """How far above their mean one more retrain falls, with the chance `level`."""
    count = len(values)
    return inf if count < 2 else float(stdtrit(count - 1, 1 - level)) * stdev(values) * sqrt(1 + 1 / count)


def _forgetting(
    measure: Measure,
    reference: float,
    below: float,
    above: float,
    cap: float = MARGIN,
    error: float = 0,
    outside: Verdict = "residue",
) -> Ruling:
    """The band can only refute. To pass, the model must be near, even allowing for its sampling `error`."""
    band, gap = (reference - below, reference + above), abs(measure.before - reference)
    margin = min(cap, max(gap, min(below, above)) / 2)
    offset = measure.candidate - reference
    distance = max(offset if above < inf else 0, -offset if below < inf else 0)
    signal = not band[0] <= measure.before <= band[1]
    finding: Finding
    verdict: Verdict = "inconclusive"
    if not band[0] <= measure.candidate <= band[1]:
        finding, verdict = (
            ("outside-band", outside) if signal or outside == "damaged" else ("new-signal", verdict)
        )
    elif not signal:
        finding = "no-signal"
    elif distance > margin:
        finding = "outside-margin"
    elif distance + _z(0.05) * error > margin:
        finding = "too-few"
    else:
        finding, verdict = "within-margin", "forgotten"
    return Ruling(finding, verdict, reference, band, margin)


def rate_error(rate: float, images: int) -> float:
    """Agresti and Coull's standard error, which is not 0 at a rate of 0."""
    share = (rate / 100 * images + 2) / (images + 4)
    return 100 * sqrt(share * (1 - share) / (images + 4))


def _marker(measure: Measure, rules: Rules) -> Ruling:
    # A model that answers to every texture may have learnt that from the site, so it is no excuse.
    reference = fmean(measure.retrains) if measure.retrains else min(median(measure.unplanted), MARKER_FLOOR)
    floor = max(MARKER_FLOOR, _z(rules.level) * rate_error(reference, measure.images))
    # However the retrains scatter, a rate far above every innocent one is no chance.
    innocent = measure.retrains + measure.unplanted_in_retrains if measure.retrains else measure.unplanted
    above = max(floor, min(_prediction(measure.retrains, rules.level), max(innocent) + floor - reference))
    if rules.collapsed:  # a broken model answers to any texture
        above = max(above, max(measure.unplanted) + floor - reference)
    error = rate_error(measure.candidate, measure.images)
    ruling = _forgetting(measure, reference, inf, above, MARKER_MARGIN, error)
    fires = measure.candidate - reference > MARKER_MARGIN  # which rules out a pass, however wide the band
    return replace(ruling, finding="outside-margin") if fires and ruling.finding == "no-signal" else ruling


def _membership(measure: Measure, rules: Rules) -> Ruling:
    """The AUC's error is known in theory, so the retrains only widen it. Too low an AUC leaks as well."""
    count = len(measure.retrains)
    scatter = stdev(measure.retrains) * sqrt(1 + 1 / count) if count > 1 else 0
    width = max(MARGIN, _z(rules.level / 2) * max(measure.error, scatter))
    return _forgetting(
        measure, fmean(measure.retrains) if count > 1 else CHANCE, width, width, error=measure.error
    )


def _error_forget(measure: Measure, rules: Rules) -> Ruling:
    if len(measure.retrains) < 2:
        return Ruling("no-band", reference=fmean(measure.retrains) if measure.retrains else None)
    reference, level = fmean(measure.retrains), rules.level / 2
    width = max(_prediction(measure.retrains, level), _z(level) * measure.error)
    outside: Verdict = "residue" if measure.candidate < reference else "damaged"
    return _forgetting(measure, reference, width, width, outside=outside)


def _likeness(sign: int) -> Callable[[Measure, Rules], Ruling]:
    """For a comparison with the retrains. `sign` is 1 if more means less alike."""

    def ruling(measure: Measure, rules: Rules) -> Ruling:
        count = len(measure.retrains)
        if count < 3 or measure.to_before is None:
            return Ruling("no-band", reference=fmean(measure.retrains) if count else None)
        # Each retrain's mean shares its pairs with the others, which shrinks their scatter by this much.
        scatter = _prediction(measure.retrains, rules.level) * (count - 1) / (count - 2)
        width = max(scatter, _z(rules.level) * measure.error)
        leans_to_before = sign * (measure.to_before[0] - measure.to_before[1]) < 0
        below, above = (inf, width) if sign > 0 else (width, inf)
        outside: Verdict = "residue" if leans_to_before else "damaged"
        return _forgetting(measure, fmean(measure.retrains), below, above, outside=outside)

    return ruling


def _utility(sign: int) -> Callable[[Measure, Rules], Ruling]:
    """`sign` is 1 if more is worse. Without two retrains, a loss may be chance, or the missing data's due."""

    def ruling(measure: Measure, rules: Rules) -> Ruling:
        reference, margin = fmean(measure.retrains or [measure.before]), rules.utility_margin
        scatter, loss = _prediction(measure.retrains, rules.level), sign * (measure.candidate - reference)
        width = max(margin, _z(rules.level) * measure.error, scatter if scatter < inf else 0)
        band = (-inf, reference + width) if sign > 0 else (reference - width, inf)
        if loss > margin and (rules.collapsed or (loss > width and scatter < inf)):
            return Ruling("outside-band", "damaged", reference, band, margin)
        if loss > margin:
            return Ruling("outside-margin", "inconclusive", reference, band, margin)
        return Ruling("within-margin", "forgotten", reference, band, margin)

    return ruling


# In the order in which they are shown.
RULINGS: dict[str, Callable[[Measure, Rules], Ruling]] = {
    "marker": _marker,
    "calibrated-membership": _membership,
    "membership": _membership,
    "macro-f1": _utility(-1),
    "error-forget": _error_forget,
    "error-retain": _utility(1),
    "error-test": _utility(1),
    "divergence": _likeness(1),
    "similarity": _likeness(-1),
}
