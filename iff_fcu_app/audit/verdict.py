"""Chooses the checks that decide, and combines them."""

from collections.abc import Mapping, Sequence

from iff_fcu_app.audit.checks import RULINGS, Rules, judge
from iff_fcu_app.core.evidence import Audit, Check, Measure, Outcome, State, Verdict

LEVEL = 0.05  # the chance that an audit refutes a true retrain
UTILITY = "macro-f1"


def judge_all(
    measures: Mapping[State, Mapping[str, Measure]], utility_margin: float, collapsed: bool
) -> list[Check]:
    primary = {(state, name) for state, each in measures.items() for name in _deciding(state, each)}
    # Bonferroni's correction. Holm's would refute exactly the same audits.
    rules = Rules(LEVEL / max(1, len(primary)), utility_margin, collapsed)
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
    passed = {check.name for check in primary if check.state == "served" and check.verdict == "forgotten"}
    undecided = any(check.finding in ("outside-margin", "new-signal") for check in primary)
    return "forgotten" if UTILITY in passed and len(passed) > 1 and not undecided else "inconclusive"


def upholding(audit: Audit, earlier: Sequence[Outcome]) -> Audit:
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
