import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app.core.errors import DivergedError, JobError
from iff_fcu_app.core.weights import check_weights, weighted_average


def test_hand_computed_average_keeps_dtypes_and_shapes():
    models = [
        {"w": np.float32([1, 2]), "steps": np.array(10, dtype=np.int64)},
        {"w": np.float32([5, 10]), "steps": np.array(19, dtype=np.int64)},
    ]
    average = weighted_average(models, [3, 1])
    np.testing.assert_array_equal(average["w"], np.float32([2, 4]), strict=True)
    np.testing.assert_array_equal(average["steps"], np.array(12, dtype=np.int64), strict=True)


@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=9))
def test_equal_models_average_to_themselves(sizes):
    model = {"w": np.random.default_rng(0).normal(size=50).astype(np.float32), "steps": np.array(7)}
    for name, array in weighted_average([model] * len(sizes), sizes).items():
        np.testing.assert_array_equal(array, model[name], strict=True)


@pytest.mark.parametrize(
    ("weights", "fault"),
    [
        ({}, "missing"),
        ({"w": np.zeros(3, np.float32)}, "(3,)"),
        ({"w": np.zeros(2)}, "float64"),
        ({"w": np.float32([0, np.inf])}, "infinite"),
    ],
)
def test_faults_are_named(weights, fault):
    like = {"w": np.zeros(2, np.float32)}
    check_weights(like, like, "Graz")
    with pytest.raises(JobError) as caught:
        check_weights(weights, like, "Graz")
    assert fault in str(caught.value) and isinstance(caught.value, DivergedError) == (fault == "infinite")
