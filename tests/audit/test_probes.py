import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from scipy.stats import ortho_group
from sklearn.metrics import roc_auc_score

from iff_fcu_app.audit.probes import MembershipAttack, cka, confidence, js_divergence, pairwise_means

seeds = st.integers(0, 1000)


def test_confidence_is_the_logit_of_the_true_class_and_does_not_saturate():
    logits = np.float32([[0, np.log(3), np.log(4)], [500, 0, 0]])
    assert confidence(logits, np.array([1, 0])) == pytest.approx([np.log(3 / 5), 500 - np.log(2)])


@given(seeds)
def test_the_auc_of_one_class_is_scikit_learns_with_ties(seed):
    random = np.random.default_rng(seed)
    member, scores = np.arange(50) < 30, random.integers(0, 6, 50).astype(float)
    attack = MembershipAttack(np.zeros(50, int), member)
    assert attack.auc(scores) == pytest.approx(100 * roc_auc_score(member, scores))
    assert attack.error == pytest.approx(100 * np.sqrt(51 / (12 * 30 * 20)))


def test_class_shares_give_the_attack_nothing_and_unmatched_classes_are_left_out():
    labels = np.repeat([0, 1, 2, 0, 1], [90, 10, 7, 10, 90])
    member = np.arange(207) < 107
    attack = MembershipAttack(labels, member)
    assert roc_auc_score(member, labels == 0) > 0.85
    assert (attack.auc(1.0 * (labels == 0)), attack.members, attack.held_out) == (50, 100, 100)


def test_the_stated_error_is_the_aucs_scatter_when_nothing_leaks():
    random = np.random.default_rng(0)
    attack = MembershipAttack(random.choice(4, 300, p=[0.7, 0.2, 0.07, 0.03]), np.arange(300) < 200)
    assert np.std([attack.auc(random.normal(size=300)) for _ in range(2000)]) == pytest.approx(
        attack.error, rel=0.05
    )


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
