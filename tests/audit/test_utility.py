import numpy as np
import pytest
from sklearn.metrics import f1_score

from iff_fcu_app.core.metrics import confusion_matrix, scores
from iff_fcu_app.core.tasks.classification import Classification


def test_one_stray_answer_in_a_class_that_has_left_costs_one_image():
    matrix = np.diag([300, 300, 300, 0])
    matrix[0] = [299, 0, 0, 1]
    assert scores(matrix)["macro_f1"] == pytest.approx(100 * (2 * 299 / 599 + 2) / 3)


@pytest.mark.parametrize("images", [1, 10])
def test_the_error_of_a_change_in_macro_f1_is_that_of_a_bootstrap_over_patients(images):
    random, patients = np.random.default_rng(0), np.repeat(np.arange(300), images)
    labels = random.choice(3, 300, p=[0.6, 0.3, 0.1])
    before = np.where(random.random(300) < 0.7, labels, random.integers(0, 4, 300))  # no image is of class 3
    after = np.where(random.random(300) < 0.8, before, random.integers(0, 4, 300))

    def of(answers):
        matrix = np.array(confusion_matrix(labels[patients], answers[patients], 4))
        task = Classification("abcd")
        return task.influence(
            task.slopes(matrix), [(np.eye(4)[answers[patients]], labels[patients])], patients
        )

    def change(rows):
        now, then = (
            f1_score(labels[rows], a[rows], labels=[0, 1, 2], average="macro") for a in (after, before)
        )
        return 100 * (now - then)

    error = np.sqrt(np.sum((of(after) - of(before)) ** 2))
    assert error == pytest.approx(np.std([change(random.integers(0, 300, 300)) for _ in range(400)]), rel=0.1)
