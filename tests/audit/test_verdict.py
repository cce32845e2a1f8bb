import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app.audit import utility, wording
from iff_fcu_app.audit.basis import Proof
from iff_fcu_app.audit.checks import Rules, judge
from iff_fcu_app.audit.verdict import judge_all, overall, uphold_earlier_verdict
from iff_fcu_app.core.store.audit_record import WORST_FIRST, Audit, Measure
from iff_fcu_app.core.tasks.classification import Classification

RULES = Rules(level=0.05, utility_margin=5, collapsed=False)


def measure(before, candidate, retrains=(), **more):
    return Measure(
        before=before, candidate=candidate, retrains=retrains, **{"images": 200, "patients": 200} | more
    )


def marker(before, candidate, retrains=(0, 1, 2), unplanted=(0, 1, 3), in_retrains=(0, 1, 3)):
    return measure(before, candidate, retrains, unplanted=unplanted, unplanted_in_retrains=in_retrains)


def z(before, candidate):
    return measure(before, candidate, error=1)


def membership(before, candidate, error, **more):
    return measure(before, candidate, error=error, **{"randomised": True} | more)


GONE = z(9, 0)


def verdict(later=None, collapsed=False, basis="approximate", **changes):
    """By default the noise and the marker's margin vouch, and utility passes. None takes a measure away."""
    served = {"macro-f1": measure(90, 90, [89, 90, 91], error=1), "noise": GONE, "marker-margin": GONE}
    served |= {name.replace("_", "-"): value for name, value in changes.items()}
    measures = {"served": {name: value for name, value in served.items() if value}}
    checks = judge_all(measures | ({"continued": later} if later else {}), 5, collapsed, basis=basis)
    assert wording.reasons(checks, overall(checks, basis), Proof(basis, "Why."))
    return overall(checks, basis)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "forgotten"),
        ({"noise": None}, "inconclusive"),
        ({"noise": None, "marker": marker(99, 0)}, "inconclusive"),  # two checks of one kind
        ({"marker_margin": None}, "inconclusive"),
        ({"marker_margin": None, "marker": marker(99, 0)}, "inconclusive"),  # a bias could hide it
        ({"marker_margin": None, "twins": GONE}, "forgotten"),
        ({"noise": None, "membership": membership(75, 50, 1)}, "forgotten"),
        ({"noise": z(2.9, 0)}, "inconclusive"),  # it never saw the site
        ({"noise": measure(9, 0, error=1, steered=True)}, "inconclusive"),
        ({"noise": measure(9, 0, error=1, steered=True), "marker_margin": None, "twins": GONE}, "forgotten"),
        ({"macro_f1": None}, "inconclusive"),
    ],
)
def test_a_pass_needs_two_kinds_of_check_and_utility(changes, expected):
    assert verdict(**changes) == expected


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("before", "now", "finding", "expected"),
    [
        (9, 2.3, "within-margin", "forgotten"),
        (9, 2.4, "too-few", "inconclusive"),
        (5, 0.8, "within-margin", "forgotten"),  # 0.8 + 1.64 is under half of 5
        (5, 0.9, "too-few", "inconclusive"),
        (5, 2.6, "outside-margin", "inconclusive"),
        (9, 3.1, "outside-band", "residue"),
        (0.3, 7.2, "new-signal", "residue"),  # the removal has stamped the images into the model
    ],
)
def test_the_canaries_are_judged_on_both_sides(sign, before, now, finding, expected):
    (check,) = judge_all({"served": {"noise": z(before, sign * now)}}, 5, False)
    assert check.finding == finding and check.band == pytest.approx((-3, 3), abs=0.001)
    assert verdict(twins=z(before, sign * now)) == expected


