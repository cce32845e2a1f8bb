import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app.audit import utility, wording
from iff_fcu_app.audit.checks import Rules, judge
from iff_fcu_app.audit.verdict import judge_all, overall, uphold_earlier_verdict
from iff_fcu_app.core.store.audit_record import Audit, Measure

RULES = Rules(level=0.05, utility_margin=5, collapsed=False)


def measure(before, candidate, retrains=(), **more):
    return Measure(before=before, candidate=candidate, retrains=retrains, **{"images": 200} | more)


def marker(before, candidate, retrains=(0, 1, 2), unplanted=(0, 1, 3), in_retrains=(0, 1, 3)):
    return measure(before, candidate, retrains, unplanted=unplanted, unplanted_in_retrains=in_retrains)


def verdict(later=None, collapsed=False, **served):
    served = {"macro-f1": measure(90, 90, [89, 90, 91])} | {k.replace("_", "-"): v for k, v in served.items()}
    checks = judge_all({"served": served} | ({"continued": later} if later else {}), 5, collapsed)
    assert wording.reasons(checks, overall(checks))
    return overall(checks)


@pytest.mark.parametrize(("count", "multiple"), [(3, 4.97), (5, 3.04)])
def test_the_band_is_a_prediction_interval(count, multiple):
    retrains = 30 + np.arange(count)
    band = judge("error-forget", "served", measure(0, 30, retrains), False, RULES).band
    assert (band[1] - band[0]) / 2 / retrains.std(ddof=1) == pytest.approx(multiple, abs=0.01)


def test_retrains_that_agree_exactly_still_leave_sampling_error():
    assert judge(
        "error-forget", "served", measure(0, 9, [9] * 3, error=2), False, RULES
    ).band == pytest.approx((9 - 3.92, 9 + 3.92), abs=0.01)
    assert judge("marker", "served", marker(99, 4, [0, 0, 0]), True, RULES).verdict == "forgotten"


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (marker(99, 2), "forgotten"),
        (marker(99, 30), "residue"),
        (marker(3, 2), "inconclusive"),  # it was never learnt
        (marker(3, 60), "inconclusive"),
        (marker(99, 40, [0, 5, 40]), "inconclusive"),  # a wide band buys no pass
        (marker(99, 99, [0, 5, 40], unplanted=[99]), "residue"),  # and hides no marker that fires
        (marker(99, 2, []), "forgotten"),
        (marker(99, 30, []), "residue"),
        (marker(99, 30, [], unplanted=[0, 1, 60]), "inconclusive"),
    ],
)
def test_the_markers_verdict(evidence, expected):
    assert verdict(marker=evidence) == expected


@pytest.mark.parametrize(
    ("candidate", "retrains", "collapsed", "expected"),
    [
        (86, [89.9, 90, 90.1], False, "forgotten"),
        (84, [89.9, 90, 90.1], False, "damaged"),
        (80, [80, 90, 100], False, "inconclusive"),
        (10, [50, 70, 100], True, "damaged"),
        (70, [], False, "inconclusive"),  # it may be the missing data's due
        (10, [], True, "damaged"),
    ],
)
def test_utility(candidate, retrains, collapsed, expected):
    assert (
        verdict(None, collapsed, marker=marker(99, 0), macro_f1=measure(90, candidate, retrains)) == expected
    )


@pytest.mark.parametrize(
    ("auc", "expected"), [(51, "forgotten"), (55.2, "inconclusive"), (65, "residue"), (35, "residue")]
)
def test_membership_leaks_on_both_sides(auc, expected):
    assert verdict(membership=measure(75, auc, error=2.4)) == expected


def test_residue_in_one_deciding_check_outweighs_all_else_and_describing_checks_do_not_count():
    leak = measure(75, 70, [49, 50, 51], error=2)
    assert verdict(marker=marker(99, 0), calibrated_membership=leak) == "residue"
    assert verdict(marker=marker(99, 99), macro_f1=measure(90, 10, [89, 90, 91])) == "residue"
    assert verdict(marker=marker(99, 0), later={"marker": marker(99, 44)}) == "residue"
    assert verdict(marker=marker(99, 0), error_forget=measure(0, 0, [20, 21, 22])) == "forgotten"
    assert verdict(error_forget=measure(0, 21, [20, 21, 22])) == "inconclusive"


def test_a_collapsed_model_that_answers_to_any_texture_is_damaged():
    broken = {"marker": marker(99, 30, unplanted=[20, 40]), "macro_f1": measure(90, 2, [89, 90, 91])}
    assert verdict(None, True, **broken) == "damaged"


