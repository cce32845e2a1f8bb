"""Chooses the checks that decide an audit, and combines them into its verdict.

A verdict is reached in four steps:

1. `judge_all` turns each measure of one leaving site into a check, by the rules in `checks.py`. It marks the
   marker, membership and macro-F1 as the deciding (`primary`) checks. The other checks only describe.
2. `overall` combines the deciding checks into that site's verdict.
3. `over_all_sites` takes the worst verdict, if several sites left together.
4. `uphold_earlier_verdict` keeps a weaker audit from lifting the `residue` or `damaged` of a stricter one.
"""

from collections.abc import Mapping, Sequence
from typing import get_args

from iff_fcu_app.audit.checks import RULINGS, Rules, judge
from iff_fcu_app.audit.wording import OF_UTILITY
from iff_fcu_app.core.store.audit_record import WORST_FIRST, Audit, Check, Measure, Outcome, State, Verdict

LEVEL = 0.05  # the chance that an audit refutes a model that was truly retrained
UTILITY_CHECK = "macro-f1"  # the one check of utility that decides
REFUTATIONS: tuple[Verdict, ...] = ("residue", "damaged")  # the first outweighs the second


def judge_all(
    measures: Mapping[State, Mapping[str, Measure]], utility_margin: float, collapsed: bool, sites: int = 1
) -> list[Check]:
    """Judge every measure of one leaving site, and return the checks in the order in which they are shown.

    Args:
        measures: The measures, by the state of the models and then by the check's name.
        utility_margin: The largest loss of utility that still passes, in points.
        collapsed: Whether the unlearned model has collapsed.
        sites: The number of sites that left together. They share the audit's `LEVEL`.
    """
    deciding = {state: _deciding_names(state, by_name) for state, by_name in measures.items()}
    deciding_count = sum(len(names) for names in deciding.values())
    # This is Bonferroni's correction. Holm's would refute exactly the same audits.
    rules = Rules(LEVEL / sites / max(1, deciding_count), utility_margin, collapsed)

    checks = []
    for state, by_name in measures.items():
        for name in RULINGS:
            if name in by_name:
                checks.append(judge(name, state, by_name[name], primary=name in deciding[state], rules=rules))
    return checks


def _deciding_names(state: State, measures: Mapping[str, Measure]) -> set[str]:
    """Return the names of those `measures` that decide the verdict when the models are in this `state`."""
    names = {"marker"}
    # The calibrated measure holds values for the retrains only if there are at least two retrains.
    calibrated = measures.get("calibrated-membership")
    if calibrated and calibrated.retrains:
        names.add("calibrated-membership")
    else:
        names.add("membership")
    if state == "served":
        names.add(UTILITY_CHECK)
    return names & measures.keys()


def overall(checks: Sequence[Check]) -> Verdict:
    """Return the verdict that the deciding ones among one site's `checks` give together.

    Returns:
        `residue` if any deciding check says so, or else `damaged` if any says so. `forgotten` if the model as
        served passes macro-F1 and at least one check of forgetting, and no deciding check leaves a doubt.
        `inconclusive` in every other case.
    """
    deciding = [check for check in checks if check.primary]
    for refutation in REFUTATIONS:
        if any(check.verdict == refutation for check in deciding):
            return refutation

    # An outdated check is about the model before its further training, so it cannot vouch for this one.
    current = [check for check in deciding if check.state == "served" and not check.outdated]
    passed = {check.name for check in current if check.verdict == "forgotten"}
    utility_passed = UTILITY_CHECK in passed
    forgetting_passed = any(name != UTILITY_CHECK for name in passed)
    in_doubt = any(check.finding in ("outside-margin", "new-signal") for check in deciding)
    if utility_passed and forgetting_passed and not in_doubt:
        return "forgotten"
    return "inconclusive"


def over_all_sites(checks: Mapping[str, list[Check]]) -> tuple[Verdict, list[Check]]:
    """Combine the `checks` of the sites that left together, which are given by site.

    Returns:
        The worst of the sites' verdicts, and all checks in one list. If there are several sites, each check
        of forgetting names its site. The checks of utility are the same for all sites, and appear once.
    """
    verdict = min(map(overall, checks.values()), key=WORST_FIRST.index)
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

    A verdict of `residue` or `damaged` stands until an audit that is at least as strict in every way fails to
    repeat it. So nobody can lift it by auditing again with fewer retrains.

    Args:
        audit: The new audit.
        earlier: The earlier audits of the same request, oldest first.
    """
    standing = _standing_outcomes([*earlier, audit])
    for refutation in REFUTATIONS:
        if audit.verdict == refutation:
            return audit
        for outcome in standing:
            if outcome.verdict == refutation:
                reason = (
                    f"A stricter audit on {outcome.time:%Y-%m-%d} (retrains: {outcome.retrains}, "
                    f"further rounds: {outcome.rounds}) gave this verdict, and a weaker one cannot lift it. "
                    f"It found: {outcome.reasons[0]}"
                )
                return audit.model_copy(update={"verdict": refutation, "reasons": [reason], "upheld": True})
    return audit


def _standing_outcomes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return those `outcomes` that no later one has replaced by being at least as strict.

    An outcome that only upheld an earlier verdict is ignored, since its verdict is not its own.
    """
    independent = [outcome for outcome in outcomes if not outcome.upheld]
    standing = []
    for position, outcome in enumerate(independent):
        if not any(later.as_strict_as(outcome) for later in independent[position + 1 :]):
            standing.append(outcome)
    return standing
