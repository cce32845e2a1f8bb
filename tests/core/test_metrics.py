import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from iff_fcu_app.core.metrics import confusion_matrix, paper_metrics, scores
from iff_fcu_app.core.store.checkpoint_folder import Result
from iff_fcu_app.core.store.files import as_json
from iff_fcu_app.core.tasks.classification import Classification


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=30))
def test_scores_equal_scikit_learns(pairs):
    labels, predictions = np.array(pairs).T
    assert scores(np.array(confusion_matrix(labels, predictions, 6))) == pytest.approx(
        {
            "accuracy": 100 * sk.accuracy_score(labels, predictions),
            "macro_f1": 100 * sk.f1_score(labels, predictions, labels=np.unique(labels), average="macro"),
            "balanced_accuracy": 100 * sk.balanced_accuracy_score(labels, predictions),
        }
    )


def test_each_error_is_measured_on_its_own_images():
    evaluation = {
        "a": {"train": [[3, 1], [0, 0]], "test": [[1, 0], [1, 0]]},
        "b": {"train": [[4, 0], [1, 1]], "test": [[0, 0], [0, 3]]},
        "c": {"train": [[2, 0], [0, 2]], "test": [[0, 0], [0, 0]]},
    }
    measured = paper_metrics(Classification(), evaluation, evaluation, ["a"])
    assert [measured[f"error_{name}"] for name in ("forget", "retain", "test")] == pytest.approx([25, 10, 20])
    assert "error_forget" not in paper_metrics(Classification(), evaluation, evaluation, ())
    assert paper_metrics(Classification(), evaluation, ["c"], ()) == {"error_retain": 0}


def test_many_classes_are_stored_by_their_cells_and_come_back_whole():
    labels = np.random.default_rng(0).integers(0, 500, (2, 1000))
    matrix = confusion_matrix(*labels, 500).tolist()
    stored = as_json(Result(evaluation={"Graz": {"test": matrix}}, central=matrix))
    result = Result.model_validate_json(stored)
    assert len(stored) < 100_000 and result.evaluation["Graz"]["test"] == result.central == matrix