@pytest.mark.parametrize(("to_before", "expected"), [((1, 4), "residue"), ((9, 4), "damaged")])
def test_divergence_is_residue_only_if_it_leans_towards_origin(to_before, expected):
    assert (
        judge("divergence", "served", measure(4, 8, [2, 2.1, 2.2], to_before=to_before), False, RULES).verdict
        == expected
    )


percent = st.floats(0, 100)


@given(percent, percent, st.lists(percent, max_size=5), st.lists(percent, min_size=1, max_size=5))
def test_origin_is_never_forgotten(rate, auc, retrains, unplanted):
    same = {
        "marker": marker(rate, rate, retrains, unplanted),
        "membership": measure(auc, auc, retrains, error=2),
    }
    assert verdict(**same) != "forgotten"


def test_true_retrains_are_refuted_no_more_than_one_time_in_twenty():
    random, refuted = np.random.default_rng(0), 0
    for _ in range(1000):
        rates, aucs, f1s = (
            random.binomial(200, 0.03, 23) / 2,
            random.normal(50, 3, 4),
            random.normal(60, 4, 4),
        )
        refuted += verdict(
            marker=marker(99, rates[0], rates[1:4], in_retrains=rates[4:]),
            calibrated_membership=measure(55, aucs[0], aucs[1:], error=3),
            macro_f1=measure(60, f1s[0], f1s[1:]),
        ) in ("residue", "damaged")
    assert 0 < refuted <= 50


def evaluation(**sites):
    return {site: dict.fromkeys(("train", "validation", "test"), matrix) for site, matrix in sites.items()}


@pytest.mark.parametrize(
    ("before", "after", "collapsed"),
    [
        ([[900, 100], [30, 70]], [[1000, 0], [100, 0]], True),  # although its accuracy has risen
        ([[900, 100], [30, 70]], [[800, 200], [40, 60]], False),
        ([[2, 0], [1, 1]], [[2, 0], [2, 0]], False),  # too few to tell
    ],
)
def test_collapse(before, after, collapsed):
    assert bool(utility.collapse(evaluation(a=before), evaluation(a=after), ["a"])) == collapsed


def test_effects_by_hand_and_without_small_counts():
    before = evaluation(a=[[8, 2], [1, 2]], b=[[10, 0], [0, 7]], gone=[[1, 0], [0, 1]])
    after = evaluation(a=[[6, 4], [3, 0]], b=[[10, 0], [0, 7]], gone=[[0, 1], [1, 0]])
    assert [tuple(dict(e).values()) for e in utility.effects(before, after, ["a", "b"], "xy", 10)] == [
        (None, None, 90, 76.7),
        (None, "x", 90, 80),
        (None, "y", 90, 70),
        ("a", None, 76.9, 46.2),
        ("b", None, 100, 100),
    ]


def test_a_small_sample_buys_no_pass():
    assert verdict(membership=measure(75, 51, error=6)) == "inconclusive"
    few = marker(99, 11, [], unplanted=[2, 2, 9]).model_copy(update={"images": 40})
    assert verdict(marker=few) == "inconclusive"


@pytest.mark.parametrize("evidence", [marker(100, 100, [], [0] * 18 + [96]), marker(99, 68, [], [60] * 19)])
def test_a_marker_that_fires_bars_a_pass_by_another_check(evidence):
    assert verdict(membership=measure(75, 50, error=1)) == "forgotten"
    assert verdict(membership=measure(75, 50, error=1), marker=evidence) != "forgotten"


def test_only_an_audit_that_is_as_strict_lifts_a_refutation():
    def audit(verdict, **changes):
        strict = {"retrains": 3, "rounds": 4, "site_answered": True, "utility_margin": 5, "min_count": 10}
        return Audit(
            time=0, verdict=verdict, reasons=["Why."], limits=[], checks=[], effects=[], **strict | changes
        )

    history = [audit("residue")]
    for weaker in (
        {"retrains": 0},
        {"rounds": 0},
        {"site_answered": False},
        {"min_count": 99},
        {"retrains": 0},
    ):
        history.append(uphold_earlier_verdict(audit("forgotten", **weaker), history))
        assert history[-1].verdict == "residue" and history[-1].reasons[0].endswith("Why.")
    history.append(uphold_earlier_verdict(audit("forgotten", retrains=5), history))
    assert (
        history[-1].verdict
        == uphold_earlier_verdict(audit("forgotten", retrains=0), history).verdict
        == "forgotten"
    )
