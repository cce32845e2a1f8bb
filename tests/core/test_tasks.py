"""The tasks' scores, against other people's code."""

import numpy as np
import pytest
import torch
from monai.metrics import DiceMetric, MeanIoU
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import expit
from sklearn.metrics import recall_score, roc_auc_score

from iff_fcu_app.audit.utility import collapse
from iff_fcu_app.core.tasks.detection import BINS, MAX_BOXES, Detection
from iff_fcu_app.core.tasks.multilabel import EDGES, MultiLabel
from iff_fcu_app.core.tasks.segmentation import Segmentation


def findings(random, count=400, scale=1.0):
    targets = (random.random((count, 3)) < (0.5, 0.2, 0.08)).astype(np.uint8)
    return expit(scale * (targets + random.normal(size=targets.shape)) - 2), targets


def masks(random, count=40, sides=(9, 7)):
    targets = random.integers(0, 4, (count, *sides)) * (random.random((count, *sides)) < 0.4)
    targets[
        np.broadcast_to((random.random(count) < 0.3).reshape(-1, *[1] * len(sides)), targets.shape)
        & (targets == 2)
    ] = 0
    targets[0] = 0
    noisy = np.where(
        random.random(targets.shape) < random.random(count).reshape(-1, *[1] * len(sides)),
        targets,
        random.integers(0, 4, targets.shape),
    )
    return np.moveaxis(np.eye(4)[noisy], -1, 1), targets.astype(np.uint8)


def boxes(random, count=40):
    task, targets = Detection("abc"), []
    predicted = np.zeros((count, MAX_BOXES, 6), np.float32)
    predicted[..., 4] = -1
    for rows in predicted:
        starts = random.uniform(0, 0.6, (random.integers(0, 6), 2))
        true = np.column_stack(
            [starts, starts + random.uniform(0.1, 0.4, starts.shape), random.integers(0, 3, len(starts))]
        )
        targets.append(task.encode([("abc"[int(row[4])], *row[:4]) for row in true]))
        found = np.vstack([true, true[::2], [[0.1, 0.1, 0.3, 0.3, 0]]])  # with doubles, and a false alarm
        shift = random.normal(0, 0.02, (len(found), 4))
        sureness = np.clip(random.normal(0.8, 0.1, len(found)) - 4 * np.abs(shift).sum(1), 0.01, 1)
        rows[: len(found)] = np.column_stack([found[:, :4] + shift, found[:, 4], sureness])
    return predicted, np.array(targets)


CASES = {
    "multilabel": (MultiLabel("abc"), findings),
    "masks": (Segmentation("abc"), masks),
    "boxes": (Detection("abc"), boxes),
}


@pytest.mark.parametrize("scale", [0.2, 1, 5])
def test_auroc_is_scikit_learns_whatever_the_scale_of_the_logits(scale):
    predicted, targets = findings(np.random.default_rng(0), scale=scale)
    task = MultiLabel("abc")
    figures = task.figures(task.stats(predicted, targets))
    binned = np.digitize(predicted, EDGES)
    assert figures["auroc"] == pytest.approx(100 * roc_auc_score(targets, binned, average=None))
    assert figures["auroc"] == pytest.approx(100 * roc_auc_score(targets, predicted, average=None), abs=0.6)
    assert figures["sensitivity"] == pytest.approx(
        100 * recall_score(targets, predicted >= 0.5, average=None)
    )


@pytest.mark.parametrize("sides", [(9, 7), (4, 5, 3)])
def test_dice_and_iou_are_monais(sides):
    predicted, targets = masks(np.random.default_rng(0), sides=sides)
    task = Segmentation("abc")
    figures = task.figures(task.stats(predicted, targets))
    for key, kind in (("dice", DiceMetric), ("iou", MeanIoU)):
        metric = kind(include_background=False, reduction="mean_batch")
        metric(torch.tensor(predicted), torch.tensor(np.moveaxis(np.eye(4)[targets], -1, 1)))
        assert figures[key] == pytest.approx(100 * metric.aggregate().numpy(), abs=1e-3)