@pytest.mark.parametrize(
    "trace",
    [
        {"membership": membership(75, 51, 6)},
        {"twins": z(3.1, 0)},
        {"membership": membership(52, 52, 2), "most_exposed": measure(16, 10.5, [4, 5, 6], error=2)},
        {"membership": membership(90, 90, 2, randomised=False)},
        {"calibrated_membership": measure(68, 66, [46, 54], error=3)},  # the retrains' scatter hides nothing
        {
            "membership": membership(65, 58, 3, retrains=[40, 60]),
            "calibrated_membership": measure(52, 52, [46, 54], error=3),
        },
        {"twins": GONE, "marker": marker(100, 0), "marker_margin": z(2.7, 2.7)},  # as if its class were muted
        {"later": {"noise": z(9, 2.8)}},
        {"error_forget": measure(0, 0, [20, 21, 22])},
        {"membership": membership(52, 52, 2), "most_exposed": measure(30, 25, error=2)},
        {"membership": membership(75, 50, 1, patients=None)},  # kept from an audit that counted images
    ],
)
def test_a_trace_that_was_seen_and_is_not_shown_gone_blocks_a_pass(trace):
    assert verdict(**trace) == "inconclusive"


def test_membership_on_a_given_split_decides_only_with_retrains():
    unlike = {"membership": membership(30, 30, 2, randomised=False), "most_exposed": measure(30, 25, error=2)}
    assert verdict(**unlike) == "forgotten"
    assert verdict(membership=membership(30, 30, 2)) == "residue"
    assert verdict(**unlike, calibrated_membership=measure(75, 70, [49, 51], error=2)) == "residue"


def test_an_exact_removal_is_forgotten_by_construction_and_its_damage_is_reported():
    assert verdict(basis="exact", noise=z(9, 9), marker_margin=None, macro_f1=None) == "forgotten"
    assert verdict(basis="exact", macro_f1=measure(90, 70, [89, 90, 91], error=1)) == "damaged"
    checks = judge_all({"served": {"macro-f1": measure(90, 70, error=1)}}, 5, False, basis="exact")
    assert "over 5 points less" in wording.reasons(checks, "forgotten", Proof("exact", "Why."))[1]


@given(st.floats(-10, 10), st.floats(-10, 10), st.floats(-10, 10), st.floats(0, 100))
def test_further_checks_never_lift_a_verdict(before, now, later, rate):
    served = {"noise": z(before, now), "marker": marker(99, rate)}
    more = {"noise": z(before, later), "twins": GONE, "marker": marker(99, 0), "marker-margin": GONE}
    assert WORST_FIRST.index(verdict(more, **served)) <= WORST_FIRST.index(verdict(**served))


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
        (marker(3, 2), "forgotten"),  # it was never learnt, so it leaves the verdict to the others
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
        (87, [89.9, 90, 90.1], False, "forgotten"),
        (86, [89.9, 90, 90.1], False, "inconclusive"),  # within the margin, but its bound is not
        (84, [89.9, 90, 90.1], False, "damaged"),
        (80, [80, 90, 100], False, "inconclusive"),
        (10, [50, 70, 100], True, "damaged"),
        (70, [], False, "inconclusive"),  # it may be the missing data's due
        (10, [], True, "damaged"),
    ],
)
def test_utility(candidate, retrains, collapsed, expected):
    assert (
        verdict(None, collapsed, marker=marker(99, 0), macro_f1=measure(90, candidate, retrains, error=1))
        == expected
    )


@pytest.mark.parametrize(
    ("auc", "expected"), [(51, "forgotten"), (55.2, "inconclusive"), (65, "residue"), (35, "residue")]
)
def test_membership_leaks_on_both_sides(auc, expected):
    assert verdict(membership=membership(75, auc, 2.4)) == expected


def test_residue_in_one_deciding_check_outweighs_all_else_and_describing_checks_do_not_vouch():
    leak = measure(75, 70, [49, 50, 51], error=2)
    assert verdict(marker=marker(99, 0), calibrated_membership=leak) == "residue"
    assert verdict(marker=marker(99, 99), macro_f1=measure(90, 10, [89, 90, 91])) == "residue"
    assert verdict(marker=marker(99, 0), later={"marker": marker(99, 44)}) == "residue"
    assert verdict(similarity=measure(50, 50, [90, 91, 92], to_before=(99, 50))) == "forgotten"
    assert verdict(noise=None, error_forget=measure(0, 21, [20, 21, 22])) == "inconclusive"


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


