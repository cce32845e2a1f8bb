"""Chooses the checks that decide, and combines them."""

from collections.abc import Mapping, Sequence
from typing import get_args

from iff_fcu_app.audit.checks import RULINGS, Rules, judge
from iff_fcu_app.audit.wording import OF_UTILITY
from iff_fcu_app.core.store.audit_record import WORST_FIRST, Audit, Check, Measure, Outcome, State, Verdict

LEVEL = 0.05  # the chance that an audit refutes a true retrain
UTILITY = "macro-f1"


def judge_all(
    measures: Mapping[State, Mapping[str, Measure]], utility_margin: float, collapsed: bool, sites: int = 1
) -> list[Check]:
    """The checks on one of the `sites` that left together."""
    primary = {(state, name) for state, each in measures.items() for name in _deciding(state, each)}
    # Bonferroni's correction. Holm's would refute exactly the same audits.
    rules = Rules(LEVEL / sites / max(1, len(primary)), utility_margin, collapsed)
    return [
        judge(name, state, each[name], (state, name) in primary, rules)
        for state, each in measures.items()
        for name in RULINGS
        if name in each
    ]


def _deciding(state: State, measures: Mapping[str, Measure]) -> set[str]:
    calibrated = measures.get("calibrated-membership")
    membership = "calibrated-membership" if calibrated and calibrated.retrains else "membership"
    return {"marker", membership, *([UTILITY] if state == "served" else [])} & measures.keys()


def overall(checks: Sequence[Check]) -> Verdict:
    primary = [check for check in checks if check.primary]
    for verdict in ("residue", "damaged"):
        if any(check.verdict == verdict for check in primary):
            return verdict
    passed = {c.name for c in primary if (c.state, c.verdict) == ("served", "forgotten") and not c.outdated}
    undecided = any(check.finding in ("outside-margin", "new-signal") for check in primary)
    return "forgotten" if UTILITY in passed and len(passed) > 1 and not undecided else "inconclusive"


def over_all_sites(checks: Mapping[str, list[Check]]) -> tuple[Verdict, list[Check]]:
    """The worst site's verdict, and the checks with those of utility, which all share, given once."""
    verdict = min(map(overall, checks.values()), key=WORST_FIRST.index)
    first, *others = checks.values()
    if not others:
        return verdict, first
    joined = [check for check in first if check.name in OF_UTILITY]
    for site, own in checks.items():
        joined += [check.model_copy(update={"site": site}) for check in own if check.name not in OF_UTILITY]
    return verdict, sorted(
        joined, key=lambda c: (get_args(State).index(c.state), list(RULINGS).index(c.name))
    )


def uphold_earlier_verdict(audit: Audit, earlier: Sequence[Outcome]) -> Audit:
    """A refutation stands until an audit that is as strict in every way fails to repeat it."""
    own = [each for each in (*earlier, audit) if not each.upheld]
    standing = [
        each
        for position, each in enumerate(own)
        if not any(later.as_strict_as(each) for later in own[position + 1 :])
    ]
    for verdict in ("residue", "damaged"):
        if audit.verdict == verdict:
            break
        if found := next((each for each in standing if each.verdict == verdict), None):
            reason = (
                f"A stricter audit on {found.time:%Y-%m-%d} (retrains: {found.retrains}, further rounds: "
                f"{found.rounds}) gave this verdict, and a weaker one cannot lift it. "
                f"It found: {found.reasons[0]}"
            )
            return audit.model_copy(update={"verdict": verdict, "reasons": [reason], "upheld": True})
    return audit