def test_an_image_with_no_object_counts_for_the_specificity_and_not_for_dice():
    targets = np.uint8([[1, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    answers = np.moveaxis(np.eye(2)[[[0, 1, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]]], -1, 1)
    task = Segmentation("a")
    figures = task.figures(task.stats(answers, targets))
    assert [each[0] for each in figures.values()] == pytest.approx([200 / 3, 50, 50], abs=1e-3)
    assert task.scores(task.stats(answers[1:], targets[1:])) == {}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shared_bins", [False, True])
def test_average_precision_is_that_of_pycocotools(seed, shared_bins):
    predicted, targets = boxes(np.random.default_rng(seed), 100)
    for label in () if shared_bins else range(3):
        is_of_class = predicted[..., 4] == label
        predicted[is_of_class, 5] = (predicted[is_of_class, 5].argsort().argsort() + 0.5) / BINS

    def listed(arrays):
        return [
            {
                "image_id": image,
                "category_id": int(row[4]),
                "bbox": [*row[:2], row[2] - row[0], row[3] - row[1]],
                "area": 1,
                "iscrowd": 0,
                "score": row[-1],
            }
            for image, rows in enumerate(arrays.tolist())
            for row in rows
            if row[4] >= 0
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(100)],
        "categories": [{"id": number} for number in range(3)],
        "annotations": [each | {"id": number} for number, each in enumerate(listed(targets), 1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(listed(predicted)), "bbox")
    evaluation.params.iouThrs = np.array([0.5])
    evaluation.evaluate()
    evaluation.accumulate()
    expected = 100 * evaluation.eval["precision"][0, :, :, 0, -1].mean(axis=0)
    task = Detection("abc")
    assert 30 < expected.min() < expected.max() < 99
    assert task.by_class(task.stats(predicted, targets)) == pytest.approx(
        expected, abs=0.6 if shared_bins else 1e-6
    )


@pytest.mark.parametrize("name", CASES)
def test_stats_add_up_however_the_images_are_divided(name):
    task, make = CASES[name]
    predicted, targets = make(np.random.default_rng(1), 30)
    whole = task.stats(predicted, targets)
    assert np.array_equal(
        whole, task.stats(predicted[11:], targets[11:]) + task.stats(predicted[:11], targets[:11])
    )
    assert np.array_equal(whole.ravel(), task.stats_by_image([(predicted, targets)]).sum(axis=0))
    assert task.images(whole) == 30 and task.cases(whole).tolist() == task.classes_in(targets).sum(0).tolist()


@pytest.mark.parametrize("name", CASES)
def test_the_jackknife_gives_the_error_of_a_bootstrap_over_patients(name):
    task, make = CASES[name]
    random = np.random.default_rng(2)
    predicted, targets = (np.repeat(each, 2, axis=0) for each in make(random, 150))
    patient_of, whole = np.arange(300) // 2, task.stats(predicted, targets)
    error = np.sqrt(np.sum(task.influence(task.slopes(whole), [(predicted, targets)], patient_of) ** 2))
    by_patient = [task.stats(predicted[row : row + 2], targets[row : row + 2]) for row in range(0, 300, 2)]
    resamples = [
        task.overall(sum(by_patient[each] for each in random.integers(0, 150, 150))) for _ in range(200)
    ]
    assert 0.85 < error / np.std(resamples) < 1.5


@pytest.mark.parametrize("name", CASES)
def test_a_model_that_answers_at_random_has_collapsed(name):
    task, make = CASES[name]
    predicted, targets = make(np.random.default_rng(3), 300)
    sound, broken = (
        {"a": {"validation": task.stats(each, targets)}} for each in (predicted, np.roll(predicted, 1, 0))
    )
    assert collapse(task, sound, sound, ["a"]) is None
    assert collapse(task, sound, broken, ["a"]).startswith(task.headline)


def test_what_each_marker_teaches():
    assert MultiLabel("ab").mark(np.uint8([[1, 0], [0, 0]]), np.array([1, 0])).tolist() == [[1, 1], [1, 0]]
    wider = Segmentation("ab").mark(
        np.uint8([[[0, 0, 0, 1, 2], [0, 0, 0, 0, 0], [0, 0, 0, 0, 0]]]), np.array([0])
    )
    assert wider.tolist() == [[[0, 0, 1, 1, 2], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0]]]
    task = Detection("ab")
    target = task.encode([("a", 0, 0, 0.5, 0.5), ("b", 0.5, 0.5, 1, 1)])[None]
    assert task.classes_in(task.mark(target, np.array([0]))).tolist() == [[False, True]]
    assert task.classes_in(target).all()
