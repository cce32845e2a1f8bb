"""Chooses the checks that decide an audit, and combines them into its verdict.

A verdict is reached in four steps:

1. `judge_all` turns each measure of one leaving site into a check, by the rules in `checks.py`. It marks the
   canaries, the marker, membership and the task's score as the deciding (`primary`) checks. The others only
   describe.
2. `overall` combines the deciding checks into that site's verdict. An exact removal (see `basis.py`) is
   forgotten by construction. An approximate one needs two kinds of check to vouch for it, and no doubt.
   Outside classification, it must also score as the retrains do on the removed images.
3. `over_all_sites` takes the worst verdict, if several sites left together.
4. `uphold_earlier_verdict` keeps another audit from lifting what an earlier one has found.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import get_args

from iff_fcu_app.audit.checks import MAX_MARGIN, RULINGS, Rules, judge
from iff_fcu_app.core.store.audit_record import (
    WORST_FIRST,
    Audit,
    Basis,
    Check,
    Measure,
    Outcome,
    State,
    Verdict,
)

# The chance that one check of forgetting refutes a model that was truly retrained: three standard errors to
# each side. At most 15 such checks decide, so with utility an audit refutes 1 such model in 20 (Bonferroni).
# It is fixed, because a level that fell with the number of checks would let a stricter audit find less.
LEVEL = 0.0027
# These checks take their bands from a few retrains' scatter alone, and at `LEVEL` they would find nothing.
OF_SCATTER = ("error-forget", "divergence", "similarity")
SCATTER_LEVEL = 0.01
HEADLINE_CHECKS = ("macro-f1", "score")  # an audit has one of these, and no other check of utility decides
OF_UTILITY = (*HEADLINE_CHECKS, "error-retain", "error-test")  # all other checks are of forgetting
REFUTATIONS: tuple[Verdict, ...] = ("residue", "damaged")  # the first outweighs the second
DOUBTS = ("outside-margin", "new-signal", "too-few")  # the findings that block a pass, but refute nothing

# The kind of evidence that each check can give. How often the marker fires is none, since a bias hides it.
KINDS = {
    "noise": "noise",
    "twins": "twins",
    "marker-margin": "marker",
    "calibrated-membership": "membership",
    "membership": "membership",
}
OF_MEMORISED_IMAGES = {"noise", "twins", "membership"}


def judge_all(
    measures: Mapping[State, Mapping[str, Measure]],
    utility_margin: float,
    collapsed: bool,
    sites: int = 1,
    basis: Basis = "approximate",
) -> list[Check]:
    """Judge every measure of one leaving site, and return the checks in the order in which they are shown.

    Args:
        measures: The measures, by the state of the models and then by the check's name.
        utility_margin: The largest loss of utility that still passes, in points.
        collapsed: Whether the unlearned model has collapsed.
        sites: The number of sites that left together. They share the `LEVEL`.
        basis: If it is exact, no check of forgetting decides.
    """
    checks = []
    for state, by_name in measures.items():
        deciding = set(HEADLINE_CHECKS) if state == "served" else set()
        if basis == "approximate":
            deciding |= _deciding_on_forgetting(by_name)
        for name in RULINGS:
            if name in by_name:
                level = SCATTER_LEVEL if name in OF_SCATTER else LEVEL
                rules = Rules(level / sites, utility_margin, collapsed)
                checks.append(judge(name, state, by_name[name], primary=name in deciding, rules=rules))
    return checks


def _deciding_on_forgetting(measures: Mapping[str, Measure]) -> set[str]:
    """Return the names of the checks of forgetting that decide, if they are among the `measures`."""
    names = {"noise", "twins", "marker", "marker-margin"}
    # The calibrated measure holds values for the retrains only if there are at least two retrains.
    calibrated = measures.get("calibrated-membership")
    plain = measures.get("membership")
    if calibrated and calibrated.retrains:
        names.add("calibrated-membership")
    elif plain and plain.randomised:  # otherwise any difference between the splits would look like a trace
        names.add("membership")
    return names


def overall(checks: Sequence[Check], basis: Basis = "approximate") -> Verdict:
    """Return the verdict that one site's `checks` give together, for a removal on this `basis`."""
    deciding = [check for check in checks if check.primary]
    for refutation in REFUTATIONS:
        if any(check.verdict == refutation for check in deciding):
            return refutation
    if basis == "exact":
        return "forgotten"
    utility_passed = any(check.name in HEADLINE_CHECKS and check.verdict == "forgotten" for check in deciding)
    if must_match_retrains(checks) and not matches_retrains(checks):
        return "inconclusive"
    return "forgotten" if utility_passed and forgetting_shown(checks) else "inconclusive"


def must_match_retrains(checks: Sequence[Check]) -> bool:
    """Return whether the `checks` are of a task in which no removal passes without `matches_retrains`.

    That is every task but classification. There, fine-tuning can wash out all canaries, while the model
    keeps both a backdoor and its lead on the removed images.
    """
    return any(check.score for check in checks)


def matches_retrains(checks: Sequence[Check]) -> bool:
    """Return whether one site's `checks` show an Error^f that is near that of two or more retrains."""
    errors = [check for check in checks if check.name == "error-forget" and len(check.retrains) > 1]
    is_measured = any(check.state == "served" and not check.outdated for check in errors)
    return is_measured and all(abs(check.candidate - fmean(check.retrains)) <= MAX_MARGIN for check in errors)


def forgetting_shown(checks: Sequence[Check]) -> bool:
    """Return whether two kinds of one site's `checks` vouch, one on memorised images, and none doubts."""
    return len(vouching_kinds(checks)) >= 2 and memory_shown_gone(checks) and not doubts(checks)


