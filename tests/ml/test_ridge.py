import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.linear_model import Ridge

from iff_fcu_app.core.errors import JobError
from iff_fcu_app.core.frozen import BIAS, WEIGHT
from iff_fcu_app.ml import ridge


def site(seed, size, classes=3, inputs=6, present=None):
    random = np.random.default_rng(seed)
    labels = random.choice(present or classes, size)
    return (random.normal(size=(size, inputs)) + np.eye(classes, inputs)[labels]).astype(np.float32), labels


def chunks(inputs, labels, classes, count=1):
    return zip(np.array_split(inputs, count), np.array_split(np.eye(classes)[labels], count), strict=True)


def sums_of(inputs, labels, classes=3, balance=0):
    return ridge.site_sums(chunks(inputs, labels, classes, 3), labels, (classes, inputs.shape[1]), balance)


def test_a_hand_computed_head():
    # x = 0, 2 has classes 0, 1. The slope is Sxy / (Sxx + penalty) = 1 / (2 + 2), through (1, 1/2).
    head = ridge.solve(
        [ridge.site_sums(chunks(np.float32([[0], [2]]), [0, 1], 2), np.array([0, 1]), (2, 1), 0)], penalty=2
    )
    assert head[WEIGHT].tolist() == [[-0.25], [0.25]] and head[BIAS].tolist() == [0.75, 0.25]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("balance", [0, 0.5, 1])
def test_the_sums_give_scikit_learns_ridge_on_the_pooled_images(seed, balance):
    sites = [site(seed, 40), site(seed + 10, 7, present=[1]), site(seed + 20, 25, present=[0, 0, 0, 2])]
    weights = []
    for _, labels in sites:
        own = np.array([np.sum(labels == label) ** -float(balance) for label in labels])
        weights += list(own * len(own) / own.sum())
    inputs, labels = map(np.concatenate, zip(*sites, strict=True))
    expected = Ridge(alpha=0.3).fit(inputs.astype(float), np.eye(3)[labels], sample_weight=weights)
    head = ridge.solve((sums_of(*each, balance=balance) for each in sites), 0.3)
    np.testing.assert_allclose(head[WEIGHT], expected.coef_, atol=1e-7)
    np.testing.assert_allclose(head[BIAS], expected.intercept_, atol=1e-7)


def test_the_stored_triangle_is_the_lower_one_by_rows():
    inputs, labels = site(0, 9)
    with_ones = np.hstack([inputs, np.ones((9, 1))])
    np.testing.assert_allclose(sums_of(inputs, labels)["gram"], (with_ones.T @ with_ones)[np.tril_indices(7)])


def test_a_class_without_images_is_never_predicted_and_changes_no_other_class():
    inputs, labels = site(0, 50, present=[0, 2])
    three = ridge.calibrated(ridge.solve([sums_of(inputs, labels)], 0.1), 0.2)
    two = ridge.calibrated(ridge.solve([sums_of(inputs, labels // 2, classes=2)], 0.1), 0.2)
    assert all(np.array_equal(three[name][[0, 2]], two[name]) for name in two)
    assert not softmax(inputs @ three[WEIGHT].T + three[BIAS], axis=1)[:, 1].any()


def test_fewer_images_than_features_need_a_penalty_that_counts():
    inputs, labels = site(0, 4, inputs=30)
    head = ridge.solve([sums_of(inputs, labels)], 1e-6)
    np.testing.assert_allclose(
        inputs @ head[WEIGHT].T + head[BIAS],
        np.eye(3)[labels] + head[BIAS] * (head[BIAS] == ridge.ABSENT),
        atol=1e-4,
    )
    for penalty in (1e-300, 1e-15):
        with pytest.raises(JobError, match=r"singular system.*higher penalty"):
            ridge.solve([sums_of(inputs, labels)], penalty)


@pytest.mark.parametrize("seed", range(5))
def test_the_temperature_minimises_the_pooled_cross_entropy(seed):
    head = ridge.solve([sums_of(*site(seed, 200))], 1)
    sites = [site(seed + 10, 150), site(seed + 20, 40)]
    inputs, labels = map(np.concatenate, zip(*sites, strict=True))
    scores = inputs.astype(float) @ head[WEIGHT].T + head[BIAS]
    smoothing = 2 / (190 + 2)
    targets = (1 - smoothing) * np.eye(3)[labels] + smoothing / 3
    losses = {t: -np.sum(targets * log_softmax(scores / t, axis=1)) for t in np.geomspace(0.01, 4, 2000)}
    sums = [ridge.validation_sums(chunks(x, y, len(head[BIAS]), 4), head) for x, y in sites]
    assert ridge.best_temperature(sums) == pytest.approx(min(losses, key=losses.get), rel=0.05)


def test_a_few_right_answers_do_not_mean_certainty_and_no_answer_means_no_scaling():
    head = {WEIGHT: np.eye(2, dtype=np.float32), BIAS: np.zeros(2, np.float32)}
    labels = np.array([0, 1] * 4)
    temperature = ridge.best_temperature([ridge.validation_sums(chunks(np.eye(2)[labels], labels, 2), head)])
    assert softmax([1 / temperature, 0])[0] == pytest.approx(9 / 10, abs=0.01)  # Laplace's rule, for 8 of 8
    assert ridge.best_temperature([ridge.validation_sums([], head)]) == 1