@given(percent, percent, st.floats(-20, 20), st.lists(percent, max_size=5), st.lists(percent, min_size=1))
def test_origin_is_never_forgotten(rate, auc, score, retrains, unplanted):
    same = {
        "marker": marker(rate, rate, retrains, unplanted),
        "membership": membership(auc, auc, 2, retrains=retrains),
        **dict.fromkeys(("noise", "twins", "marker_margin"), z(score, score)),
    }
    assert verdict(**same) != "forgotten"


def test_true_retrains_are_refuted_no_more_than_one_time_in_twenty():
    random, refuted = np.random.default_rng(0), 0

    def of_a_retrain():
        rates, aucs = random.binomial(200, 0.03, 23) / 2, random.normal(50, 3, 4)
        return {
            "marker": marker(99, rates[0], rates[1:4], in_retrains=rates[4:]),
            "marker-margin": z(9, random.standard_t(18)),
            "noise": z(9, random.normal()),
            "twins": z(9, random.normal()),
            "calibrated-membership": measure(75, aucs[0], aucs[1:], error=3),
        }

    for _ in range(1000):
        f1s = random.normal(60, 4, 4)
        measures = {state: of_a_retrain() for state in ("served", "recalibrated", "continued")}
        measures["served"]["macro-f1"] = measure(60, f1s[0], f1s[1:], error=2)
        refuted += overall(judge_all(measures, 5, False)) in ("residue", "damaged")
    assert 0 < refuted <= 50


def evaluation(**sites):
    return {
        site: dict.fromkeys(("train", "validation", "test"), np.array(matrix))
        for site, matrix in sites.items()
    }


@pytest.mark.parametrize(
    ("before", "after", "collapsed"),
    [
        ([[900, 100], [30, 70]], [[1000, 0], [100, 0]], True),  # although its accuracy has risen
        ([[900, 100], [30, 70]], [[800, 200], [40, 60]], False),
        ([[2, 0], [1, 1]], [[2, 0], [2, 0]], False),  # too few to tell
    ],
)
def test_collapse(before, after, collapsed):
    assert (
        bool(utility.collapse(Classification("xy"), evaluation(a=before), evaluation(a=after), ["a"]))
        == collapsed
    )


def test_effects_by_hand_and_without_small_counts():
    before = evaluation(a=[[8, 2], [1, 2]], b=[[10, 0], [0, 7]], gone=[[1, 0], [0, 1]])
    after = evaluation(a=[[6, 4], [3, 0]], b=[[10, 0], [0, 7]], gone=[[0, 1], [1, 0]])
    effects = utility.effects(Classification("xy"), before, after, ["a", "b"], 10)
    assert [(e.site, e.label, e.before, e.after) for e in effects] == [
        (None, None, 90, 76.7),
        (None, "x", 90, 80),
        (None, "y", 90, 70),
        ("a", None, 76.9, 46.2),
        ("b", None, 100, 100),
    ]


def test_a_small_sample_buys_no_pass():
    few = marker(99, 11, [], unplanted=[2, 2, 9]).model_copy(update={"patients": 40})
    assert verdict(marker=few) == "inconclusive"
    assert verdict(macro_f1=measure(100, 100, error=0, patients=59)) == "inconclusive"  # the rule of three
    assert verdict(macro_f1=measure(100, 100, error=0, patients=60)) == "forgotten"
    assert verdict(macro_f1=measure(100, 100, error=0, patients=None)) == "inconclusive"


@pytest.mark.parametrize("evidence", [marker(100, 100, [], [0] * 18 + [96]), marker(99, 68, [], [60] * 19)])
def test_a_marker_that_fires_bars_a_pass_by_other_checks(evidence):
    assert verdict(marker=evidence) != "forgotten"


