import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from scipy.stats import ortho_group, ttest_ind, wilcoxon
from sklearn.metrics import roc_auc_score

from iff_fcu_app.audit.probes import (
    MembershipAttack,
    cka,
    confidence,
    js_divergence,
    noise_z,
    pairwise_means,
    texture_margin,
    twins_z,
)

seeds = st.integers(0, 1000)


def test_confidence_is_the_logit_of_the_true_class_and_does_not_saturate():
    logits = np.float32([[0, np.log(3), np.log(4)], [500, 0, 0]])
    assert confidence(logits, np.array([1, 0])) == pytest.approx([np.log(3 / 5), 500 - np.log(2)])


@given(seeds)
def test_the_auc_of_one_class_is_scikit_learns_with_ties(seed):
    random = np.random.default_rng(seed)
    member, scores = np.arange(50) < 30, random.integers(0, 6, 50).astype(float)
    attack = MembershipAttack(np.zeros(50, int), member, np.arange(50))
    assert attack.auc(scores) == pytest.approx(100 * roc_auc_score(member, scores))
    assert attack.error == pytest.approx(100 * np.sqrt(51 / (12 * 30 * 20)))


def test_class_shares_give_the_attack_nothing_and_unmatched_classes_are_left_out():
    labels = np.repeat([0, 1, 2, 0, 1], [90, 10, 7, 10, 90])
    member = np.arange(207) < 107
    attack = MembershipAttack(labels, member, np.arange(207))
    assert roc_auc_score(member, labels == 0) > 0.85
    assert (attack.auc(1.0 * (labels == 0)), attack.members, attack.held_out) == (50, 100, 100)


@pytest.mark.parametrize("images", [1, 20])
def test_the_stated_error_is_the_aucs_scatter_when_nothing_leaks_however_alike_a_patients_images_are(images):
    random, patients = np.random.default_rng(0), np.repeat(np.arange(300), images)
    labels = random.choice(4, 300, p=[0.7, 0.2, 0.07, 0.03])[patients]
    attack = MembershipAttack(labels, patients < 200, patients)
    scores = (random.normal(size=300)[patients] + random.normal(0, 0.1, len(patients)) for _ in range(600))
    assert np.std([attack.auc(each) for each in scores]) == pytest.approx(attack.error, rel=0.08)
    assert (attack.members, attack.held_out, attack.patients) == (200 * images, 100 * images, 100)


def test_a_few_exposed_images_show_although_the_auc_is_that_of_guessing():
    held_out, members = (
        np.linspace(0, 1, 100),
        np.r_[np.full(20, 9), np.full(20, -9), np.linspace(0.1, 0.9, 60)],
    )
    attack = MembershipAttack(np.zeros(200, int), np.arange(200) < 100, np.arange(200))
    scores = np.r_[members, held_out]
    assert (attack.auc(scores), attack.exposed(scores)) == pytest.approx((50, 20))


def test_the_noise_score_by_hand():
    # The differences 1, -2 and 4 have the ranks 1, 3 and 5 sixths. The hardness runs the other way.
    terms = np.array([1 * 5, -3 * 3, 5 * 1 * 2])
    z = noise_z(np.array([0.5, 0, 4]), np.array([-0.5, 2, 0]), np.array([1, 1, 2]))
    assert z == pytest.approx(terms.sum() / np.sqrt(np.sum(terms**2)))
    assert noise_z(np.ones(9), np.ones(9), np.ones(9)) == 0


def test_among_equally_hard_images_the_noise_score_is_wilcoxons():
    difference = np.random.default_rng(0).normal(0.3, 1, 400)
    expected = wilcoxon(difference, method="approx", alternative="greater").zstatistic
    assert noise_z(difference / 2, -difference / 2, np.ones(400)) == pytest.approx(expected, abs=0.02)


def test_the_canaries_scores_are_standard_normal_for_a_model_that_does_not_know_the_coins():
    random = np.random.default_rng(0)
    # Three patients with twenty nearly equal images each, heavy tails, and a taste for one side.
    one = np.repeat([0, 5, -3], 20) + random.standard_cauchy(60) + 1
    other, chances = np.repeat([0, 5, -3], 20) + random.standard_cauchy(60), random.random(60)
    coins = random.random((3000, 60)) < 0.5
    noise = [noise_z(np.where(coin, one, other), np.where(coin, other, one), chances) for coin in coins]
    for scores in (np.array(noise), np.array([twins_z(one, coin) for coin in coins])):
        assert abs(scores.mean()) < 0.06 and scores.std() == pytest.approx(1, abs=0.04)
        assert np.mean(abs(scores) > 3) < 0.005


def test_twins_whose_coins_the_model_knows_give_the_largest_score():
    assert twins_z(np.arange(100.0), np.arange(100) >= 50) == pytest.approx(np.sqrt(75), abs=0.01)


@given(seeds, st.floats(-50, 50))
def test_the_markers_margin_is_students_t_and_no_bias_or_scale_changes_it(seed, bias):
    planted, *unplanted = np.random.default_rng(seed).normal(size=(20, 30))
    expected = ttest_ind([planted.mean()], np.mean(unplanted, axis=1)).statistic
    margin, error = texture_margin(planted + bias, [each + bias for each in unplanted])
    assert margin / error == pytest.approx(expected)
    assert texture_margin(planted / 4, [each / 4 for each in unplanted]) == pytest.approx((margin, error))


@given(seeds)
def test_divergence_is_scipys(seed):
    one, other = 5 * np.random.default_rng(seed).normal(size=(2, 6, 4))
    expected = 100 * jensenshannon(softmax(one, 1), softmax(other, 1), base=2, axis=1) ** 2
    np.testing.assert_allclose(js_divergence(one, other), expected, atol=1e-9)


@pytest.mark.parametrize("width", [5, 40])
def test_cka_is_normalised_hsic(width):
    x, y = np.random.default_rng(0).normal(size=(2, 20, width))
    centring = np.eye(20) - 1 / 20

    def hsic(a, b):
        return np.trace(a @ a.T @ centring @ b @ b.T @ centring)

    assert cka(x, y) == pytest.approx(100 * hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)))
    assert cka(x, 3 * x @ ortho_group.rvs(width, random_state=0) + 1) == pytest.approx(100)
    assert cka(x, np.ones_like(x)) == 0


def test_each_model_is_compared_with_the_others():
    assert pairwise_means([0, 1, 5], lambda a, b: abs(a - b)) == [3, 2.5, 4.5]
    assert pairwise_means([0], max) == []