def memory_shown_gone(checks: Sequence[Check]) -> bool:
    """Return whether one of a site's `checks` on memorised images vouches, and the method has not steered it.

    A method that pushes against the noisy images can cancel their noise's score, and leave the images.
    """
    return bool(vouching_kinds([check for check in checks if not check.steered]) & OF_MEMORISED_IMAGES)


def vouching_kinds(checks: Sequence[Check]) -> set[str]:
    """Return the kinds of those `checks` that saw the site before the removal, and show it gone."""
    # An outdated check is about an earlier model, so it cannot vouch for this one.
    current = [check for check in checks if check.primary and check.state == "served" and not check.outdated]
    return {KINDS[check.name] for check in current if check.name in KINDS and check.verdict == "forgotten"}


def doubts(checks: Sequence[Check]) -> list[Check]:
    """Return those `checks` of forgetting that have seen a trace, and do not show it gone."""
    membership_decides = any(check.primary and KINDS.get(check.name) == "membership" for check in checks)
    doubting = []
    for check in checks:
        # The bands of these checks are only rough, so they can block a pass but never refute.
        if check.name == "most-exposed":
            in_doubt = membership_decides and exposure_doubts(check)
        elif check.name == "membership" and not check.primary:
            in_doubt = _membership_doubts(check, membership_decides)
        elif check.name in ("error-forget", "divergence"):
            in_doubt = check.verdict == "residue" or check.finding == "outside-margin"
        else:
            in_doubt = check.primary and check.name not in OF_UTILITY and check.finding in DOUBTS
        if in_doubt:
            doubting.append(check)
    return doubting


def exposure_doubts(check: Check) -> bool:
    """Return whether the `check` of the most exposed images has seen a trace that it does not show gone."""
    if check.finding in ("outside-band", "new-signal"):
        return True
    # Until retrains calibrate the scores, a few easy images can lift Origin's share by chance.
    return len(check.retrains) > 1 and check.finding in DOUBTS


def _membership_doubts(check: Check, calibrated_decides: bool) -> bool:
    """Return whether a plain membership `check` that does not decide should still block a pass."""
    if check.randomised:  # it would have decided without retrains, so retrains must not erase what it saw
        return check.finding == "outside-band" or check.finding in DOUBTS
    # Unlike splits can explain a high AUC, but only retrains could show that.
    return not calibrated_decides and check.band is not None and check.candidate > check.band[1]


def over_all_sites(checks: Mapping[str, list[Check]], basis: Basis) -> tuple[Verdict, list[Check]]:
    """Combine the `checks` of the sites that left together, which are given by site, on one `basis`.

    Returns:
        The worst of the sites' verdicts, and all checks in one list. If there are several sites, each check
        of forgetting names its site. The checks of utility are the same for all sites, and appear once.
    """
    verdict = min((overall(site_checks, basis) for site_checks in checks.values()), key=WORST_FIRST.index)
    first_site_checks = next(iter(checks.values()))
    if len(checks) == 1:
        return verdict, first_site_checks

    joined = [check for check in first_site_checks if check.name in OF_UTILITY]
    for site, site_checks in checks.items():
        for check in site_checks:
            if check.name not in OF_UTILITY:
                joined.append(check.model_copy(update={"site": site}))
    return verdict, sorted(joined, key=_display_order)


def _display_order(check: Check) -> tuple[int, int]:
    """Return the key that sorts a `check` by the models' state, and then as in `RULINGS`."""
    return get_args(State).index(check.state), list(RULINGS).index(check.name)


def uphold_earlier_verdict(audit: Audit, earlier: Sequence[Outcome]) -> Audit:
    """Return the audit, with the verdict of an earlier audit if that is worse and still stands.

    So nobody can lift a verdict by auditing the same model again and again with other settings.

    Args:
        audit: The new audit.
        earlier: The earlier audits of the same request, oldest first.
    """
    history = [*earlier, audit]
    standing = []
    for position, outcome in enumerate(earlier):
        # An outcome that only upheld an earlier verdict is ignored, since its verdict is not its own.
        if outcome.upheld or (audit.basis == "exact" and outcome.verdict != "damaged"):
            continue
        followers = enumerate(history[position + 1 :])
        if not any(
            _replaces(later, outcome, directly=not gap) for gap, later in followers if not later.upheld
        ):
            standing.append(outcome)

    worst = min([audit, *standing], key=lambda outcome: WORST_FIRST.index(outcome.verdict))
    if worst is audit:
        return audit
    reason = (
        f"An audit on {worst.time:%Y-%m-%d} (retrains: {worst.retrains}, further rounds: {worst.rounds}) "
        f"gave this verdict, and this audit cannot lift it. It found: {' '.join(worst.reasons[:1])}"
    )
    return audit.model_copy(update={"verdict": worst.verdict, "reasons": [reason], "upheld": True})


def _replaces(later: Outcome, earlier: Outcome, directly: bool) -> bool:
    """Return whether a `later` audit takes the place of an `earlier` one, which it may follow `directly`."""
    same_model = later.of_same_model_as(earlier)
    saw_as_much = later.site_answered or not earlier.site_answered
    if earlier.verdict not in REFUTATIONS:
        # Without the site, an audit keeps the site's measurements from the audit just before it.
        return not same_model or (later.as_strict_as(earlier) and (saw_as_much or directly))
    if same_model and later.rules == earlier.rules:
        return False  # what has been found in a model does not go away when one looks again
    return later.as_strict_as(earlier) and saw_as_much