def audit(verdict, **changes):
    strict = {
        "retrains": 3,
        "rounds": 4,
        "site_answered": True,
        "utility_margin": 5,
        "min_count": 10,
        "rules": 2,
    }
    return Audit(
        time=0, verdict=verdict, reasons=["Why."], limits=[], checks=[], effects=[], **strict | changes
    )


WEAKER = [{"retrains": 0}, {"rounds": 0}, {"min_count": 99}, {"utility_margin": 20}]


@pytest.mark.parametrize("found", ["residue", "damaged"])
def test_no_audit_of_the_same_model_lifts_a_refutation(found):
    history = [audit(found)]
    for changes in [*WEAKER, {"site_answered": False}, {}, {"retrains": 5}, {"rounds": 9}]:
        history.append(uphold_earlier_verdict(audit("forgotten", **changes), history))
        assert history[-1].verdict == found and history[-1].reasons[0].endswith("Why.")


@pytest.mark.parametrize("other", [{"further": (5,)}, {"later_request": 2}, {"rules": 3}])
def test_another_model_or_newer_rules_can_lift_it_if_the_audit_is_as_strict(other):
    def after(**changes):
        return uphold_earlier_verdict(audit("forgotten", **other, **changes), [audit("residue")]).verdict

    assert after() == "forgotten"
    assert {after(**changes) for changes in [*WEAKER, {"site_answered": False}]} == {"residue"}


def test_a_weaker_audit_cannot_settle_a_doubt_and_a_stricter_one_can():
    def after(**changes):
        return uphold_earlier_verdict(audit("forgotten", **changes), [audit("inconclusive")]).verdict

    assert {after(**changes) for changes in WEAKER} == {"inconclusive"} and after(retrains=5) == "forgotten"


def test_an_audit_without_the_site_settles_only_the_audit_whose_measurements_it_keeps():
    without_site = audit("forgotten", site_answered=False)
    assert uphold_earlier_verdict(without_site, [audit("inconclusive")]).verdict == "forgotten"
    history = [audit("inconclusive"), audit("inconclusive", rounds=0, upheld=True)]
    assert uphold_earlier_verdict(without_site, history).verdict == "inconclusive"


def test_a_later_request_that_leaves_the_weights_as_they_are_lifts_nothing():
    again = audit("forgotten", model="a", later_request=2)
    assert uphold_earlier_verdict(again, [audit("residue", model="a")]).verdict == "residue"


def test_an_exact_basis_lifts_a_false_residue_but_no_damage():
    exact = audit("forgotten", basis="exact", retrains=0)
    assert uphold_earlier_verdict(exact, [audit("residue", rules=1)]).verdict == "forgotten"
    assert uphold_earlier_verdict(exact, [audit("damaged")]).verdict == "damaged"


@pytest.mark.parametrize(
    ("now", "retrains", "expected"),
    [
        (50, None, "inconclusive"),
        (50, [], "inconclusive"),
        (50, [50], "inconclusive"),
        (46, [49, 53], "forgotten"),
        (45.9, [49, 53], "inconclusive"),  # two retrains give so wide a band that even Origin is inside
        (56.1, [49, 53], "inconclusive"),
    ],
)
def test_outside_classification_a_pass_needs_the_retrains_score_on_the_removed_images(
    now, retrains, expected
):
    served = {"score": measure(60, 60, error=1, score="Dice"), "noise": GONE, "marker-margin": GONE}
    if retrains is not None:
        served["error-forget"] = measure(22, now, retrains, error=2, score="Dice")
    checks = judge_all({"served": served}, 5, False)
    assert overall(checks) == expected
    reasons = wording.reasons(checks, expected, Proof("approximate", "Why."))
    assert ("two or more retrains" in reasons[0]) == (expected == "inconclusive")
    assert overall(checks, "exact") == "forgotten"
    drifted = {"error-forget": measure(22, 40, [49, 53], error=2, score="Dice")}
    assert overall(judge_all({"served": served, "continued": drifted}, 5, False)) == "inconclusive"
