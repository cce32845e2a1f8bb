"""The scores that come from histograms and counts, against scikit-learn and against plain resampling."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from iff_fcu_app.core import tallies
from iff_fcu_app.core.tasks.classification import Classification
from iff_fcu_app.report.evaluation import group_figures, reliability, roc_curves


def answers(seed, images=600, classes=3, strength=1.5, spread=1.0, per_patient=1):
    random = np.random.default_rng(seed)
    patients = images // per_patient
    labels = random.choice(classes, patients, p=softmax(-np.arange(classes)))
    logits = spread * (random.normal(size=(patients, classes)) + strength * np.eye(classes)[labels])
    groups = np.repeat(np.arange(patients), per_patient)
    return logits[groups].astype(np.float32), labels[groups], groups


def pooled(logits, labels, groups, sites=3):
    parts = [groups % sites == site for site in range(sites)]
    scale = tallies.scale_of(sum(tallies.moments(logits[rows]) for rows in parts))
    sent = [
        tallies.tally(logits[rows], labels[rows], groups[rows], scale, [n]).to_bytes()
        for n, rows in enumerate(parts)
    ]
    first, *others = map(tallies.Tally.from_bytes, sent)
    return sum(others, first)


def figures(*data, before=None):
    return group_figures(Classification(list(map(str, range(data[0].shape[1])))), pooled(*data), before)


@pytest.mark.parametrize("spread", [1e-3, 1, 5])
@pytest.mark.parametrize("classes", [2, 4])
def test_the_scores_are_those_of_scikit_learn(classes, spread):
    logits, labels, groups = answers(0, classes=classes, spread=spread)
    found, probabilities, answer = (
        figures(logits, labels, groups),
        softmax(logits.astype(float), 1),
        logits.argmax(1),
    )
    for number, own in enumerate(found.classes.values()):
        assert own.auroc == pytest.approx(
            100 * metrics.roc_auc_score(labels == number, probabilities[:, number]), abs=0.02
        )
        assert own.sensitivity == pytest.approx(
            100 * metrics.recall_score(labels == number, answer == number)
        )
        assert own.specificity == pytest.approx(
            100 * metrics.recall_score(labels != number, answer != number)
        )
    scores = probabilities if classes > 2 else probabilities[:, 1]
    assert found.auroc == pytest.approx(
        100 * metrics.roc_auc_score(labels, scores, multi_class="ovr"), abs=0.02
    )
    assert found.accuracy == pytest.approx(100 * metrics.accuracy_score(labels, answer))
    assert found.brier == pytest.approx(50 * ((probabilities - np.eye(classes)[labels]) ** 2).sum(1).mean())
    sure = probabilities.max(1)
    bins = [np.minimum(sure * 10 // 1, 9) == number for number in range(10)]
    assert found.ece == pytest.approx(
        100 * sum(abs(((answer == labels) - sure)[rows].sum()) for rows in bins) / 600
    )
    tally = pooled(logits, labels, groups)
    assert sum(images for _, _, images in reliability(tally)) == 600
    assert metrics.auc(
        *np.transpose(roc_curves(Classification("abcd"[:classes]), tally)["a"])
    ) / 100 == pytest.approx(found.classes["0"].auroc, abs=0.2)


def test_a_model_that_is_sure_beyond_float64_keeps_its_order():
    logits, labels, groups = answers(1, classes=2, spread=100)
    expected = 100 * metrics.roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    assert figures(logits, labels, groups).auroc == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("per_patient", [1, 6])
def test_an_interval_is_that_of_resampling_the_patients(per_patient):
    logits, labels, groups = answers(2, classes=2, strength=0.7, per_patient=per_patient)
    odds, own = (logits[:, 1] - logits[:, 0])[::per_patient], labels[::per_patient]
    draws = np.random.default_rng(0).integers(len(own), size=(400, len(own)))
    expected = np.percentile(
        [100 * metrics.roc_auc_score(own[rows], odds[rows]) for rows in draws], [2.5, 97.5]
    )
    found = figures(logits, labels, groups)
    assert found.patients == len(own)
    assert found.intervals["auroc"] == pytest.approx(expected, abs=0.2 * np.ptp(expected))


def test_two_models_are_paired_on_each_patient():
    logits, labels, groups = answers(3)
    assert figures(logits, labels, groups, before=pooled(logits, labels, groups)).changes["auroc"] == (0, 0)
    worse = logits + np.random.default_rng(0).normal(0, 0.6, logits.shape).astype(np.float32)
    found = figures(worse, labels, groups, before=pooled(logits, labels, groups))
    assert found.changes["auroc"][1] < 0 and np.ptp(found.changes["auroc"]) < np.ptp(found.intervals["auroc"])


def test_few_faultless_patients_prove_little_and_an_absent_class_has_no_score():
    labels = np.array([0] * 5 + [1] * 40)
    found = figures(9 * np.eye(3, dtype=np.float32)[labels], labels, np.arange(45))
    assert found.classes["0"].intervals["sensitivity"] == pytest.approx((100 * 0.025 ** (1 / 5), 100))
    assert (found.auroc, found.classes["2"].auroc, found.classes["2"].sensitivity) == (100, None, None)
